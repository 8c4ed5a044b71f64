//! The licences of the crates that are linked into the programs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::Context;
use cargo_metadata::{DependencyKind, Metadata, NodeDep, PackageId};

use crate::{arch::Arch, shell::metadata};

/// The crates that the daemon and its eBPF programs depend on, other than for building or testing.
fn linked_crates(metadata: &Metadata) -> anyhow::Result<BTreeSet<&PackageId>> {
    let graph = metadata.resolve.as_ref().context("cargo has listed no dependencies")?;
    let is_linked =
        |dependency: &&NodeDep| dependency.dep_kinds.iter().any(|it| it.kind == DependencyKind::Normal);
    let roots = metadata
        .packages
        .iter()
        .filter(|it| ["memtrace-daemon", "memtrace-ebpf", "memtrace-recorder"].contains(&it.name.as_str()));
    let mut pending = Vec::from_iter(roots.map(|package| &package.id));
    let mut found = BTreeSet::new();
    while let Some(id) = pending.pop() {
        if found.insert(id) {
            pending.extend(graph[id].deps.iter().filter(is_linked).map(|dependency| &dependency.pkg));
        }
    }
    Ok(found)
}

fn licence_files(folder: &Path) -> Vec<PathBuf> {
    let is_licence = |entry: &fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().to_uppercase();
        ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| name.starts_with(start))
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(is_licence).map(|entry| entry.path()).collect()
}

/// Lists each crate with its terms, and then each distinct licence text under the names of the crates that have it.
pub fn collect(arch: Arch) -> anyhow::Result<String> {
    let metadata = metadata(&["--filter-platform", &arch.target()])?;
    let linked = linked_crates(&metadata)?;
    let mut out = String::new();
    let mut crates_by_text = BTreeMap::<_, BTreeSet<_>>::new();
    // Our own crates have no source.
    for package in metadata.packages.iter().filter(|it| it.source.is_some() && linked.contains(&it.id)) {
        let name = package.name.as_str();
        out += &format!("{name} {}: {}\n", package.version, package.license.as_deref().unwrap_or_default());
        let files = licence_files(package.manifest_path.with_file_name("").as_std_path());
        for text in files.iter().filter_map(|file| fs::read_to_string(file).ok()) {
            crates_by_text.entry(text.trim().to_owned()).or_default().insert(name);
        }
    }
    for (text, names) in crates_by_text {
        out += &format!("\n==== {}\n\n{text}\n", Vec::from_iter(names).join(", "));
    }
    Ok(out)
}
