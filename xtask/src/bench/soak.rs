//! Whether the daemon's memory and descriptors level off, while processes, threads, files and clients come and go.

use std::{
    env,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};

use super::{Bench, attached::Attached, verdict};
use crate::shell::{Run, as_root, compile_c};

const SECONDS: u64 = 600;
const SAMPLES: u32 = 30;
const MIB: f64 = (1 << 20) as f64;

/// Each figure, and by how much it may wander besides a twentieth of itself.
const FIGURES: [(&str, f64); 3] = [("memory", 2.0), ("kernel maps", 1.0), ("descriptors", 4.0)];

/// The MiB that the daemon's maps take in the kernel, and how many descriptors it has.
fn from_proc(pid: u64) -> anyhow::Result<(f64, f64)> {
    // A descriptor can be closed between the listing and the reading.
    let all = as_root("sh")?.args(["-c", &format!("cat /proc/{pid}/fdinfo/* 2>/dev/null; true")]).read()?;
    let locked = all.lines().filter_map(|line| line.strip_prefix("memlock:")?.trim().parse::<f64>().ok());
    Ok((locked.sum::<f64>() / MIB, all.lines().filter(|line| line.starts_with("pos:")).count() as f64))
}

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let seconds = env::var("MEMTRACE_SOAK_SECONDS").map_or(Ok(SECONDS), |it| it.parse());
    let seconds = seconds.ok().filter(|&it| it >= 30).context("MEMTRACE_SOAK_SECONDS must be 30 or more")?;
    let mut workload = Command::new(compile_c("xtask/workloads/churn.c")?);
    let mut workload = workload.current_dir(bench.scratch.path()).stdin(Stdio::piped()).spawn()?;
    // The list of ended processes has to fill early in a short run too.
    let keep = format!("--keep-exited={}", 4096 * seconds.min(SECONDS) / SECONDS);
    let daemon = Attached::to(bench, &workload, &[&keep])?;

    println!("\nA soak of {seconds} s, with {keep} and a snapshot before each line");
    println!("  seconds      events   lost  memory MiB  kernel maps MiB  descriptors");
    let start = Instant::now();
    let mut samples = Vec::new();
    for sample in 1..=SAMPLES {
        thread::sleep((Duration::from_secs(seconds) * sample / SAMPLES).saturating_sub(start.elapsed()));
        ensure!(workload.try_wait()?.is_none(), "the workload has failed");
        daemon.ctl(&["snapshot"])?.read()?;
        let status = daemon.status()?;
        let (maps, descriptors) = from_proc(daemon.pid)?;
        let [events, lost, memory] =
            ["events", "lost_events", "memory_bytes"].map(|key| status[key].as_f64().unwrap_or(f64::NAN));
        let time = start.elapsed().as_secs();
        let memory = memory / MIB;
        println!("  {time:7}{events:12}{lost:7}{memory:12.1}{maps:17.1}{descriptors:13}");
        samples.push([memory, maps, descriptors]);
    }
    ensure!(workload.wait()?.success(), "the workload has failed");

    let third = samples.len() / 3;
    for (column, (name, slack)) in FIGURES.into_iter().enumerate() {
        let [middle, last] = [&samples[third..2 * third], &samples[2 * third..]]
            .map(|part| part.iter().map(|sample| sample[column]).fold(0.0, f64::max));
        let target = format!("{name} level (at most {middle:.1} in the middle third, {last:.1} in the last)");
        verdict(&target, last <= 1.05 * middle + slack);
    }
    Ok(())
}
