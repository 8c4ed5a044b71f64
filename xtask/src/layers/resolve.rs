//! Finding which modules a path depends on, through imports and re-exports.
//!
//! This is a small part of the compiler's name resolution. It ignores visibility and local variables.

use super::{
    modules::{ModuleId, ModuleTree},
    paths::SourcePath,
};

/// What a name stands for.
#[derive(Clone, Copy)]
enum Target {
    Module(ModuleId),
    /// An item, or anything in another crate.
    Other,
}

/// A module and a function may have the same name. Only a module can have `::` after it.
#[derive(Clone, Copy, PartialEq)]
enum Position {
    Prefix,
    Last,
}

struct Resolver<'a> {
    tree: &'a ModuleTree,
    dependencies: Vec<ModuleId>,
    /// The lookups that are under way. Imports can lead back to one, as `use anyhow::anyhow` does.
    pending: Vec<(ModuleId, &'a str)>,
}

/// Each module that `path` passes through when it is written in `from`, up to the one that defines its item.
pub fn dependencies(tree: &ModuleTree, from: ModuleId, path: &SourcePath) -> Vec<ModuleId> {
    let mut resolver = Resolver { tree, dependencies: Vec::new(), pending: Vec::new() };
    resolver.resolve(from, path, Position::Last);
    resolver.dependencies
}

impl<'a> Resolver<'a> {
    /// `position` is that of the path's last segment: a path that is imported can be the prefix of another.
    fn resolve(&mut self, from: ModuleId, path: &'a SourcePath, position: Position) -> Target {
        let mut module = from;
        for (index, segment) in path.segments.iter().enumerate() {
            let position = if index + 1 == path.segments.len() { position } else { Position::Prefix };
            let target = match segment.as_str() {
                "crate" => Some(Target::Module(ModuleId::ROOT)),
                "self" => Some(Target::Module(module)),
                "super" => self.tree[module].parent.map(Target::Module),
                name => self.look_up(module, name, position),
            };
            let Some(Target::Module(next)) = target else { return Target::Other };
            self.dependencies.push(next);
            module = next;
        }
        Target::Module(module)
    }

    fn look_up(&mut self, module: ModuleId, name: &'a str, position: Position) -> Option<Target> {
        let child = self.tree[module].children.get(name).copied().map(Target::Module);
        if (child.is_some() && position == Position::Prefix) || self.pending.contains(&(module, name)) {
            return child;
        }
        if self.tree[module].items.contains(name) && position == Position::Last {
            return Some(Target::Other);
        }
        self.pending.push((module, name));
        let target = self.look_in_imports(module, name, position).or(child);
        let target = target.or_else(|| self.look_in_globs(module, name, position));
        self.pending.pop();
        target.or(self.tree[module].items.contains(name).then_some(Target::Other))
    }

    fn look_in_imports(&mut self, module: ModuleId, name: &str, position: Position) -> Option<Target> {
        let (_, path) = self.tree[module].paths.imports.iter().find(|(imported, _)| imported == name)?;
        Some(self.resolve(module, path, position))
    }

    fn look_in_globs(&mut self, module: ModuleId, name: &'a str, position: Position) -> Option<Target> {
        for glob in &self.tree[module].paths.globs {
            let before = self.dependencies.len();
            if let Target::Module(source) = self.resolve(module, glob, Position::Prefix)
                && let Some(target) = self.look_up(source, name, position)
            {
                return Some(target);
            }
            // A glob that doesn't supply the name is no dependency of this path.
            self.dependencies.truncate(before);
        }
        None
    }
}
