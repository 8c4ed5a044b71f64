//! How many events the daemon can take.

use std::process::Command;

use anyhow::ensure;

use super::{
    Bench,
    attached::{Attached, Target},
    survey, verdict,
};
use crate::shell::compile_c;

/// xtask/workloads/blocks.c.
pub fn blocks() -> anyhow::Result<Target> {
    Target::start(&mut Command::new(compile_c("xtask/workloads/blocks.c")?))
}

pub fn flat_out(bench: &Bench) -> anyhow::Result<()> {
    let mut target = blocks()?;
    let daemon = Attached::to(bench, &target.0, &[])?;
    target.ask("flat 60")?;
    let status = daemon.status()?;
    println!("\nTwo threads allocating flat out for 60 s, with the default settings");
    println!(
        "  {} events, {} lost; the daemon ran for {:.1} s",
        status["events"],
        status["lost_events"],
        daemon.cpu_time()?
    );
    verdict("no event lost", status["lost_events"] == 0);
    Ok(())
}

/// The events are recorded in large rings while the daemon is stopped. Its time is that of all its threads.
pub fn replay(bench: &Bench) -> anyhow::Result<()> {
    let mut target = blocks()?;
    let daemon = Attached::to(bench, &target.0, &["--ring-size=256MiB"])?;
    target.ask("mix 100000 1000")?;
    let mut replay = |pairs: u32| {
        let events = daemon.figure("events")?;
        let time = daemon.cpu_time()?;
        daemon.signal("STOP")?;
        let recorded = target.ask(&format!("mix {pairs} 1000"));
        daemon.signal("CONT")?;
        recorded?;
        let events = daemon.figure("events")? - events;
        let time = daemon.cpu_time()? - time;
        ensure!(
            events >= 2.0 * f64::from(pairs) && daemon.figure("live_blocks")? == 10_000.0,
            "the books are not exact"
        );
        Ok(events / time / 1e6)
    };
    let title = "Millions of events a second of the daemon's time, in 10,000 blocks and 1,000 stacks";
    let [small, large] = survey(title, 5, ["200,000 events", "2,000,000 events"], || {
        Ok([replay(100_000)?, replay(1_000_000)?])
    })?;
    verdict("at least 5 million", large >= 5.0);
    verdict("cost grows no faster than the work", large >= 0.85 * small);
    Ok(())
}
