//! How much a Python program is slowed, beside memray.

use std::process::Command;

use anyhow::ensure;

use super::{Bench, compare, figure, verdict};
use crate::{shell::workspace, tools};

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    measure(bench, "parse", "ms to parse Python's standard library with ast")?;
    measure(bench, "walk", "ms to parse it and visit each node")
}

fn measure(bench: &Bench, mode: &str, title: &str) -> anyhow::Result<()> {
    let python = tools::memray()?.join("bin/python");
    let script = workspace().join("xtask/workloads/parse_stdlib.py");
    let memray = |options: &[&str]| {
        let mut memray = Command::new(&python);
        memray
            .args(["-m", "memray", "run", "--quiet", "--force", "--output"])
            .arg(bench.scratch.path().join("memray.bin"));
        figure(memray.args(options).arg(&script).arg(mode))
    };
    let traced = || {
        let time = figure(bench.traced(&[])?.arg(&python).arg(&script).arg(mode))?;
        let report = bench.exact_report()?;
        let frames =
            report["processes"][0]["domains"][0]["stacks"][0]["frames"].as_array().into_iter().flatten();
        let kinds: Vec<_> = frames.filter_map(|frame| frame["kind"].as_str()).collect();
        ensure!(kinds.contains(&"python") && kinds.contains(&"native"), "the stacks lack a kind of frame");
        Ok(time)
    };
    let [_, plain, native, _, ours] = compare(
        title,
        0,
        [
            ("untraced", &|| figure(Command::new(&python).arg(&script).arg(mode))),
            ("memray", &|| memray(&[])),
            ("memray --native", &|| memray(&["--native"])),
            ("empty probes", &|| {
                figure(bench.traced(&["--empty-probes"])?.arg(&python).arg(&script).arg(mode))
            }),
            ("memtrace, both kinds of frame", &traced),
        ],
    )?;
    verdict("faster than memray --native", ours < native);
    verdict("faster than memray", ours < plain);
    Ok(())
}
