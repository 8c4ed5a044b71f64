//! How much a Python program is slowed, beside memray.

use std::{path::PathBuf, process::Command};

use anyhow::ensure;
use serde_json::Value;

use super::{Bench, at_most, compare, compare_over, figure, items, verdict};
use crate::{shell::workspace, tools};

/// The parse alone makes about 89,000 calls of malloc, and a hundred times as many small objects.
const FEWEST_OBJECTS: u64 = 1_000_000;

struct Workload<'a> {
    bench: &'a Bench,
    python: PathBuf,
    /// The script's argument.
    mode: &'static str,
    title: &'static str,
}

fn workloads(bench: &Bench) -> anyhow::Result<[Workload<'_>; 2]> {
    let python = tools::memray()?.join("bin/python");
    let both = [
        ("parse", "ms to parse Python's standard library with ast"),
        ("walk", "ms to parse it and visit each node"),
    ];
    Ok(both.map(|(mode, title)| Workload { bench, python: python.clone(), mode, title }))
}

impl Workload<'_> {
    /// `python` is complete up to the place for its script.
    fn time(&self, python: &mut Command) -> anyhow::Result<f64> {
        figure(python.arg(workspace().join("xtask/workloads/parse_stdlib.py")).arg(self.mode))
    }

    fn untraced(&self) -> anyhow::Result<f64> {
        self.time(&mut Command::new(&self.python))
    }

    fn memray(&self, options: &[&str]) -> anyhow::Result<f64> {
        let mut memray = Command::new(&self.python);
        memray.args(["-m", "memray", "run", "--quiet", "--force", "--output"]);
        self.time(memray.arg(self.bench.scratch.path().join("memray.bin")).args(options))
    }

    fn traced(&self, options: &[&str]) -> anyhow::Result<f64> {
        self.time(self.bench.traced(options)?.arg(&self.python))
    }

    fn probed(&self) -> anyhow::Result<f64> {
        let time = self.traced(&[])?;
        check_frames(&self.bench.exact_report()?["processes"][0]["domains"][0])?;
        Ok(time)
    }

    fn recorded(&self, options: &[&str]) -> anyhow::Result<f64> {
        let time = self.traced(options)?;
        let heap = self.bench.recorded_heap()?;
        check_frames(&heap)?;
        let has_objects = heap["allocated_count"].as_u64() > Some(FEWEST_OBJECTS);
        ensure!(has_objects || !options.contains(&"--python-objects"), "the small objects are missing");
        Ok(time)
    }
}

fn check_frames(heap: &Value) -> anyhow::Result<()> {
    let kinds: Vec<_> = items(&heap["stacks"][0]["frames"]).filter_map(|it| it["kind"].as_str()).collect();
    ensure!(kinds.contains(&"python") && kinds.contains(&"native"), "the stacks lack a kind of frame");
    Ok(())
}

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    for work in workloads(bench)? {
        let [_, plain, native, _, ours] = compare(
            work.title,
            0,
            [
                ("untraced", &|| work.untraced()),
                ("memray", &|| work.memray(&[])),
                ("memray --native", &|| work.memray(&["--native"])),
                ("empty probes", &|| work.traced(&["--empty-probes"])),
                ("memtrace, both kinds of frame", &|| work.probed()),
            ],
        )?;
        verdict("faster than memray --native", ours < native);
        verdict("faster than memray", ours < plain);
    }
    Ok(())
}

/// What should cost little, and so needs more rounds than [`fast_objects`].
pub fn fast(bench: &Bench) -> anyhow::Result<()> {
    for work in workloads(bench)? {
        let [untraced, memray, ours, sampled] = compare_over(
            5,
            work.title,
            0,
            [
                ("untraced", &|| work.untraced()),
                ("memray", &|| work.memray(&[])),
                ("--fast, both kinds of frame", &|| work.recorded(&["--fast"])),
                ("--python-objects, sampled", &|| work.recorded(&["--python-objects", "--heap=sampled"])),
            ],
        )?;
        verdict(&format!("--fast faster than memray ({:.2})", ours / memray), ours < memray);
        at_most(1.3, ("--python-objects, sampled,", sampled), ("untraced", untraced));
    }
    Ok(())
}

/// One workload at a time, since memray takes ten times as long as the program.
pub fn fast_objects(bench: &Bench, mode: &str) -> anyhow::Result<()> {
    for work in workloads(bench)?.iter().filter(|work| work.mode == mode) {
        let [_, memray, ours] = compare_over(
            3,
            work.title,
            0,
            [
                ("untraced", &|| work.untraced()),
                ("memray, native and small objects", &|| {
                    work.memray(&["--native", "--trace-python-allocators"])
                }),
                ("--python-objects", &|| work.recorded(&["--python-objects"])),
            ],
        )?;
        verdict(&format!("--python-objects faster than memray ({:.2})", ours / memray), ours < memray);
    }
    Ok(())
}
