//! The tools that check the HTML report: a browser, and the packages in package.json.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Context;

use crate::{
    ebpf::find_program,
    setup::apt_install,
    shell::{Run, say, workspace},
};

fn npm(arguments: &[&str]) -> Command {
    let mut npm = Command::new("npm");
    npm.current_dir(workspace()).args(arguments);
    npm
}

pub fn chromium() -> anyhow::Result<PathBuf> {
    find_program("chromium").context("there is no chromium on PATH")
}

pub fn install() -> anyhow::Result<()> {
    // Each may have come from somewhere other than the distribution.
    let needed = [("chromium", "chromium"), ("node", "nodejs"), ("npm", "npm")];
    let missing = needed.iter().filter(|(program, _)| find_program(program).is_none());
    apt_install(&Vec::from_iter(missing.map(|(_, package)| *package)))?;

    let wanted = fs::read(workspace().join("package-lock.json"))?;
    let receipt = workspace().join("node_modules/.installed-by-xtask");
    if fs::read(&receipt).ok().as_ref() != Some(&wanted) {
        say("installing from npm into node_modules: what package.json lists");
        npm(&["ci", "--ignore-scripts", "--no-audit", "--no-fund"]).run()?;
        fs::write(receipt, wanted)?;
    }
    Ok(())
}

pub fn lint() -> anyhow::Result<()> {
    say("tsc, eslint and prettier");
    npm(&["run", "--silent", "lint"]).run()
}
