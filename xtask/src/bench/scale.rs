//! The daemon's memory, and the time that a snapshot takes, with millions of live blocks.

use anyhow::ensure;

use super::{Bench, attached::Attached, load, survey, verdict};

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let [small_bytes, _, small_time] = measure(bench, 1_000_000, 10_000)?;
    let [bytes, _, time] = measure(bench, 10_000_000, 100_000)?;
    verdict("at most 48 bytes a live block", bytes.max(small_bytes) <= 48.0);
    verdict("a snapshot in under 1 s, with nothing lost meanwhile", time < 1000.0);
    verdict("cost grows no faster than the work", time <= 11.5 * small_time);
    Ok(())
}

fn measure(bench: &Bench, blocks: u32, stacks: u32) -> anyhow::Result<[f64; 3]> {
    let names = ["bytes for each further block", "bytes a block, with all else", "ms for a snapshot"];
    survey(&format!("{blocks} live blocks in {stacks} stacks"), 3, names, || {
        let mut target = load::blocks()?;
        let daemon = Attached::to(bench, &target.0, &[])?;
        // By now each stack has its timeline.
        target.ask(&format!("keep {} {stacks}", blocks / 2))?;
        let half = daemon.figure("memory_bytes")?;
        target.ask(&format!("keep {} {stacks}", blocks / 2))?;
        let all = daemon.figure("memory_bytes")?;
        ensure!(daemon.figure("live_blocks")? == f64::from(blocks), "the books are not exact");

        daemon.time_snapshot()?;
        target.order("mix 400000 1000")?;
        let time = daemon.time_snapshot()?;
        target.answer()?;
        ensure!(daemon.figure("live_blocks")? == f64::from(blocks + 10_000), "the books are not exact");
        Ok([(all - half) / f64::from(blocks / 2), all / f64::from(blocks), time])
    })
}
