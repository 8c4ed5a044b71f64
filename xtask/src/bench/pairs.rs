//! What one malloc/free pair costs under 32 frames.

use std::process::Command;

use anyhow::ensure;

use super::{Bench, compare, figure, verdict};
use crate::shell::compile_c;

const PAIRS: u64 = 100_000;
const WARM_UP: u64 = 2000;

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let (program, count) = (compile_c("xtask/workloads/pairs.c")?, PAIRS.to_string());
    let traced = |options: &[&str]| {
        let cost = figure(bench.traced(options)?.arg(&program).arg(&count))?;
        let report = bench.exact_report()?;
        let stack = &report["processes"][0]["domains"][0]["stacks"][0];
        let frames = stack["frames"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|frame| frame["inlined"] == false)
            .count();
        ensure!(
            stack["allocated_count"] == PAIRS + WARM_UP && stack["live_count"] == 0 && frames == 32,
            "the books are not exact: {stack}"
        );
        Ok(cost)
    };
    let [_, floor, exact, _] = compare(
        "ns for a malloc/free pair under 32 frames",
        1,
        [
            ("untraced", &|| figure(Command::new(&program).arg(&count))),
            ("empty probes", &|| figure(bench.traced(&["--heap=floor"])?.arg(&program).arg(&count))),
            ("traced", &|| traced(&[])),
            ("traced with --safe-returns", &|| traced(&["--safe-returns"])),
        ],
    )?;
    println!("  no event lost, and every pair counted with all its frames");
    verdict("at most 2.2 x empty probes", exact <= 2.2 * floor);
    Ok(())
}
