//! memtracectl's commands. They know the daemon only through its gRPC service.

mod args;
mod client;
mod connect;
mod events;
mod manuals;
mod progress;
mod reports;
mod run;
pub mod shared;
mod status;
mod top;

use std::{
    io::{self, BufWriter, Write},
    process::ExitCode,
};

use anyhow::Context;
use clap::Parser;
use memtrace_proto::{Diagnosis, FollowRequest, HeapMode, check};
use memtrace_report::{self as report, Format, Paint, Selection, printable, units::count};

use self::{
    args::{Args, Command, Listing},
    client::Client,
    shared::launch::LaunchError,
};

/// What memtracectl needs from the daemon's crate, which depends on this one.
pub struct DaemonHooks {
    /// Defines memtraced's command line, for man pages and shell completions.
    pub command_line: fn() -> clap::Command,
    /// Checks what this machine's kernel and the caller's privileges allow, for `doctor`.
    pub diagnose: fn() -> Diagnosis,
}

/// Runs memtracectl with this process's arguments.
pub fn main(hooks: &DaemonHooks) -> ExitCode {
    match run(Args::parse(), hooks) {
        Ok(status) => status,
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "memtracectl: {}", printable(&format!("{error:#}")));
            error.downcast_ref::<LaunchError>().map_or(ExitCode::FAILURE, |error| error.status().into())
        }
    }
}

fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush()).context("can't write the output")
}

fn run(Args { daemon: address, command }: Args, hooks: &DaemonHooks) -> anyhow::Result<ExitCode> {
    let daemon = || Client::connect(&address);
    match command {
        Command::Snapshot { saved, report } => reports::report(&address, &[], saved.as_deref(), report)?,
        Command::Report { files, report } => reports::report(&address, &files, None, report)?,
        Command::Diff(diff) => reports::diff(&address, diff)?,
        Command::Leaks(leaks) => reports::leaks(&address, leaks)?,
        Command::Top(top) => top::run(&address, top)?,
        Command::Completions { shell, program } => {
            print(|out| manuals::completions((hooks.command_line)(), shell, program.as_deref(), out))?
        }
        Command::Man { folder } => manuals::man_pages((hooks.command_line)(), &folder)?,
        Command::Ps { pid, format } => {
            let snapshot = daemon()?.processes(&pid)?;
            print(|out| match format {
                Listing::Text => report::text::listing(&snapshot, Paint::for_stream(&io::stdout()), out),
                Listing::Json => report::write(snapshot, Format::Json, &Selection::default(), out),
            })?;
        }
        Command::Status { format } => {
            let status = daemon()?.status()?;
            print(|out| status::write_status(&status, format, out))?;
        }
        Command::Run(run) => return run::run(&address, &run),
        Command::Saved { format } => {
            let saved = daemon()?.saved_snapshots()?;
            print(|out| events::write_saved(&saved, format, out))?;
        }
        Command::Events { kind, format } => {
            let mut client = daemon()?;
            let mut next = client.events(kind.into_iter().map(|kind| kind as i32).collect())?;
            let _ = writeln!(io::stderr(), "memtracectl: waiting for events");
            loop {
                let event = next()?;
                print(|out| events::write_event(&event, format, out))?;
            }
        }
        Command::Follow { pid, heap, duration } => {
            let heap_mode = heap.map_or("", HeapMode::name).into();
            let duration_ns = duration.map_or(0, |it| it.as_nanos().try_into().unwrap_or(u64::MAX));
            let request = FollowRequest { pid, heap_mode, duration_ns, launching: Vec::new() };
            let followed = daemon()?.follow(request)?.processes;
            let how = heap.map_or(String::new(), |heap| format!(", with the heap {}", heap.name()))
                + &duration.map_or(String::new(), |it| format!(", for {}", humantime::format_duration(it)));
            print(|out| match (followed, heap) {
                (0, None) => writeln!(out, "Process {pid} is followed already."),
                (0, Some(_)) => writeln!(out, "Still following pid {pid}{how}."),
                _ => writeln!(
                    out,
                    "Following {} from pid {pid}{how}.",
                    count(followed.into(), "process", "processes")
                ),
            })?;
        }
        Command::Unfollow { pid } => {
            let stopped = count(daemon()?.unfollow(pid)?.into(), "process", "processes");
            print(|out| writeln!(out, "Stopped following {stopped} from pid {pid}."))?;
        }
        Command::Doctor { format } => {
            let daemon = daemon().and_then(|mut client| client.status());
            let diagnosis = (hooks.diagnose)();
            print(|out| status::write_diagnosis(&diagnosis, &daemon, format, out))?;
            if diagnosis.checks.iter().any(|check| check.result() == check::Result::Failed) {
                return Ok(ExitCode::FAILURE);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}
