//! Keeping I/O, clocks and threads out of the core crate, so that its tests need only made-up events.

use cargo_metadata::DependencyKind;

use super::{
    crates::{Dependency, Manifest},
    modules::ModuleTree,
};

pub const CRATE: &str = "memtrace-core";

const FORBIDDEN_CRATES: &[&str] = &["aya", "nix", "procfs", "rustix", "tokio"];
const FORBIDDEN_STD_MODULES: &[&str] = &["env", "fs", "io", "net", "process", "thread"];
const FORBIDDEN_TYPES: &[&str] = &["Instant", "Mutex", "SystemTime"];

/// All that it may use of libc. They give freed pages back to the system, which is the work of an allocator and no I/O.
const ALLOWED_IN_LIBC: &[&str] = &["madvise", "MADV_DONTNEED"];

const ADVICE: &str = "Take what is needed as an event, or return an effect";

/// Describes each direct dependency that reaches the operating system. Tests may have them.
pub fn forbidden_dependencies(manifest: &Manifest) -> Vec<String> {
    let is_forbidden = |dependency: &&Dependency| {
        // This covers a crate's companions too, such as aya-obj and tokio-stream.
        let family = dependency.name.split('-').next().unwrap_or_default();
        dependency.kind == DependencyKind::Normal && FORBIDDEN_CRATES.contains(&family)
    };
    let describe = |Dependency { name, location, .. }: &Dependency| {
        format!("{location}: {CRATE} has no I/O, clock or thread, but depends on {name}. {ADVICE}")
    };
    manifest.dependencies.iter().filter(is_forbidden).map(describe).collect()
}

fn is_forbidden(segments: &[String]) -> bool {
    matches!(segments, [root, module, ..] if root == "std" && FORBIDDEN_STD_MODULES.contains(&&**module))
        || matches!(segments, [root, item, ..] if root == "libc" && !ALLOWED_IN_LIBC.contains(&&**item))
        || segments.iter().any(|segment| FORBIDDEN_TYPES.contains(&&**segment))
}

/// Describes each place where the source names I/O, a clock or a thread.
pub fn forbidden_paths(tree: &ModuleTree) -> Vec<String> {
    let mut violations = Vec::new();
    for (_, module) in tree.modules() {
        for path in module.paths.all.iter().filter(|path| is_forbidden(&path.segments)) {
            let location = module.location_of(path);
            violations
                .push(format!("{location}: {CRATE} has no I/O, clock or thread, but names {path}. {ADVICE}"));
        }
    }
    violations
}
