//! The commands that read snapshots, from files or from the daemon, and write a report.

use std::{
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use memtrace_proto::{Snapshot, file};

use super::{
    args::{self, Address, Listing},
    client::Client,
    print,
    progress::Progress,
};
use crate::shared::output::Output;
use memtrace_report::{
    self as report, Format, Paint, View,
    diff::{Diff, DiffFormat},
    leaks::Leaks,
    printable,
};

/// The `files` as one snapshot. With none, the daemon's, which need only have the `pids`.
pub fn load(
    daemon: &Address,
    files: &[PathBuf],
    pids: &[u32],
    progress: &Progress,
) -> anyhow::Result<Snapshot> {
    if files.is_empty() {
        progress.stage("Waiting for the daemon's snapshot");
        return Client::connect(daemon)?.snapshot(pids);
    }
    let mut parts = Vec::new();
    for (place, file) in (1..).zip(files) {
        let name = file.display().to_string();
        progress.stage(&format!("Reading {name} ({place} of {})", files.len()));
        parts.push((name, file::read(file)?));
    }
    progress.stage("Merging");
    report::merge(parts)
}

/// Standard output, or a file that could be written a moment ago.
struct Destination(Option<Output>);

impl Destination {
    fn new(path: Option<&Path>) -> anyhow::Result<Self> {
        Ok(Self(path.filter(|path| path.as_os_str() != "-").map(Output::check).transpose()?))
    }

    /// The format that the file's name stands for, if the command is `able` to write it.
    fn format<F>(&self, extensions: &str, able: impl Fn(Format) -> Option<F>) -> anyhow::Result<F> {
        let path = self.0.as_ref().map_or(Path::new("-.txt"), Output::path);
        Format::from_extension(path).and_then(able).with_context(|| {
            format!(
                "can't tell the format from the name {}. Add --format, or use {extensions}",
                path.display()
            )
        })
    }

    fn is_terminal(&self) -> bool {
        self.0.is_none() && io::stdout().is_terminal()
    }

    fn paint(&self) -> Paint {
        if self.is_terminal() { Paint::for_stream(&io::stdout()) } else { Paint::default() }
    }

    fn write(
        self,
        progress: Progress,
        contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let Some(output) = self.0 else {
            // The terminal is now the report's, or a pager's.
            drop(progress);
            return print(contents);
        };
        progress.stage(&format!("Writing {}", output.path().display()));
        let mut closed = false;
        let written = output.write(|out| {
            contents(out)
                .and_then(|()| out.flush())
                .inspect_err(|error| closed = error.kind() == io::ErrorKind::BrokenPipe)
        });
        if closed { Ok(()) } else { Ok(written?) }
    }
}

/// For a format that has no place for them.
fn warn_of_gaps(kinds: &str) {
    if !kinds.is_empty() {
        let kinds = printable(kinds);
        let _ = writeln!(
            io::stderr(),
            "memtracectl: warning: the trace has gaps ({kinds}); the text report explains them"
        );
    }
}

pub fn report(
    daemon: &Address,
    files: &[PathBuf],
    saved: Option<&str>,
    args: args::Report,
) -> anyhow::Result<()> {
    let args::Report { format, output, mut selection } = args;
    let destination = Destination::new(output.as_deref())?;
    let extensions = ".txt, .json, .folded, .pb.gz, .html, .pickle or .memtrace";
    let format = format.map_or_else(|| destination.format(extensions, Some), Ok)?;
    if matches!(format, Format::Snapshot | Format::Torch | Format::Pprof | Format::Html)
        && destination.is_terminal()
    {
        bail!("this format is not text for a terminal. Add -o FILE");
    }
    selection.paint = destination.paint();
    let progress = Progress::start();
    let mut snapshot = match saved {
        Some(name) => Client::connect(daemon)?.saved_snapshot(name)?,
        None => load(daemon, files, &selection.pid, &progress)?,
    };
    progress.stage("Sorting the stacks");
    selection.apply(&mut snapshot, format)?;
    let gaps = report::gap_kinds(snapshot.info.as_slice(), &snapshot.processes).join(", ");
    destination.write(progress, |out| report::write(snapshot, format, &selection, out))?;
    if matches!(format, Format::Folded | Format::Pprof | Format::Torch | Format::Chrome) {
        warn_of_gaps(&gaps);
    }
    Ok(())
}

pub fn diff(daemon: &Address, args: args::Diff) -> anyhow::Result<()> {
    let args::Diff { before, after, ignore_lines, format, output, mut selection } = args;
    let destination = Destination::new(output.as_deref())?;
    let able = |format| match format {
        Format::Text => Some(DiffFormat::Text),
        Format::Json => Some(DiffFormat::Json),
        Format::Folded => Some(DiffFormat::Folded),
        Format::Html => Some(DiffFormat::Html),
        _ => None,
    };
    let format = format.map_or_else(|| destination.format(".txt, .json, .folded or .html", able), Ok)?;
    if format == DiffFormat::Html && destination.is_terminal() {
        bail!("this format is not text for a terminal. Add -o FILE");
    }
    selection.paint = destination.paint();
    let progress = Progress::start();
    let snapshots =
        [load(daemon, &[before], &[], &progress)?, load(daemon, after.as_slice(), &[], &progress)?];
    progress.stage("Comparing");
    let diff = Diff::new(snapshots, &selection, format, ignore_lines)?;
    destination.write(progress, |out| diff.write(format, &selection, out))?;
    if format == DiffFormat::Folded {
        warn_of_gaps(&report::gap_kinds(&[diff.before, diff.after], &diff.snapshot.processes).join(", "));
    }
    Ok(())
}

pub fn leaks(daemon: &Address, args: args::Leaks) -> anyhow::Result<()> {
    let args::Leaks { files, format, output, mut selection } = args;
    if selection.view != View::Live {
        bail!("leaks are judged by their live bytes. Leave out --view");
    }
    let destination = Destination::new(output.as_deref())?;
    let able = |format| match format {
        Format::Text => Some(Listing::Text),
        Format::Json => Some(Listing::Json),
        _ => None,
    };
    let format = format.map_or_else(|| destination.format(".txt or .json", able), Ok)?;
    selection.paint = destination.paint();
    let progress = Progress::start();
    let mut snapshot = load(daemon, &files, &selection.pid, &progress)?;
    progress.stage("Looking for growth");
    selection.narrow(&mut snapshot, false)?;
    selection.simplify(&mut snapshot);
    let leaks = Leaks::find(&snapshot);
    destination.write(progress, |out| match format {
        Listing::Text => leaks.write_text(&selection, out),
        Listing::Json => leaks.write_json(&selection, out),
    })
}
