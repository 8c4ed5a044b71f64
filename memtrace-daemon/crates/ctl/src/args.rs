//! memtracectl's command line.

use std::{path::PathBuf, time::Duration};

use clap::{ArgGroup, Parser, Subcommand, ValueEnum};
use memtrace_proto::{DEFAULT_SOCKET, HeapMode, event::Kind, limits::MaxIncrease};
use memtrace_report::{DiffFormat, Format, Selection, when};

/// Shows which code, in which process, holds memory: from a running memtraced, or from its snapshot files.
#[derive(Parser)]
#[command(name = "memtracectl", version)]
pub struct Args {
    #[command(flatten)]
    pub daemon: Address,

    #[command(subcommand)]
    pub command: Command,
}

/// Where the daemon is, and what it takes to be admitted.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Daemon")]
pub struct Address {
    /// The daemon's socket
    #[arg(long, global = true, value_name = "PATH", env = "MEMTRACE_SOCKET", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,

    /// Use the daemon that has this --listen address, in place of the socket
    #[arg(long, global = true, value_name = "HOST:PORT", env = "MEMTRACE_CONNECT")]
    pub connect: Option<String>,

    /// Its certificate, or the authority that has signed that, in PEM
    #[arg(long, global = true, value_name = "FILE", env = "MEMTRACE_TLS_CA", hide_short_help = true)]
    pub tls_ca: Option<PathBuf>,

    /// A client certificate, in PEM
    #[arg(long, global = true, value_name = "FILE", env = "MEMTRACE_TLS_CERT", hide_short_help = true)]
    pub tls_cert: Option<PathBuf>,

    /// Its private key [default: in the certificate's file]
    #[arg(long, global = true, value_name = "FILE", env = "MEMTRACE_TLS_KEY", hide_short_help = true)]
    pub tls_key: Option<PathBuf>,

    /// A file with the daemon's token
    #[arg(long, global = true, value_name = "FILE", env = "MEMTRACE_TOKEN_FILE", hide_short_help = true)]
    pub token_file: Option<PathBuf>,

    /// Connect without TLS
    #[arg(long, global = true, hide_short_help = true, conflicts_with_all = ["tls_ca", "tls_cert"])]
    pub insecure: bool,
}

/// Where to find names for the frames that a snapshot has none for.
#[derive(clap::Args)]
#[command(next_help_heading = "Names")]
pub struct DebugFiles {
    /// Name frames from debug files that are fetched from the servers in DEBUGINFOD_URLS
    #[arg(long)]
    pub debuginfod: bool,

    /// Name frames from the debug files, or the unstripped binaries, in this folder and /usr/lib/debug (repeatable)
    #[arg(long, value_name = "DIR", value_parser = parse_folder)]
    pub debug_dir: Vec<PathBuf>,
}

fn parse_folder(path: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(path)).filter(|path| path.is_dir()).ok_or("there is no such folder")
}

