//! memtraced, from start to exit.

pub(crate) mod args;
mod launch;
mod log;
mod signals;

use std::{
    io::{self, Write},
    process::{ExitCode, ExitStatus},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use clap::Parser;
use memtrace_proto::{Snapshot, check};
use nix::{
    poll::PollTimeout,
    sys::resource::{Resource, getrlimit, setrlimit},
};
use tracing::{error, info};

use self::{
    args::Args,
    launch::{Account, LaunchError, Launcher},
    signals::Signals,
};
use crate::{
    kernel::{self, support},
    output::Output,
    probe::Order,
    process::{HeapMode, running},
    report::{self, units::count},
    service::{self, Socket},
    tracer::{Query, Settings, Tracer},
};

/// Runs memtraced with this process's arguments.
pub fn main() -> ExitCode {
    let args = Args::parse();
    log::start(args.verbose);
    match run(&args) {
        Ok(status) => signals::end_like(status),
        Err(error) => {
            let message = format!("{error:#}");
            // The verifier's log runs to thousands of lines.
            let mut lines = message.lines();
            error!("{}", lines.next().unwrap_or_default());
            match lines.clone().next() {
                Some(_) if args.verbose => lines.for_each(|line| error!("{line}")),
                Some(_) => error!("--verbose shows the details"),
                None => {}
            }
            error.downcast_ref::<LaunchError>().map_or(ExitCode::FAILURE, |error| error.status().into())
        }
    }
}

fn run(args: &Args) -> anyhow::Result<ExitStatus> {
    if let Some(failed) = support::requirements().iter().find(|check| check.result() == check::Result::Failed)
    {
        bail!("{}", failed.detail);
    }
    let output = args.output.as_deref().map(Output::check).transpose()?;
    let account = args.user.clone().map(Account::of).or_else(Account::behind_sudo);
    let launcher = (!args.command.is_empty()).then(|| Launcher::fork(&args.command, account.as_ref()));
    let launcher = launcher.transpose().context("can't fork")?;

    let signals = Signals::block()?;
    let socket = Socket::claim(&args.socket)?;
    // Each thread that is found running takes two descriptors, and each mapped file one.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let tracer = Arc::new(Tracer::start(Settings {
        heap: args.heap.unwrap_or(if args.all { HeapMode::Off } else { HeapMode::Exact }),
        sample_interval: args.sample_interval,
        max_overhead: args.max_overhead,
        max_memory: args.max_memory,
        chooses: args.selector().is_some(),
        rss_threshold: args.snapshot_at_rss,
        keeper: None,
        safe_returns: args.safe_returns || support::return_probes_can_kill(),
        ring_size: args.ring_size.unwrap_or_else(kernel::default_ring_size),
        keep_exited: args.keep_exited,
        debug_folders: args.debug_dir.clone(),
    })?);

    let traced = trace(args, &tracer, &socket, &signals, launcher).and_then(|status| {
        let wanted = status.is_some() || output.is_some();
        Ok((status, wanted.then(|| tracer.snapshot(Query::default(), true)).transpose()?))
    });
    drop(socket);
    let result = std::thread::scope(|scope| {
        // The kernel takes a while over this, and we need not wait to write.
        scope.spawn(|| tracer.close());
        let (status, snapshot) = traced?;
        let saved = snapshot.is_none_or(|snapshot| conclude(snapshot, status.is_some(), output.as_ref()));
        anyhow::Ok((status.unwrap_or_default(), saved))
    });
    match result? {
        (status, false) if status.success() => Ok(std::os::unix::process::ExitStatusExt::from_raw(1 << 8)),
        (status, _) => Ok(status),
    }
}

/// Traces until it is time to exit. Returns the command's status, if there is a command.
fn trace(
    args: &Args,
    tracer: &Arc<Tracer>,
    socket: &Socket,
    signals: &Signals,
    launcher: Option<Launcher>,
) -> anyhow::Result<Option<ExitStatus>> {
    let launched = launcher.as_ref().map(|launcher| launcher.pid.as_raw() as u32);
    launched
        .map(|pid| tracer.follow(pid, Order { launching: args.command.clone(), ..Order::default() }))
        .transpose()?;
    // Ancestors first, so that each tree is followed as one.
    let mut pids = args.follow_pid.clone();
    pids.sort_by_cached_key(|&pid| {
        std::iter::successors(Some(pid), |&pid| running::parent(pid)).take(4096).count()
    });
    let mut followed =
        pids.iter().map(|&pid| tracer.follow(pid, Order::default())).sum::<Result<u32, _>>()?;
    followed += args.selector().map_or(Ok(0), |selector| tracer.follow_chosen(selector))?;
    // Before the command starts, since it may be a client.
    service::start(socket.listen(args.socket_group)?, tracer.clone())?;

    let Some(launcher) = launcher else {
        let following = count(followed.into(), "process", "processes");
        info!("following {following}; listening on {}", args.socket.display());
        while !signals.asked_to_end(PollTimeout::NONE) {}
        return Ok(None);
    };
    let root = launcher.release()?;
    let (status, asked_to_end) = signals.wait_for(root);
    let limit = if asked_to_end { args.linger.min(Duration::from_millis(200)) } else { args.linger };
    linger(tracer, root.as_raw() as u32, signals, limit)?;
    Ok(Some(status))
}

/// Waits for what the command has left running, such as a daemon or a helper that is about to exit.
fn linger(tracer: &Tracer, root: u32, signals: &Signals, limit: Duration) -> anyhow::Result<()> {
    let (start, mut told) = (Instant::now(), false);
    while let left @ 1.. = tracer.tree_size(root)?
        && start.elapsed() < limit
    {
        if !told && start.elapsed() > Duration::from_millis(500) {
            let until = match limit {
                Duration::MAX => "until Ctrl-C".into(),
                _ => format!("for up to {} (see --linger)", humantime::format_duration(limit)),
            };
            info!(
                "the command has left {} running; tracing on {until}",
                count(left as u64, "process", "processes")
            );
            told = true;
        }
        if signals.asked_to_end(if told { 100u8 } else { 10 }.into()) {
            break;
        }
    }
    Ok(())
}

/// Prints the summary and writes the file. Returns false if the file is not where it was asked for.
fn conclude(snapshot: Snapshot, with_summary: bool, output: Option<&Output>) -> bool {
    if with_summary {
        let mut summary = Vec::new();
        // Standard error may be closed by now, which must not cost the file.
        let _ = report::summary(&snapshot, &mut summary).and_then(|()| io::stderr().write_all(&summary));
    }
    let Some(output) = output else {
        info!("for every stack, run with --output FILE and then `memtracectl report FILE`");
        return true;
    };
    let save = |output: &Output| {
        output.write(|out| report::file::write(snapshot.clone(), out))?;
        info!("wrote {0}; read it with `memtracectl report {0}`", output.path().display());
        anyhow::Ok(())
    };
    let Err(error) = save(output) else { return true };
    error!("{error}");
    // The trace may have taken all night.
    let spare =
        tempfile::Builder::new().prefix("memtrace-").suffix(".memtrace").disable_cleanup(true).tempfile();
    if let Err(error) = spare.map_err(Into::into).and_then(|spare| save(&Output::check(spare.path())?)) {
        error!("{error}");
    }
    false
}
