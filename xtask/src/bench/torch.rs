//! What one tensor on a GPU costs, beside PyTorch's own recording.

use std::process::Command;

use anyhow::ensure;

use super::{
    Bench,
    attached::{Attached, Target},
    compare, figure, survey, verdict,
};
use crate::{shell::workspace, tools};

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let prefix = tools::torches(false)?.remove(0);
    let script = workspace().join("xtask/workloads/tensors.py");
    let mut over_stand_in = std::ffi::OsString::from("LD_LIBRARY_PATH=");
    over_stand_in.push(prefix.join("standin"));
    // Through env, since sudo drops that variable.
    let words = [over_stand_in, prefix.join("bin/python").into(), script.into()];
    let traced = || {
        let cost = figure(bench.traced(&["--heap=off"])?.arg("env").args(&words))?;
        let report = bench.exact_report()?;
        let domain = &report["processes"][1]["domains"][0];
        ensure!(
            domain["allocated_count"] == 32_000,
            "the books are not exact: {}",
            domain["allocated_count"]
        );
        Ok(cost)
    };
    let [plain, history, ours] = compare(
        "ns to allocate and free a CUDA tensor",
        0,
        [
            ("untraced", &|| figure(Command::new("env").args(&words))),
            ("PyTorch's history, all stacks", &|| figure(Command::new("env").args(&words).arg("history"))),
            ("memtrace, both kinds of frame", &traced),
        ],
    )?;
    println!("  added: {:.0} ns by PyTorch's history, {:.0} ns by memtrace", history - plain, ours - plain);
    Ok(())
}

pub fn attach(bench: &Bench) -> anyhow::Result<()> {
    let prefix = tools::torches(false)?.remove(0);
    let names = ["ms until it is traced", "ms for the first snapshot", "the daemon's most MB"];
    let [_, time, megabytes] =
        survey("Attaching to a process that has loaded PyTorch, with the heap on", 5, names, || {
            let mut python = Command::new(prefix.join("bin/python"));
            python
                .arg(workspace().join("xtask/workloads/steps.py"))
                .env("LD_LIBRARY_PATH", prefix.join("standin"));
            let mut target = Target::start(python.stderr(std::process::Stdio::null()))?;
            let daemon = Attached::to(bench, &target.0, &[])?;
            (0..20).try_for_each(|_| target.ask("").map(drop))?;
            Ok([daemon.start_up.as_secs_f64() * 1e3, daemon.time_snapshot()?, daemon.megabytes("VmHWM:")?])
        })?;
    verdict("the first snapshot in under 3 s, and under 300 MB", time < 3000.0 && megabytes < 300.0);
    Ok(())
}
