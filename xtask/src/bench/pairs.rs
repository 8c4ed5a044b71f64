//! What one malloc/free pair costs under 32 frames.

use std::{fs, path::Path, process::Command};

use anyhow::ensure;

use super::{Bench, compare_over, figure, verdict};
use crate::{
    setup::apt_install,
    shell::{Run, as_root, compile_c},
};

/// More than usual, since the ratios are close and a shared machine's speed drifts.
const ROUNDS: usize = 15;
const PAIRS: u64 = 100_000;
const WARM_UP: u64 = 2000;

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let program = compile_c("xtask/workloads/pairs.c")?;
    let count = PAIRS.to_string();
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
    let sampled = || {
        let cost = figure(bench.traced(&["--heap=sampled"])?.arg(&program).arg(&count))?;
        let heap = &bench.exact_report()?["processes"][0]["domains"][0];
        ensure!(
            heap["estimated"] == true && heap["live_count"].as_u64() < Some(1000),
            "the books are wrong: {heap}"
        );
        Ok(cost)
    };
    apt_install(&["bpftrace"])?;
    let [_, floor, exact, sampled, _, bpftrace, _] = compare_over(
        ROUNDS,
        "ns for a malloc/free pair under 32 frames",
        1,
        [
            ("untraced", &|| figure(Command::new(&program).arg(&count))),
            ("empty probes", &|| figure(bench.traced(&["--empty-probes"])?.arg(&program).arg(&count))),
            ("exact", &|| traced(&[])),
            ("sampled", &sampled),
            ("exact with --safe-returns", &|| traced(&["--safe-returns"])),
            ("bpftrace", &|| under_bpftrace(bench, &program)),
            ("heaptrack", &|| figure(bench.heaptrack()?.arg(&program).arg(&count))),
        ],
    )?;
    println!("  no event lost, and every pair counted with all its frames");
    verdict("exact at most 1.5 x empty probes", exact <= 1.5 * floor);
    verdict(&format!("exact at most 0.3 x bpftrace ({:.2})", exact / bpftrace), exact <= 0.3 * bpftrace);
    verdict("sampled at most 1.15 x empty probes", sampled <= 1.15 * floor);
    Ok(())
}

/// The live bytes of each stack. Its probes are on a copy of libc, which no other process maps.
fn under_bpftrace(bench: &Bench, program: &Path) -> anyhow::Result<f64> {
    let libc = bench.scratch.path().join("libc.so.6");
    fs::copy(Command::new("cc").arg("-print-file-name=libc.so.6").read()?.trim(), &libc)?;
    let script = "uprobe:LIBC:malloc { @size[tid] = arg0; } \
        uretprobe:LIBC:malloc { @sizes[retval] = @size[tid]; @stacks[retval] = ustack; @live[ustack] = sum(@size[tid]); } \
        uprobe:LIBC:free /@sizes[arg0]/ { @freed[@stacks[arg0]] = sum(@sizes[arg0]); delete(@sizes[arg0]); delete(@stacks[arg0]); }";
    let command = format!(
        "/usr/bin/env LD_LIBRARY_PATH={} {} {PAIRS}",
        bench.scratch.path().display(),
        program.display()
    );
    figure(as_root("bpftrace")?.args([
        "-c",
        &command,
        "-e",
        &script.replace("LIBC", &libc.to_string_lossy()),
    ]))
}
