//! Whether short commands, whose code is all new to the daemon, get whole stacks.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::Context;

use super::{Bench, verdict};
use crate::{setup, shell::Run};

const LAUNCHES: usize = 100;

const COMMANDS: [&[&str]; 3] = [
    &["jq", "-n", "[range(20000)|{a:tostring}]|length"],
    &["perl", "-e", r#"my %h; $h{$_} = [$_, "x" x 50] for 1..20000"#],
    &["/usr/bin/python3", "-c", "import json; rows = [json.dumps({'a': 'x' * 600}) for _ in range(20000)]"],
];

fn with_gaps(bench: &Bench, command: &[&str]) -> anyhow::Result<usize> {
    let mut count = 0;
    for _ in 0..LAUNCHES {
        bench.traced(&[])?.args(command).read()?;
        let report = bench.exact_report()?;
        let gaps = report["processes"][0]["gaps"].as_array().context("the report has no process")?;
        for gap in gaps {
            println!("    {}: {}: {}", command[0], gap["kind"], gap["detail"]);
        }
        count += usize::from(!gaps.is_empty());
    }
    Ok(count)
}

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    setup::apt_install(&["jq", "perl", "python3"])?;
    println!("\nLaunches that have a gap, of {LAUNCHES}");
    let mut total = 0;
    for (machine, busy_threads) in [("idle", 0), ("busy", thread::available_parallelism()?.get() - 1)] {
        let is_done = AtomicBool::new(false);
        let counts = thread::scope(|scope| {
            for _ in 0..busy_threads {
                scope.spawn(|| {
                    while !is_done.load(Ordering::Relaxed) {
                        std::hint::spin_loop()
                    }
                });
            }
            let counts = COMMANDS.map(|command| with_gaps(bench, command));
            is_done.store(true, Ordering::Relaxed);
            counts
        });
        for (command, count) in COMMANDS.into_iter().zip(counts) {
            let count = count?;
            println!("  {:20} other cores {machine}: {count}", command[0]);
            total += count;
        }
    }
    verdict("none", total == 0);
    Ok(())
}
