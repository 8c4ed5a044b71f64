//! memtracectl's command line.

use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};

use crate::{
    DEFAULT_SOCKET,
    report::{Format, Selection},
};

/// Shows which code, in which process, holds memory: from a running memtraced, or from its snapshot files.
#[derive(Parser)]
#[command(name = "memtracectl", version)]
pub struct Args {
    /// The daemon's socket
    #[arg(long, global = true, value_name = "PATH", env = "MEMTRACE_SOCKET", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Report on what the daemon is tracing
    Snapshot(Report),
    /// Report on a snapshot file; needs no root, daemon or original binaries
    Report {
        /// A file from `memtraced --output` or `memtracectl snapshot -o FILE.memtrace`
        file: PathBuf,
        #[command(flatten)]
        report: Report,
    },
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
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Listing {
    Text,
    Json,
}
