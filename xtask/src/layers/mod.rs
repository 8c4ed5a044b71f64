//! Checking that dependencies point one way: between crates, between folders, and between a folder's files.

mod crates;
mod cycles;
mod modules;
mod paths;
mod purity;
mod resolve;
#[cfg(test)]
mod tests;

use std::{fmt, path::PathBuf};

use anyhow::ensure;

use self::modules::ModuleTree;
use crate::shell::{metadata, say, workspace};

/// A line of a file, whose path starts at the workspace's root.
struct Location {
    file: PathBuf,
    line: usize,
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.file.display(), self.line)
    }
}

/// Checks every target of every crate in the workspace, and prints each violation.
pub fn check() -> anyhow::Result<()> {
    say("layers");
    let mut violations = Vec::new();
    for package in metadata(&["--no-deps"])?.packages {
        let manifest = crates::Manifest::read(&package)?;
        violations.extend(crates::out_of_order(&manifest));
        if manifest.name == purity::CRATE {
            violations.extend(purity::forbidden_dependencies(&manifest));
        }
        for target in &package.targets {
            let tree = ModuleTree::parse(workspace(), target.src_path.as_std_path())?;
            violations.extend(cycles::find(&tree));
            if manifest.name == purity::CRATE && target.is_lib() {
                violations.extend(purity::forbidden_paths(&tree));
            }
        }
    }
    for violation in &violations {
        eprintln!("{violation}\n");
    }
    ensure!(violations.is_empty(), "the code breaks its layers as listed above. See docs/testing.md");
    Ok(())
}
