//! Parsing a crate into its tree of modules, by following each `mod` from the root file.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, iter,
    ops::Index,
    path::{Path, PathBuf},
};

use anyhow::Context;
use syn::{Expr, ExprLit, Ident, Item, ItemMod, Lit, ext::IdentExt, visit::Visit};

use super::{
    Location,
    paths::{Paths, SourcePath},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModuleId(usize);

impl ModuleId {
    pub const ROOT: Self = Self(0);
}

#[derive(Default)]
pub struct Module {
    /// Its path, such as `crate::service::grpc`.
    pub name: String,
    /// Relative to the workspace. An inline module has its parent's file.
    pub file: PathBuf,
    pub parent: Option<ModuleId>,
    pub children: BTreeMap<String, ModuleId>,
    /// The names of the types, functions and other items that it defines.
    pub items: BTreeSet<String>,
    pub paths: Paths,
}

impl Module {
    pub fn location_of(&self, path: &SourcePath) -> Location {
        Location { file: self.file.clone(), line: path.line }
    }
}

/// A crate's modules, apart from the inline ones under `#[cfg(test)]`.
pub struct ModuleTree {
    workspace: PathBuf,
    modules: Vec<Module>,
}

impl Index<ModuleId> for ModuleTree {
    type Output = Module;

    fn index(&self, id: ModuleId) -> &Module {
        &self.modules[id.0]
    }
}

impl ModuleTree {
    pub fn parse(workspace: &Path, root_file: &Path) -> anyhow::Result<Self> {
        let root = Module { name: "crate".into(), ..Module::default() };
        let mut tree = Self { workspace: workspace.canonicalize()?, modules: vec![root] };
        tree.add_file(ModuleId::ROOT, root_file, &root_file.with_file_name(""))?;
        Ok(tree)
    }

    pub fn modules(&self) -> impl Iterator<Item = (ModuleId, &Module)> {
        self.modules.iter().enumerate().map(|(index, module)| (ModuleId(index), module))
    }

    /// The modules from the root down to `id`.
    pub fn ancestry(&self, id: ModuleId) -> Vec<ModuleId> {
        let mut ancestry = Vec::from_iter(iter::successors(Some(id), |&id| self[id].parent));
        ancestry.reverse();
        ancestry
    }

    /// `folder` is where the files of the module's children are.
    fn add_file(&mut self, id: ModuleId, file: &Path, folder: &Path) -> anyhow::Result<()> {
        let text = fs::read_to_string(file).with_context(|| format!("can't read {}", file.display()))?;
        let syntax = syn::parse_file(&text).with_context(|| format!("can't parse {}", file.display()))?;
        let file = file.canonicalize()?;
        self.modules[id.0].file = file.strip_prefix(&self.workspace).unwrap_or(&file).into();
        self.add_items(id, &syntax.items, folder)
    }

    fn add_items(&mut self, id: ModuleId, items: &[Item], folder: &Path) -> anyhow::Result<()> {
        for item in items {
            match item {
                Item::Mod(child) if child.content.is_some() && is_for_tests(child) => {}
                Item::Mod(child) => self.add_child(id, child, folder)?,
                _ => {
                    let module = &mut self.modules[id.0];
                    module.items.extend(name_of(item).map(|name| name.unraw().to_string()));
                    module.paths.visit_item(item);
                }
            }
        }
        Ok(())
    }

    fn add_child(&mut self, parent: ModuleId, child: &ItemMod, folder: &Path) -> anyhow::Result<()> {
        let name = child.ident.unraw().to_string();
        let id = ModuleId(self.modules.len());
        self.modules.push(Module {
            name: format!("{}::{name}", self[parent].name),
            file: self[parent].file.clone(),
            parent: Some(parent),
            ..Module::default()
        });
        self.modules[parent.0].children.insert(name.clone(), id);

        let folder = folder.join(name);
        if let Some((_, items)) = &child.content {
            self.add_items(id, items, &folder)
        } else if let Some(path) = path_attribute(child) {
            let file = self.workspace.join(&self[parent].file).with_file_name(path);
            self.add_file(id, &file, &file.with_file_name(""))
        } else if folder.join("mod.rs").exists() {
            self.add_file(id, &folder.join("mod.rs"), &folder)
        } else {
            self.add_file(id, &folder.with_extension("rs"), &folder)
        }
    }
}

fn is_for_tests(module: &ItemMod) -> bool {
    let mut conditions = module.attrs.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|condition| condition.parse_args::<Ident>().is_ok_and(|name| name == "test"))
}

/// The value of `#[path = "…"]`.
fn path_attribute(module: &ItemMod) -> Option<String> {
    let attribute = module.attrs.iter().find(|attribute| attribute.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) => Some(path.value()),
        _ => None,
    }
}

fn name_of(item: &Item) -> Option<&Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        Item::Union(item) => Some(&item.ident),
        _ => None,
    }
}
