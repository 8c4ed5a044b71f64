//! memtracectl. It knows the daemon only through its gRPC service.
//!
//! `args` defines the command line, and each command has a module of its own. Only `run` needs Linux. The binary is in
//! the daemon's package, so that one `cargo install` gives both programs. `examples/memtracectl.rs` is the client alone.

mod args;
mod check;
mod client;
mod connect;
mod destination;
mod doctor;
mod events;
mod follow;
mod manuals;
mod naming;
mod progress;
mod reports;
#[cfg(target_os = "linux")]
mod run;
mod saved;
pub mod shared;
mod source;
mod status;
mod top;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;
use memtrace_proto::Diagnosis;
use memtrace_report::printable;

use self::{
    args::{Args, Command},
    source::Source,
};

/// What memtracectl needs from the daemon's crate, which depends on this one.
pub struct DaemonHooks {
    /// Defines memtraced's command line, for man pages and shell completions.
    pub command_line: fn() -> clap::Command,
    /// Checks what this machine's kernel and the caller's privileges allow, for `doctor`.
    pub diagnose: fn() -> Diagnosis,
}

/// Runs memtracectl with this process's arguments. With no `hooks`, it knows nothing of a memtraced on this machine.
pub fn main(hooks: Option<&DaemonHooks>) -> ExitCode {
    dispatch(Args::parse(), hooks).unwrap_or_else(|error| fail(&error))
}

fn dispatch(Args { daemon, command }: Args, hooks: Option<&DaemonHooks>) -> anyhow::Result<ExitCode> {
    let memtraced = || hooks.map(|it| (it.command_line)());
    match command {
        Command::Snapshot { saved, report } => {
            let source = saved.as_ref().map_or(Source::Daemon(&daemon), |it| Source::Saved(&daemon, it));
            reports::report(source, report)?
        }
        Command::Report { files, report } => reports::report(Source::Files(&files), report)?,
        Command::Diff(args) => reports::diff(&daemon, args)?,
        Command::Leaks(args) => reports::leaks(&daemon, args)?,
        Command::Ps { pid, format } => reports::ps(&daemon, &pid, format)?,
        Command::Top(args) => top::run(&daemon, args)?,
        Command::Status { format } => status::run(&daemon, format)?,
        Command::Saved { history, pod, format } => saved::run(&daemon, history, pod.as_deref(), format)?,
        Command::Events(args) => events::run(&daemon, &args)?,
        Command::Follow { pid, heap, duration } => follow::follow(&daemon, pid, heap, duration)?,
        Command::Unfollow { pid } => follow::unfollow(&daemon, pid)?,
        Command::Completions { shell, program } => {
            manuals::completions(memtraced(), shell, program.as_deref())?
        }
        Command::Man { folder } => manuals::man_pages(memtraced(), &folder)?,
        Command::Check(args) => return check::run(&daemon, args),
        Command::Doctor { format } => return doctor::run(&daemon, hooks.map(|it| it.diagnose), format),
        #[cfg(target_os = "linux")]
        Command::Run(args) => return run::run(&daemon, &args),
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints the error, and chooses the exit status.
fn fail(error: &anyhow::Error) -> ExitCode {
    // Whoever reads the output, such as `head`, has seen enough.
    if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "memtracectl: {}", printable(&format!("{error:#}")));
    #[cfg(target_os = "linux")]
    if let Some(error) = error.downcast_ref::<shared::launch::LaunchError>() {
        return error.status().into();
    }
    ExitCode::FAILURE
}
