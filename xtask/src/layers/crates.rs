//! The order of the workspace's crates. Cargo allows a cycle through a dev-dependency, which an order rules out.

use std::fs;

use cargo_metadata::{DependencyKind, Package};

use super::Location;
use crate::shell::workspace;

/// A crate may depend only on those before it.
const ORDER: &[&str] = &[
    "memtrace-common",
    "memtrace-ebpf",
    "memtrace-proto",
    "memtrace-core",
    "memtrace-report",
    "memtrace-symbols",
    "memtrace-ctl",
    "memtrace-recorder",
    "memtrace-daemon",
    "xtask",
];

/// What a crate's Cargo.toml depends on.
pub struct Manifest {
    pub name: String,
    pub dependencies: Vec<Dependency>,
}

pub struct Dependency {
    pub name: String,
    pub kind: DependencyKind,
    pub location: Location,
}

impl Manifest {
    pub fn read(package: &Package) -> anyhow::Result<Self> {
        let path = package.manifest_path.as_std_path();
        let text = fs::read_to_string(path)?;
        let file = path.strip_prefix(workspace()).unwrap_or(path);
        let dependencies = package.dependencies.iter().map(|dependency| {
            // Cargo's metadata has no line numbers.
            let key = dependency.rename.as_ref().unwrap_or(&dependency.name);
            let index = text.lines().position(|line| line.split([' ', '.', '=']).next() == Some(key));
            let location = Location { file: file.into(), line: index.unwrap_or(0) + 1 };
            Dependency { name: dependency.name.clone(), kind: dependency.kind, location }
        });
        Ok(Self { name: package.name.to_string(), dependencies: dependencies.collect() })
    }
}

/// Describes each dependency on a crate that comes later in the order.
pub fn out_of_order(manifest: &Manifest) -> Vec<String> {
    let user = &manifest.name;
    let Some(rank) = ORDER.iter().position(|name| name == user) else {
        return vec![format!("{user} has no place in the order of crates. Add it to ORDER in {}", file!())];
    };
    let describe = |Dependency { name, location, .. }: &Dependency| {
        format!("{location}: {user} depends on {name}, which comes after it in: {}", ORDER.join(", "))
    };
    let later = &ORDER[rank + 1..];
    manifest
        .dependencies
        .iter()
        .filter(|dependency| later.contains(&&*dependency.name))
        .map(describe)
        .collect()
}
