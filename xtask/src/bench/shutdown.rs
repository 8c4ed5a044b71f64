//! How long the daemon takes to go, and how fast its target runs afterwards.

use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, Command, Stdio},
    time::Instant,
};

use anyhow::Context;

use super::{Bench, attached::Attached, compare, verdict};
use crate::shell::compile_c;

/// xtask/workloads/on_demand.c.
struct Target(Child);

impl Target {
    fn start(program: &Path, idle_threads: u32) -> anyhow::Result<Self> {
        let mut command = Command::new(program);
        let mut target =
            Self(command.arg(idle_threads.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        // It answers once its threads are there.
        target.measure()?;
        Ok(target)
    }

    fn measure(&mut self) -> anyhow::Result<f64> {
        self.0.stdin.as_mut().context("it has no input")?.write_all(b"\n")?;
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().context("it has no output")?).read_line(&mut line)?;
        line.trim().parse().with_context(|| format!("the workload printed {line:?}"))
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.0.wait();
    }
}

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let program = compile_c("xtask/workloads/on_demand.c")?;
    let output = format!("--output={}", bench.scratch.path().join("last.memtrace").display());
    // Returns the milliseconds that the daemon took to go, and the target's figure just after that.
    let trace_and_end = |idle_threads, signal| {
        let mut target = Target::start(&program, idle_threads)?;
        let mut daemon = Attached::to(bench, &target.0, &[&output])?;
        target.measure()?;
        let start = Instant::now();
        daemon.end(signal)?;
        anyhow::Ok((start.elapsed().as_secs_f64() * 1e3, target.measure()?))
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
            ("never traced", &|| Target::start(&program, 0)?.measure()),
            ("after SIGTERM", &|| Ok(trace_and_end(0, "TERM")?.1)),
            ("after SIGKILL", &|| Ok(trace_and_end(0, "KILL")?.1)),
        ],
    )?;
    // One breakpoint left behind would make it a hundred times slower.
    verdict("at most 1.25 x never traced", ended.max(killed) <= 1.25 * never);
    Ok(())
}
