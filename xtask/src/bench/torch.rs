//! What one tensor on a GPU costs, beside PyTorch's own recording.

use std::process::Command;

use anyhow::ensure;

use super::{Bench, compare, figure};
use crate::{shell::workspace, tools};

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let (prefix, script) = (tools::torches(false)?.remove(0), workspace().join("xtask/workloads/tensors.py"));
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
