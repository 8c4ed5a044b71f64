//! What one malloc/free pair costs under 32 frames.

use std::{fs, path::Path, process::Command};

use anyhow::ensure;
use serde_json::Value;

use super::{Bench, at_most, compare, compare_over, figure, items, verdict};
use crate::{
    setup::apt_install,
    shell::{Run, as_root, compile_c},
};

/// More than usual, since the ratios are close and a shared machine's speed drifts.
const ROUNDS: usize = 15;
const PAIRS: u64 = 100_000;
/// Far more than a ring holds, so that a daemon that can't keep up shows in the time.
const FAST_PAIRS: u64 = 1_000_000;
const WARM_UP: u64 = 2000;

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let program = compile_c("xtask/workloads/pairs.c")?;
    let count = PAIRS.to_string();
    let traced = |options: &[&str]| {
        let cost = figure(bench.traced(options)?.arg(&program).arg(&count))?;
        check_exact(&bench.exact_report()?["processes"][0]["domains"][0], PAIRS + WARM_UP)?;
        Ok(cost)
    };
    let sampled = || {
        let cost = figure(bench.traced(&["--heap=sampled"])?.arg(&program).arg(&count))?;
        check_sampled(&bench.exact_report()?["processes"][0]["domains"][0])?;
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

pub fn fast(bench: &Bench) -> anyhow::Result<()> {
    let program = compile_c("xtask/workloads/pairs.c")?;
    let cost = |mut before: Command, threads: u64| {
        figure(before.arg(&program).args([FAST_PAIRS, threads].map(|it| it.to_string())))
    };
    let exact = |threads| {
        let cost = cost(bench.traced(&["--fast"])?, threads)?;
        check_exact(&bench.recorded_heap()?, threads * (FAST_PAIRS + WARM_UP))?;
        Ok(cost)
    };
    let sampled = || {
        let cost = cost(bench.traced(&["--fast", "--heap=sampled"])?, 1)?;
        check_sampled(&bench.recorded_heap()?)?;
        Ok(cost)
    };
    let [_, _, heaptrack, _, one, two] = compare(
        "ns for a malloc/free pair under 32 frames, in each thread",
        2,
        [
            ("untraced", &|| cost(Command::new("env"), 1)),
            ("untraced, two threads", &|| cost(Command::new("env"), 2)),
            ("heaptrack", &|| cost(bench.heaptrack()?, 1)),
            ("--fast, sampled", &sampled),
            ("--fast", &|| exact(1)),
            ("--fast, two threads", &|| exact(2)),
        ],
    )?;
    println!("  no event lost, and every pair counted with all its frames");
    at_most(0.6, ("--fast", one), ("heaptrack", heaptrack));
    at_most(1.3, ("each of two threads", two), ("one", one));
    Ok(())
}

fn check_exact(heap: &Value, pairs: u64) -> anyhow::Result<()> {
    let stack = &heap["stacks"][0];
    let frames = items(&stack["frames"]).filter(|frame| frame["inlined"] == false).count();
    ensure!(
        stack["allocated_count"] == pairs && stack["live_count"] == 0 && frames == 32,
        "the books are not exact: {stack}"
    );
    Ok(())
}

fn check_sampled(heap: &Value) -> anyhow::Result<()> {
    ensure!(
        heap["estimated"] == true && heap["live_count"].as_u64() < Some(1000),
        "the books are wrong: {heap}"
    );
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
