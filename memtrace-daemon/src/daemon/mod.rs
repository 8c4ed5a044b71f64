//! memtraced, from start to exit.

pub(crate) mod args;
mod config;
mod historian;
mod state_dir;
mod supervise;

use std::{
    io::{self, Write},
    iter,
    process::{ExitCode, ExitStatus},
    sync::Arc,
    thread,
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
use memtrace_symbols::Debuginfod;
use nix::{
    poll::PollTimeout,
    sys::resource::{Resource, getrlimit, setrlimit},
};
use sd_notify::NotifyState;
use tracing::{error, info};

use self::{
    args::Args,
    config::{FileFlag, Options},
    state_dir::{Occasion, StateDir},
    supervise::Exit,
};
use crate::{
    bpf::{self, support},
    files::DebugSources,
    follow::Order,
    linux::{exit, process},
    service::{Server, Socket},
    tracer::{Query, Settings, SnapshotSink, Subset, Tracer},
};

/// The exit status for a mistake in the options, on which systemd doesn't restart the daemon.
const USAGE_ERROR: u8 = 2;

const DEBUGINFOD_CACHE: &str = "/var/cache/memtrace/debuginfod";

/// Bounds the search for a process's ancestors, which reused pids could send round in a circle.
const MAX_ANCESTORS: usize = 4096;

/// Runs memtraced with this process's arguments.
pub fn main() -> ExitCode {
    let options = config::parse(std::env::args_os().collect());
    log::start("memtraced", options.as_ref().is_ok_and(|options| options.args.verbose));
    let Options { args, from_file } = match options.and_then(|it| check(&it).map(|()| it)) {
        Ok(options) => options,
        Err(error) => {
            // clap prints its own errors, which include --help and --version.
            error.downcast_ref().map(clap::Error::exit);
            error!("{error:#}");
            return ExitCode::from(USAGE_ERROR);
        }
    };
    if args.check_config {
        let print = |flag: &FileFlag| writeln!(io::stdout(), "{}", printable(&flag.word.to_string_lossy()));
        return from_file.iter().try_for_each(print).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    match run(&args) {
        Ok(status) => signals::end_like(status),
        Err(error) => {
            log_error(&args, &error);
            error.downcast_ref::<LaunchError>().map_or(ExitCode::FAILURE, |error| error.status().into())
        }
    }
}

/// Logs only the first line without --verbose, since an error can hold thousands of lines of the verifier's log.
fn log_error(args: &Args, error: &anyhow::Error) {
    let message = format!("{error:#}");
    let mut lines = message.lines();
    error!("{}", lines.next().unwrap_or_default());
    if args.verbose {
        lines.for_each(|line| error!("{line}"));
    } else if lines.next().is_some() {
        error!("--verbose shows the details");
    }
}

/// Finds the mistakes in the options that show without starting anything.
fn check(Options { args, from_file }: &Options) -> anyhow::Result<()> {
    if let Some(folder) = &args.state_dir
        && let Some(file) = folder.ancestors().find(|it| it.exists()).filter(|it| !it.is_dir())
    {
        bail!("can't use {} as the --state-dir: {} is not a folder", folder.display(), file.display());
    }
    if args.snapshot_every.is_some() && args.state_dir.is_none() {
        bail!("--snapshot-every needs a --state-dir to keep the history in");
    }
    if let Some(flag) = args.fast.flag().filter(|_| args.command.is_empty()) {
        let key = from_file.iter().find(|it| it.word == flag);
        let location = key.map(|it| format!("{}: ", it.location)).unwrap_or_default();
        bail!(
            "{location}{flag} needs a command to launch, as in `memtraced {flag} -- ./program`: it preloads a library, which a running \
             process can't be given. With a daemon that is running, use `memtracectl run {flag}`"
        );
    }
    // A service's variables come from its unit, and not from the shell in which its file is checked.
    if !args.check_config {
        debuginfod(args)?;
    }
    Server::check(&args.service_settings())
}

fn debuginfod(args: &Args) -> anyhow::Result<Option<Debuginfod>> {
    Ok(args.debuginfod.then(|| Debuginfod::from_environment(Some(DEBUGINFOD_CACHE.into()))).transpose()?)
}

/// Starts up, traces, and shuts down. Returns the status to exit with.
fn run(args: &Args) -> anyhow::Result<ExitStatus> {
    if let Some(failed) = support::requirements().iter().find(|check| check.result() == Outcome::Failed) {
        bail!("{}", failed.detail);
    }
    args.fast.warn_if_idle(args.heap_mode());
    let output = args.output.as_deref().map(Output::check).transpose()?;
    // The command's process is forked before there are other threads or blocked signals. It waits to be released.
    let account = args.user.clone().map(Account::of).or_else(Account::behind_sudo);
    let launcher = (!args.command.is_empty()).then(|| Launcher::fork(&args.command, account.as_ref()));
    let launcher = launcher.transpose().context("can't fork")?;

    let signals = Signals::block()?;
    let socket = Socket::claim(&args.socket)?;
    let open =
        |folder| StateDir::open(folder, args.keep_snapshots.map(|it| it as usize), args.max_state_size);
    let state_dir = args.state_dir.as_deref().map(open).transpose()?.map(Arc::new);
    let server = Server::prepare(args.service_settings(), state_dir.clone().map(|it| it as _))?;
    let tracer = Arc::new(start_tracer(args, state_dir.clone())?);
    supervise::start(tracer.clone(), if launcher.is_some() { Exit::AfterCommand } else { Exit::AtOnce })?;
    if let Some((state_dir, every)) = state_dir.as_ref().zip(args.snapshot_every) {
        historian::start(&tracer, state_dir, every).context("can't start the history")?;
    }

    let traced = trace(args, &tracer, server, &socket, &signals, launcher);
    let status = shut_down(args, &tracer, traced, socket, output.as_ref(), state_dir.as_deref());
    exit::leave_stalled_files_behind();
    status
}

fn start_tracer(args: &Args, state_dir: Option<Arc<StateDir>>) -> anyhow::Result<Tracer> {
    // Each thread that is found running takes two descriptors, and each mapped file one.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;
    let sink = state_dir.map(|folder| {
        Arc::new(move |events: &[_], snapshot: &_| folder.save_incident(events, snapshot)) as SnapshotSink
    });
    Tracer::start(Settings {
        heap: args.heap_mode(),
        sample_interval: args.sample_interval,
        max_overhead: args.max_overhead,
        max_memory: args.max_memory,
        chooses: args.selector().is_some(),
        rss_threshold: args.snapshot_at_rss,
        sink,
        empty_probes: args.empty_probes,
        safe_returns: args.safe_returns || support::return_probes_can_kill(),
        ring_size: args.ring_size.unwrap_or_else(bpf::default_ring_size),
        keep_exited: args.keep_exited,
        debug_sources: DebugSources { folders: args.debug_dir.clone(), debuginfod: debuginfod(args)? },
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
    let mut variables = Vec::new();
    if let Some(launcher) = &launcher {
        let order = Order { launching: args.command.clone(), fast: args.fast.is_on(), ..Order::default() };
        variables = args.fast.variables(tracer.follow(launcher.pid.as_raw() as u32, order)?.recorder)?;
    }
    let followed = follow_running(args, tracer)?;
    // The server starts before the command does, since the command may be a client.
    server.start(socket, tracer.clone())?;
    // This does nothing unless systemd has started us.
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    let Some(launcher) = launcher else {
        let following = count(followed.into(), "process", "processes");
        info!("following {following}; listening on {}", args.socket.display());
        // If a thread fails, `supervise` sends the signal.
        while !signals.asked_to_end(PollTimeout::NONE) {}
        return Ok(None);
    };
    let root = launcher.release(&variables)?;
    let tree_size = || Ok(tracer.tree_size(root.as_raw() as u32)?);
    let (status, lingered) = command::wait(root, signals, args.linger, tree_size);
    lingered.map(|()| Some(status))
}

/// Follows the running processes that the options choose, and returns how many there are.
fn follow_running(args: &Args, tracer: &Tracer) -> anyhow::Result<u32> {
    // Ancestors first, so that a pid inside another's tree is followed as part of that tree.
    let depth =
        |&pid: &u32| iter::successors(Some(pid), |&pid| process::parent(pid)).take(MAX_ANCESTORS).count();
    let mut pids = args.follow_pid.clone();
    pids.sort_by_cached_key(depth);
    let mut followed = 0;
    for pid in pids {
        followed += tracer.follow(pid, Order::default())?.processes;
    }
    if let Some(selector) = args.selector() {
        for cgroup in selector.awaited_cgroups() {
            info!("waiting for the cgroup {cgroup}, which doesn't exist yet");
        }
        followed += tracer.follow_chosen(selector)?;
    }
    Ok(followed)
}

/// Takes the probes off, and writes the last snapshot wherever it is wanted. `traced` is the result of [`trace`].
fn shut_down(
    args: &Args,
    tracer: &Tracer,
    traced: anyhow::Result<Option<ExitStatus>>,
    socket: Socket,
    output: Option<&Output>,
    state_dir: Option<&StateDir>,
) -> anyhow::Result<ExitStatus> {
    let take_snapshot = || tracer.snapshot(Query::default(), Subset::All);
    let ending = traced.and_then(|status| {
        // A command's snapshot is summarized on standard error, even with no --output.
        let is_wanted = status.is_some() || output.is_some() || args.snapshot_every.is_some();
        Ok((status, is_wanted.then(take_snapshot).transpose()?))
    });
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    drop(socket);
    thread::scope(|scope| {
        // The kernel is slow to remove probes, so the files are written meanwhile.
        scope.spawn(|| tracer.close());
        let has_failed = tracer.health().failed_thread().is_some();
        if has_failed && let Some(state_dir) = state_dir {
            let already_taken = ending.as_ref().ok().and_then(|(_, snapshot)| snapshot.clone());
            if let Some(snapshot) = already_taken.or_else(|| take_snapshot().ok()) {
                state_dir.save_after_failure(&snapshot);
            }
        }
        let (status, snapshot) = ending?;
        if let Some((state_dir, snapshot)) =
            state_dir.zip(snapshot.as_ref()).filter(|_| args.snapshot_every.is_some())
        {
            state_dir.add_to_history(Occasion::Shutdown, snapshot);
        }
        let is_saved = (snapshot.filter(|_| status.is_some() || output.is_some()))
            .is_none_or(|snapshot| command::conclude(&snapshot, status.is_some(), output, Format::Snapshot));
        Ok(command::final_status(status.unwrap_or_default(), is_saved && !has_failed))
    })
}