#[derive(Subcommand)]
pub enum Command {
    /// Report on what the daemon is tracing
    Snapshot {
        /// Report on a saved snapshot: a name from `memtracectl saved`, "latest", or the nearest to an age or a time,
        /// such as 8h or 03:00
        #[arg(long, value_name = "WHEN", value_parser = Saved::parse)]
        saved: Option<Saved>,
        #[command(flatten)]
        report: Report,
    },
    /// Run a command and have the daemon trace it from its first allocation; needs no root
    #[cfg(target_os = "linux")]
    Run(Run),
    /// List the snapshots that the daemon has saved: of incidents, and for its history
    Saved {
        /// List each snapshot of the history, and not just their span
        #[arg(long)]
        history: bool,
        /// Only the incidents of this Kubernetes pod
        #[arg(long, value_name = "[NAMESPACE/]NAME", conflicts_with = "history")]
        pod: Option<String>,
        /// The output's format
        #[arg(long, default_value = "text")]
        format: Listing,
    },
    /// Print each process that starts, ends, grows or runs out of memory, until interrupted
    Events(Events),
    /// Report on snapshot files, merged if there are several; needs no root, daemon or original binaries
    Report {
        /// Files from `memtraced --output` or `memtracectl snapshot -o FILE.memtrace`
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        report: Report,
    },
    /// Show what grew and what shrank between two snapshots, of one run or of two
    #[command(mut_arg("merge_workers", |it| it.hide(true)))]
    Diff(Diff),
    /// Rank the stacks that keep growing
    #[command(mut_arg("view", |it| it.hide(true)), mut_arg("merge_workers", |it| it.hide(true)))]
    Leaks(Leaks),
    /// Judge a trace by limits, for CI: exits with 3 if one is exceeded, and with 4 if a gap leaves that open
    #[command(mut_args(|it| match it.get_id().as_str() {
        "top" | "frames" | "group_by" | "merge_workers" | "whole_stacks" => it.hide(true),
        "view" => it.help("The figure that --max-increase compares [default: peak]"),
        _ => it,
    }))]
    Check(Check),
    /// Watch processes and their largest and fastest-growing lines
    #[command(mut_arg("group_by", |it| it.default_value("line")), mut_arg("whole_stacks", |it| it.hide(true)))]
    #[command(mut_arg("debuginfod", |it| it.requires("files")), mut_arg("debug_dir", |it| it.requires("files")))]
    Top(Top),
    /// List the followed processes and their totals
    Ps {
        /// Only this process (repeatable)
        #[arg(long, value_name = "PID")]
        pid: Vec<u32>,
        /// The output's format
        #[arg(long, default_value = "text")]
        format: Listing,
    },
    /// Show the daemon's own state
    Status {
        /// The output's format
        #[arg(long, default_value = "text")]
        format: Listing,
    },
    /// Follow a running process, its descendants and all that they start
    Follow {
        /// The process
        pid: u32,
        /// How to trace its heap [default: as the daemon does]
        #[arg(long, value_name = "MODE")]
        heap: Option<HeapMode>,
        /// After this long, go back to how it was traced before, if at all
        #[arg(long = "for", value_name = "DURATION", value_parser = parse_interval)]
        duration: Option<Duration>,
    },
    /// Stop following a tree; its figures stay
    Unfollow {
        /// The pid that was followed
        pid: u32,
    },
    /// Check what this kernel and these privileges allow
    Doctor {
        /// The output's format
        #[arg(long, default_value = "text")]
        format: Listing,
    },
    /// Print a script that completes the arguments of both programs in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
        /// Only for this program, as a folder of completions needs
        #[arg(value_parser = ["memtracectl", "memtraced"])]
        program: Option<String>,
    },
    /// Write the man pages of both programs
    Man {
        /// Where to, such as /usr/local/share/man/man1; it is made if it is missing
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

#[cfg(target_os = "linux")]
#[derive(clap::Args)]
pub struct Run {
    /// Write the trace at the end, in the format of the extension or else as a snapshot file
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// How the heap is traced
    #[arg(long, value_name = "MODE", default_value = "exact")]
    pub heap: HeapMode,

    #[command(flatten)]
    pub fast: crate::shared::fast::FastArgs,

    /// How long to go on tracing what COMMAND leaves running: a duration, or "forever"
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = crate::shared::command::parse_linger)]
    pub linger: Duration,

    /// The command to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<std::ffi::OsString>,
}

/// A choice among the daemon's saved snapshots.
#[derive(Clone)]
pub enum Saved {
    Latest,
    Named(String),
    /// The nearest to this time, in nanoseconds since 1970.
    At(u64),
}

impl Saved {
    fn parse(text: &str) -> Result<Self, String> {
        match text.trim() {
            "latest" => Ok(Self::Latest),
            // Every name is a time in UTC, a dash and a reason.
            name if name.contains("Z-") => Ok(Self::Named(name.into())),
            other => when::parse(other)
                .map(Self::At)
                .map_err(|why| format!("{why}; or a name from `memtracectl saved`")),
        }
    }
}

#[derive(clap::Args)]
pub struct Events {
    /// Only events of this kind (repeatable)
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    pub kind: Vec<EventKind>,

    /// Begin with the stored events from this age or time on, such as 8h or 03:00
    #[arg(long, value_name = "WHEN", value_parser = when::parse)]
    pub from: Option<u64>,

    /// Print only the stored events up to this age or time, or "now", and exit
    #[arg(long, value_name = "WHEN", value_parser = when::parse)]
    pub to: Option<u64>,

    /// The output's format; JSON has one event on each line
    #[arg(long, default_value = "text")]
    pub format: Listing,
}

#[derive(clap::Args)]
pub struct Report {
    /// The output's format [default: from the extension of -o, otherwise text]
    #[arg(long)]
    pub format: Option<Format>,

    /// Write to this file, atomically
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,

    #[command(flatten)]
    pub selection: Selection,

    #[command(flatten)]
    pub debug_files: DebugFiles,
}

#[derive(clap::Args)]
pub struct Diff {
    /// The earlier snapshot file; with --from and no other, the one whose window is compared from start to end
    #[arg(required_unless_present_any = ["saved", "from"])]
    pub before: Option<PathBuf>,

    /// The later one [default: the daemon's books as they are now]
    pub after: Option<PathBuf>,

    /// In place of the files, compare a saved snapshot with the daemon's books, or with a second one: a name, "latest",
    /// an age or a time
    #[arg(long, value_name = "WHEN", value_parser = Saved::parse, conflicts_with = "before")]
    pub saved: Vec<Saved>,

