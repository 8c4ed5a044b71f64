//! What a week of `--snapshot-every 10m` takes on a host with 500 processes.
//!
//! The week is simulated. A history thins out by the ratios of its ages alone, so 1,008 snapshots leave as many at any
//! interval. Their size and cost are measured apart from that, on real processes.

use std::{
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::Context;
use serde_json::Value;

use super::{
    Bench,
    attached::{Attached, Target},
    verdict,
};
use crate::shell::{Run, as_root};

const INTERVAL_SECONDS: f64 = 600.0;
const SNAPSHOTS_A_WEEK: u32 = 1008;
/// The most that the two logs of events take.
const EVENT_MEBIBYTES: f64 = 64.0;

/// Once it is told to, it starts 100 Pythons that have imported some libraries, 200 Perls and 200 shells. They end with
/// its input.
const HOST: &str = r#"read _; echo 0; read _; exec 3<&0
for n in $(seq 100); do
    read _ < <(/usr/bin/python3 -c 'import asyncio, decimal, http.server, json, sqlite3, sys
kept = [{"n": str(n)} for n in range(20000)]; print(0, flush=True); sys.stdin.read()' <&3)
    for copy in 1 2; do perl -MPOSIX -e '@kept = map "x$_", 1..20000; <STDIN>' <&3 & bash -c 'read _' <&3 & done
done; echo 0; wait"#;

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let state = |name: &str| bench.scratch.path().join(name).display().to_string();
    let sizes = |daemon: &Attached| {
        let saved: Value = serde_json::from_str(&daemon.ctl(&["saved", "--format=json"])?.read()?)?;
        let history = saved["history"].as_array().context("there is no history")?;
        anyhow::Ok(Vec::from_iter(history.iter().filter_map(|it| it["size_bytes"].as_f64())))
    };

    let daemon = Attached::start(bench, &["--state-dir", &state("week"), "--snapshot-every=100ms"])?;
    thread::sleep(Duration::from_millis(100) * SNAPSHOTS_A_WEEK);
    let kept = sizes(&daemon)?.len() as f64;
    drop(daemon);

    let mut host = Target::start(Command::new("bash").args(["-c", HOST]).stderr(Stdio::null()))?;
    let daemon =
        Attached::to(bench, &host.0, &["--heap=off", "--state-dir", &state("host"), "--snapshot-every=5s"])?;
    host.ask("start")?;
    thread::sleep(Duration::from_secs(10));
    let (time_before, count_before) = (daemon.cpu_time()?, sizes(&daemon)?.len());
    thread::sleep(Duration::from_secs(30));
    let (time, sizes) = (daemon.cpu_time()? - time_before, sizes(&daemon)?);
    let seconds = time / (sizes.len() - count_before) as f64;
    let mebibytes = sizes.last().context("nothing was saved")? / f64::from(1 << 20);
    let processes = daemon.figure("running_processes")?;
    drop(daemon);
    as_root("rm")?.args(["-r", &state("week"), &state("host")]).run()?;

    let (total, percent) = (kept * mebibytes + EVENT_MEBIBYTES, 100.0 * seconds / INTERVAL_SECONDS);
    println!("A snapshot of {processes} processes: {mebibytes:.2} MiB, and {seconds:.2} s of CPU time");
    println!(
        "A week: {kept} snapshots, {total:.0} MiB with full logs of events, and {percent:.2}% of a core"
    );
    verdict("a week in under 1 GiB", total < 1024.0);
    verdict("under 1% of a core", percent < 1.0);
    Ok(())
}
