//! `run`: we start the command, so that it has our user, environment and terminal, and the daemon only traces it.

use std::{ffi::OsString, process::ExitCode, thread, time::Duration};

use anyhow::{Context, ensure};
use memtrace_proto::{FollowRequest, HeapMode, OVERHEAD_WARNING_PERCENT, Packed, Status};
use memtrace_report::{
    Format,
    units::{count, percentage},
};

use crate::{
    args::{Address, Run},
    client::Client,
    shared::{
        command,
        fast::FAST_ADVICE,
        launch::{Account, Launcher},
        log,
        output::Output,
        signals::{self, Signals},
    },
};

/// As many of the command's words as fit in a request. The daemon needs only the first, to find the program and the
/// variables that are set for it.
fn first_words(words: &[OsString]) -> Vec<Vec<u8>> {
    let mut size = 0;
    let fits = |word: &&OsString| {
        size += word.len() + 8;
        size < 32 << 10
    };
    words.iter().take_while(fits).map(|word| word.as_encoded_bytes().into()).collect()
}

/// Fetches the snapshot of the command's tree, and stops following it. `before` is the daemon's status from before the
/// command started.
fn final_snapshot(address: &Address, before: &Status, pid: u32, tree_id: u64) -> anyhow::Result<Packed> {
    let mut client = Client::connect(address)?;
    let snapshot = client.snapshot_of_tree(tree_id)?;
    let after = client.status()?;
    ensure!(after.pid == before.pid && after.uptime_ns > before.uptime_ns, "the daemon has been restarted");
    if after.followed_pids.contains(&pid) {
        // This fails if the tree has ended since the status was taken, which does no harm.
        let _ = client.unfollow(pid);
    }
    if let folded @ 1.. = after.folded_processes.saturating_sub(before.folded_processes) {
        tracing::warn!(
            "the daemon has let go of {} meanwhile (see its --keep-exited), so small ones of this command may be missing",
            count(folded, "ended process", "ended processes")
        );
    }
    ensure!(
        !snapshot.processes.is_empty(),
        "the daemon shows none of its processes. Only root can see a program that is set-uid, or that you can't read"
    );
    Ok(snapshot)
}

/// Warns once if tracing slows the tree. The daemon warns too, but in its own log, which this user may not see.
fn watch_overhead(address: &Address, pid: u32, is_fast: bool) -> Option<()> {
    loop {
        thread::sleep(Duration::from_secs(2));
        let trees = Client::connect(address).ok()?.status().ok()?.trees;
        let tree = trees.iter().find(|tree| tree.pid == pid && tree.heap_mode != HeapMode::Off.name())?;
        if let Some(percent) = tree.overhead_percent.filter(|&it| it > OVERHEAD_WARNING_PERCENT) {
            let sampling =
                if tree.heap_mode == HeapMode::Exact.name() { "--heap sampled costs less, and " } else { "" };
            let fast = if is_fast { "" } else { FAST_ADVICE };
            tracing::warn!(
                "tracing slows the command by {}. {fast}{sampling}--heap off costs almost nothing",
                percentage(percent)
            );
            return Some(());
        }
    }
}

pub fn run(address: &Address, args: &Run) -> anyhow::Result<ExitCode> {
    ensure!(
        address.connect.is_none(),
        "`run` needs this machine's daemon. Leave out --connect and MEMTRACE_CONNECT"
    );
    let output = args.output.as_deref().map(Output::check).transpose()?;
    let launcher = Launcher::fork(&args.command, Account::behind_sudo().as_ref()).context("can't fork")?;
    log::start("memtracectl", false);
    args.fast.warn_if_idle(args.heap);

    let pid = launcher.pid.as_raw() as u32;
    let mut client = Client::connect(address)?;
    let before = client.status()?;
    let launching = first_words(&args.command);
    let tree = client.follow(FollowRequest {
        pid,
        heap_mode: args.heap.name().into(),
        duration_ns: 0,
        launching,
        fast: args.fast.is_on(),
    })?;
    let variables = args.fast.variables(tree.recorder)?;
    drop(client);

    let signals = Signals::block()?;
    let watched = address.clone();
    let is_fast = args.fast.is_on();
    thread::Builder::new().spawn(move || watch_overhead(&watched, pid, is_fast))?;
    let format = args.output.as_deref().and_then(Format::from_extension).unwrap_or(Format::Snapshot);
    let tree_size = || {
        let trees = Client::connect(address)?.status()?.trees;
        Ok(trees.iter().filter(|tree| tree.pid == pid).map(|tree| tree.processes as usize).sum())
    };
    let (status, lingered) = command::wait(launcher.release(&variables)?, &signals, args.linger, tree_size);
    let saved = match lingered.and_then(|()| final_snapshot(address, &before, pid, tree.tree_id)) {
        Ok(snapshot) => command::conclude(&snapshot, true, output.as_ref(), format),
        Err(error) => {
            tracing::error!("the command has ended, and there is no trace of it: {error:#}");
            output.is_none()
        }
    };
    Ok(signals::end_like(command::final_status(status, saved)))
}
