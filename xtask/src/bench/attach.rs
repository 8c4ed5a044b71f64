//! What attaching costs, what it adds to a fork and to any system call, and what a daemon with nothing to do takes.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{Bench, ROUNDS, attached::Attached, compare, load, survey, verdict};
use crate::shell::Run;

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let names = ["memtraced --follow-pid", "memtracectl follow"];
    let times = survey("ms until a running process is traced", ROUNDS, names, || {
        let target = load::blocks()?;
        let start_up = Attached::to(bench, &target.0, &[])?.start_up;
        let daemon = Attached::start(bench, &[])?;
        let started = Instant::now();
        daemon.ctl(&["follow", &target.0.id().to_string()])?.read()?;
        Ok([start_up, started.elapsed()].map(|time| time.as_secs_f64() * 1e3))
    })?;
    verdict("under 300 ms", times.iter().all(|&time| time < 300.0));

    let fork = |options: Option<&[&str]>| {
        let mut target = load::blocks()?;
        let daemon = options.map(|options| Attached::to(bench, &target.0, options)).transpose()?;
        let time = target.ask("fork 1000")? / 1000.0;
        daemon.map(|daemon| daemon.figure("events")).transpose()?;
        Ok(time)
    };
    let [plain, exact, _] = compare(
        "µs to fork, exit and wait",
        0,
        [
            ("untraced", &|| fork(None)),
            ("exact", &|| fork(Some(&[]))),
            ("off", &|| fork(Some(&["--heap=off"]))),
        ],
    )?;
    verdict("under 300 µs more", exact - plain < 300.0);

    let call = |with_daemon: bool| {
        let _daemon = with_daemon.then(|| Attached::start(bench, &[])).transpose()?;
        Ok(load::blocks()?.ask("calls 1000000")? / 1000.0)
    };
    let title = "ns for getppid, in a process that is not followed";
    let [plain, with_daemon] =
        compare(title, 0, [("no daemon", &|| call(false)), ("a daemon", &|| call(true))])?;
    println!("  added: {:.0} ns", with_daemon - plain);
    Ok(())
}

pub fn idle(bench: &Bench) -> anyhow::Result<()> {
    let targets = (0..100).map(|_| load::blocks()).collect::<anyhow::Result<Vec<_>>>()?;
    let mut options = Vec::from_iter(targets.iter().map(|target| format!("--follow-pid={}", target.0.id())));
    options.push("--heap=off".into());
    let daemon = Attached::start(bench, &Vec::from_iter(options.iter().map(String::as_str)))?;
    let names = ["percent of a core", "MB besides the rings"];
    let [percent, megabytes] = survey("A daemon that follows 100 idle processes", 3, names, || {
        let before = daemon.cpu_time()?;
        thread::sleep(Duration::from_secs(10));
        Ok([(daemon.cpu_time()? - before) * 10.0, daemon.megabytes("VmRSS:")?])
    })?;
    verdict("under 0.5% of a core and 60 MB", percent < 0.5 && megabytes < 60.0);
    Ok(())
}
