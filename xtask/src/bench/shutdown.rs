//! How long the daemon takes to go, and how fast its target runs afterwards.

use std::{path::Path, process::Command, time::Instant};

use super::{
    Bench,
    attached::{Attached, Target},
    compare, verdict,
};
use crate::shell::compile_c;

/// xtask/workloads/on_demand.c.
fn start(program: &Path, idle_threads: u32) -> anyhow::Result<Target> {
    Target::start(Command::new(program).arg(idle_threads.to_string()))
}

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let program = compile_c("xtask/workloads/on_demand.c")?;
    let output = format!("--output={}", bench.scratch.path().join("last.memtrace").display());
    // Returns the milliseconds that the daemon took to go, and the target's figure just after that.
    let trace_and_end = |idle_threads, signal| {
        let mut target = start(&program, idle_threads)?;
        let mut daemon = Attached::to(bench, &target.0, &[&output])?;
        target.ask("")?;
        let signalled = Instant::now();
        daemon.end(signal)?;
        anyhow::Ok((signalled.elapsed().as_secs_f64() * 1e3, target.ask("")?))
    };

    let times = compare(
        "ms from the signal until the daemon has gone",
        0,
        [
            ("SIGTERM, 1 thread", &|| Ok(trace_and_end(0, "TERM")?.0)),
            ("SIGTERM, 1,000 threads", &|| Ok(trace_and_end(999, "TERM")?.0)),
            ("SIGKILL, 1,000 threads", &|| Ok(trace_and_end(999, "KILL")?.0)),
        ],
    )?;
    verdict("under 2 s", times.iter().all(|&time| time < 2000.0));

    let [never, ended, killed] = compare(
        "µs for 10,000 malloc/free pairs",
        0,
        [
            ("never traced", &|| start(&program, 0)?.ask("")),
            ("after SIGTERM", &|| Ok(trace_and_end(0, "TERM")?.1)),
            ("after SIGKILL", &|| Ok(trace_and_end(0, "KILL")?.1)),
        ],
    )?;
    // One breakpoint left behind would make it a hundred times slower.
    verdict("at most 1.25 x never traced", ended.max(killed) <= 1.25 * never);
    Ok(())
}
