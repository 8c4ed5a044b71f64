//! memtracectl's commands. They know the daemon only through its gRPC service.

mod args;
mod client;
mod status;

use std::{
    io::{self, BufWriter, IsTerminal, Write},
    process::ExitCode,
};

use anyhow::{Context, bail};
use clap::Parser;
use memtrace_proto::{Snapshot, check};

use self::{
    args::{Args, Command, Listing, Report},
    client::Client,
};
use crate::{
    kernel::support,
    output::Output,
    report::{self, Format, Selection, printable, units::count},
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
        Command::Snapshot(report) => write_report(&report, || daemon()?.snapshot(&report.selection.pid))?,
        Command::Report { file, report } => write_report(&report, || Ok(report::file::read(&file)?))?,
        Command::Ps { pid, format } => {
            let snapshot = daemon()?.processes(&pid)?;
            print(|out| match format {
                Listing::Text => report::processes(&snapshot, out),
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

fn write_report(report: &Report, fetch: impl FnOnce() -> anyhow::Result<Snapshot>) -> anyhow::Result<()> {
    let path = report.output.as_deref().filter(|path| path.as_os_str() != "-");
    let format = match (report.format, path) {
        (Some(format), _) => format,
        (None, None) => Format::Text,
        (None, Some(path)) => Format::from_extension(path).with_context(|| {
            format!("can't tell the format from the name {}. Add --format, or use .txt, .json, .folded, .pickle or .memtrace", path.display())
        })?,
    };
    if matches!(format, Format::Snapshot | Format::Torch) && path.is_none() && io::stdout().is_terminal() {
        bail!("this format is not text. Add -o FILE");
    }
    let output = path.map(Output::check).transpose()?;
    let mut snapshot = fetch()?;
    report.selection.apply(&mut snapshot, format)?;
    if matches!(format, Format::Folded | Format::Torch | Format::Chrome) {
        warn_of_gaps(&snapshot);
    }
    let write = |out: &mut dyn Write| report::write(snapshot, format, &report.selection, out);
    match output {
        Some(output) => Ok(output.write(write)?),
        None => print(write),
    }
}

/// For a format that has no place for them.
fn warn_of_gaps(snapshot: &Snapshot) {
    let kinds = snapshot
        .processes
        .iter()
        .flat_map(|process| &process.gaps)
        .chain(snapshot.info.iter().flat_map(|info| &info.folded_gaps))
        .map(|gap| &*gap.kind);
    let lost = snapshot.info.as_ref().filter(|info| info.lost_events > 0).map(|_| "lost_events");
    let kinds = Vec::from_iter(kinds.chain(lost).collect::<std::collections::BTreeSet<_>>());
    if !kinds.is_empty() {
        let kinds = kinds.join(", ");
        let _ = writeln!(
            io::stderr(),
            "memtracectl: warning: the trace has gaps ({}); the text report explains them",
            printable(&kinds)
        );
    }
}
