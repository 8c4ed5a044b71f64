//! The licences of the crates that are linked into the programs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use crate::shell::{Run, cargo};

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The ids of what the daemon and its eBPF programs depend on, other than for building or testing.
fn linked(metadata: &Value) -> BTreeSet<&str> {
    let is_root = |it: &&Value| ["memtrace-daemon", "memtrace-ebpf"].contains(&text(&it["name"]));
    let mut waiting: Vec<_> =
        items(&metadata["packages"]).filter(is_root).map(|it| text(&it["id"])).collect();
    let mut found = BTreeSet::new();
    while let Some(id) = waiting.pop() {
        if found.insert(id) {
            let nodes = items(&metadata["resolve"]["nodes"]).filter(|node| node["id"] == id);
            let is_linked = |it: &&Value| items(&it["dep_kinds"]).any(|kind| kind["kind"].is_null());
            waiting.extend(
                nodes.flat_map(|node| items(&node["deps"])).filter(is_linked).map(|it| text(&it["pkg"])),
            );
        }
    }
    found
}

fn licence_files(folder: &Path) -> Vec<PathBuf> {
    let is_licence = |entry: &fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().to_uppercase();
        ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| name.starts_with(start))
    };
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter(is_licence)
        .map(|entry| entry.path())
        .collect()
}

/// Each crate with its terms, and then each distinct text under the names of the crates that have it.
pub fn collect() -> anyhow::Result<String> {
    let mut command = cargo(&["metadata", "--locked", "--format-version=1"]);
    let metadata: Value =
        serde_json::from_str(&command.arg("--filter-platform=x86_64-unknown-linux-gnu").read()?)?;
    let linked = linked(&metadata);
    let mut out = String::new();
    let mut texts = BTreeMap::<_, BTreeSet<_>>::new();
    for it in
        items(&metadata["packages"]).filter(|it| !it["source"].is_null() && linked.contains(text(&it["id"])))
    {
        let name = text(&it["name"]);
        out += &format!("{name} {}: {}\n", text(&it["version"]), text(&it["license"]));
        let files = licence_files(&Path::new(text(&it["manifest_path"])).with_file_name(""));
        for licence in files.iter().filter_map(|file| fs::read_to_string(file).ok()) {
            texts.entry(licence.trim().to_owned()).or_default().insert(name);
        }
    }
    for (licence, names) in texts {
        out += &format!("\n==== {}\n\n{licence}\n", Vec::from_iter(names).join(", "));
    }
    Ok(out)
}
