//! memtracectl's commands. They know the daemon only through its gRPC service.

mod args;
mod client;
mod manuals;
mod progress;
mod reports;
mod status;
mod top;

use std::{
    io::{self, BufWriter, Write},
    process::ExitCode,
};

use anyhow::Context;
use clap::Parser;
use memtrace_proto::check;

use self::{
    args::{Args, Command, Listing},
    client::Client,
};
use crate::{
    kernel::support,
    report::{self, Format, Paint, Selection, printable, units::count},
};

/// Runs memtracectl with this process's arguments.
pub fn main() -> ExitCode {
    match run(Args::parse()) {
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
            ExitCode::FAILURE
        }
    }
}

fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush()).context("can't write the output")
}

fn run(Args { socket, command }: Args) -> anyhow::Result<ExitCode> {
    let daemon = || Client::connect(&socket);
    match command {
        Command::Snapshot(report) => reports::report(&socket, &[], report)?,
        Command::Report { files, report } => reports::report(&socket, &files, report)?,
        Command::Diff(diff) => reports::diff(&socket, diff)?,
        Command::Leaks(leaks) => reports::leaks(&socket, leaks)?,
        Command::Top(top) => top::run(&socket, top)?,
        Command::Completions { shell, program } => {
            print(|out| manuals::completions(shell, program.as_deref(), out))?
        }
        Command::Man { folder } => manuals::man_pages(&folder)?,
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
        Command::Follow { pid } => {
            let followed = daemon()?.follow(pid)?;
            print(|out| match followed {
                0 => writeln!(out, "Process {pid} is followed already."),
                _ => writeln!(
                    out,
                    "Following {} from pid {pid}.",
                    count(followed.into(), "process", "processes")
                ),
            })?;
        }
        Command::Unfollow { pid } => {
            let stopped = count(daemon()?.unfollow(pid)?.into(), "process", "processes");
            print(|out| writeln!(out, "Stopped following {stopped} from pid {pid}."))?;
        }
        Command::Doctor { format } => {
            let (diagnosis, daemon) = (support::diagnose(), daemon().and_then(|mut client| client.status()));
            print(|out| status::write_diagnosis(&diagnosis, &daemon, format, out))?;
            if diagnosis.checks.iter().any(|check| check.result() == check::Result::Failed) {
                return Ok(ExitCode::FAILURE);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}