    /// Match frames without their line numbers, to compare two versions of a program
    #[arg(long)]
    pub ignore_lines: bool,

    /// The output's format [default: from the extension of -o, otherwise text]
    #[arg(long)]
    pub format: Option<DiffFormat>,

    /// Write to this file, atomically
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,

    #[command(flatten)]
    pub selection: Selection,

    #[command(flatten)]
    pub debug_files: DebugFiles,
}

#[derive(clap::Args)]
pub struct Leaks {
    /// Snapshot files, merged if there are several [default: the daemon's books]
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,

    /// Look at a saved snapshot: a name, "latest", an age or a time
    #[arg(long, value_name = "WHEN", value_parser = Saved::parse, conflicts_with = "files")]
    pub saved: Option<Saved>,

    /// The output's format [default: from the extension of -o, otherwise text]
    #[arg(long)]
    pub format: Option<Listing>,

    /// Write to this file, atomically
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,

    #[command(flatten)]
    pub selection: Selection,

    #[command(flatten)]
    pub debug_files: DebugFiles,
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("limits").required(true).multiple(true))]
pub struct Check {
    /// Snapshot files, merged if there are several [default: the daemon's books]
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,

    /// Judge a saved snapshot: a name, "latest", an age or a time
    #[arg(long, value_name = "WHEN", value_parser = Saved::parse, conflicts_with = "files")]
    pub saved: Option<Saved>,

    /// The most that a process may hold at once; with --match, those stacks at their own peak
    #[arg(long, value_name = "SIZE", value_parser = parse_size, group = "limits")]
    pub max_peak: Option<u64>,

    /// The most that a process may still hold at its end
    #[arg(long, value_name = "SIZE", value_parser = parse_size, group = "limits")]
    pub max_live: Option<u64>,

    /// Nothing may keep growing
    #[arg(long, group = "limits")]
    pub no_leaks: bool,

    /// A snapshot file of an earlier run
    #[arg(long, value_name = "FILE", requires = "max_increase", group = "limits")]
    pub baseline: Option<PathBuf>,

    /// By how much the peak, and that of each of your functions, may exceed the baseline's
    #[arg(long, value_name = "PERCENT|SIZE", value_parser = parse_increase, requires = "baseline", group = "limits")]
    pub max_increase: Option<MaxIncrease>,

    /// The output's format [default: from the extension of -o, otherwise text]
    #[arg(long)]
    pub format: Option<Listing>,

    /// Write to this file, atomically
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,

    #[command(flatten)]
    pub selection: Selection,

    #[command(flatten)]
    pub debug_files: DebugFiles,
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    parse_size::parse_size(text.trim()).map_err(|_| "give a size such as 512k, 200MiB or 1.5 GB")
}

fn parse_increase(text: &str) -> Result<MaxIncrease, &'static str> {
    const HELP: &str = "give a percentage such as 5%, or a size such as 10MiB";
    let text = text.trim().trim_start_matches('+');
    match text.strip_suffix('%') {
        Some(number) => {
            let percent = number.trim().parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
            percent.map(MaxIncrease::MaxIncreasePercent).ok_or(HELP)
        }
        None if text.parse::<f64>().is_ok_and(|it| it != 0.0) => {
            Err("a bare number could be either: write 5% or 5MiB")
        }
        None => parse_size(text).map(MaxIncrease::MaxIncreaseBytes).map_err(|_| HELP),
    }
}

#[derive(clap::Args)]
pub struct Top {
    /// Snapshot files, merged if there are several [default: the daemon's books, as they change]
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,

    /// The time between snapshots; longer if they are large
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_interval)]
    pub interval: Duration,

    #[command(flatten)]
    pub selection: Selection,

    #[command(flatten)]
    pub debug_files: DebugFiles,
}

/// A bare number means seconds.
fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let parsed = humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&format!("{text}s")));
    parsed.ok().filter(|it| it.as_millis() >= 100).ok_or("give a duration of at least 100ms, such as 2s")
}

/// Numbered as in `memtrace.v1.Event.Kind`.
#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum EventKind {
    Started = Kind::Started as isize,
    Ended = Kind::Ended as isize,
    Growth = Kind::Growth as isize,
    RssThreshold = Kind::RssThreshold as isize,
    OomKill = Kind::OomKill as isize,
    CudaOutOfMemory = Kind::CudaOutOfMemory as isize,
}

/// The formats of the commands that have only these two.
#[derive(Clone, Copy, ValueEnum)]
pub enum Listing {
    Text,
    Json,
}

impl Listing {
    pub fn of(format: Format) -> Option<Self> {
        match format {
            Format::Text => Some(Self::Text),
            Format::Json => Some(Self::Json),
            _ => None,
        }
    }
}
