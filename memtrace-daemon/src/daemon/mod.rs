//! memtraced, from start to exit.

pub(crate) mod args;
mod config;
mod supervise;

use std::{
    io::{self, Write},
    process::{ExitCode, ExitStatus},
    sync::Arc,
};

use anyhow::{Context, bail};
use memtrace_ctl::shared::{
    command,
    launch::{Account, LaunchError, Launcher},
    log,
    output::Output,
    signals::{self, Signals},
};
use memtrace_proto::check::Result as Outcome;
use memtrace_report::{Format, printable, units::count};
use nix::{
    poll::PollTimeout,
    sys::resource::{Resource, getrlimit, setrlimit},
};
use sd_notify::NotifyState;
use tracing::{error, info};

use self::args::Args;
use crate::{
    kernel::{self, support},
    probe::Order,
    process::{HeapMode, running},
    saved::Store,
    service::{Server, Socket},
    tracer::{Keeper, Query, Settings, Subset, Tracer},
};

/// Runs memtraced with this process's arguments.
pub fn main() -> ExitCode {
    let parsed = config::parse(std::env::args_os().collect());
    log::start("memtraced", parsed.as_ref().is_ok_and(|(args, _)| args.verbose));
    let args = match parsed.and_then(|parsed| check(&parsed.0).map(|()| parsed)) {
        Ok((args, added)) if args.check_config => {
            let print =
                |word: &std::ffi::OsString| writeln!(io::stdout(), "{}", printable(&word.to_string_lossy()));
            return added.iter().try_for_each(print).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
        }
        Ok((args, _)) => args,
        Err(error) => {
            error.downcast_ref().map(clap::Error::exit);
            error!("{error:#}");
            return ExitCode::from(2);
        }
    };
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

/// The mistakes in the options that show without starting anything.
fn check(args: &Args) -> anyhow::Result<()> {
    if let Some(folder) = &args.state_dir
        && let Some(file) = folder.ancestors().find(|it| it.exists()).filter(|it| !it.is_dir())
    {
        bail!("can't use {} as the --state-dir: {} is not a folder", folder.display(), file.display());
    }
    Server::check(args)
}

fn run(args: &Args) -> anyhow::Result<ExitStatus> {
    if let Some(failed) = support::requirements().iter().find(|check| check.result() == Outcome::Failed) {
        bail!("{}", failed.detail);
    }
    let output = args.output.as_deref().map(Output::check).transpose()?;
    let account = args.user.clone().map(Account::of).or_else(Account::behind_sudo);
    let launcher = (!args.command.is_empty()).then(|| Launcher::fork(&args.command, account.as_ref()));
    let launcher = launcher.transpose().context("can't fork")?;

    let signals = Signals::block()?;
    let socket = Socket::claim(&args.socket)?;
    let open = |folder| Store::open(folder, args.keep_snapshots as usize, args.max_state_size).map(Arc::new);
    let store = args.state_dir.as_deref().map(open).transpose()?;
    let keeper = store
        .clone()
        .map(|store| Arc::new(move |events: &[_], snapshot| store.keep(events, snapshot)) as Keeper);
    let server = Server::prepare(args, store.clone())?;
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
        keeper,
        safe_returns: args.safe_returns || support::return_probes_can_kill(),
        ring_size: args.ring_size.unwrap_or_else(kernel::default_ring_size),
        keep_exited: args.keep_exited,
        debug_folders: args.debug_dir.clone(),
    })?);

    supervise::start(tracer.clone())?;

    let traced = trace(args, &tracer, server, &socket, &signals, launcher).and_then(|status| {
        let wanted = status.is_some() || output.is_some();
        Ok((status, wanted.then(|| tracer.snapshot(Query::default(), Subset::All, true)).transpose()?))
    });
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    drop(socket);
    std::thread::scope(|scope| {
        // The kernel takes a while over this, and we need not wait to write.
        scope.spawn(|| tracer.close());
        let has_failed = tracer.health().failed_thread().is_some();
        if let Some(store) = store.filter(|_| has_failed)
            && let Ok(snapshot) = tracer.snapshot(Query::default(), Subset::All, true)
        {
            store.keep_after_failure(snapshot);
        }
        let (status, snapshot) = traced?;
        let saved = snapshot.is_none_or(|snapshot| {
            command::conclude(snapshot, status.is_some(), output.as_ref(), Format::Snapshot)
        });
        Ok(command::final_status(status.unwrap_or_default(), saved && !has_failed))
    })
}

/// Traces until it is time to exit. Returns the command's status, if there is a command.
fn trace(
    args: &Args,
    tracer: &Arc<Tracer>,
    server: Server,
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
    let mut followed = pids
        .iter()
        .map(|&pid| tracer.follow(pid, Order::default()).map(|it| it.processes))
        .sum::<Result<u32, _>>()?;
    followed += args.selector().map_or(Ok(0), |selector| tracer.follow_chosen(selector))?;
    // Before the command starts, since it may be a client.
    server.start(socket.listen(args.socket_group, args.private_socket)?, tracer.clone())?;
    // Only under systemd is anybody listening.
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    let Some(launcher) = launcher else {
        let following = count(followed.into(), "process", "processes");
        info!("following {following}; listening on {}", args.socket.display());
        while !signals.asked_to_end(PollTimeout::from(250u8)) && tracer.health().failed_thread().is_none() {}
        return Ok(None);
    };
    let root = launcher.release()?;
    let tree_size = || Ok(tracer.tree_size(root.as_raw() as u32)?);
    let (status, lingered) = command::wait(root, signals, args.linger, tree_size);
    lingered.map(|()| Some(status))
}
