//! `snapshot`, `report`, `diff`, `leaks` and `ps`: the commands that turn snapshots into a report.

use std::io::{self, Write};

use anyhow::ensure;
use clap::ValueEnum;
use memtrace_report::{
    Diff, DiffFormat, Format, LineNumbers, Paint, Selection, View, json, leaks::Leaks, printable,
    process::gap_kinds, text,
};

use crate::{
    args::{self, Address, Listing},
    client::Client,
    destination::{Destination, print},
    progress::Progress,
    source::Source,
};

/// For the formats that don't show gaps themselves.
fn warn_of_gaps(kinds: &str) {
    if !kinds.is_empty() {
        let kinds = printable(kinds);
        let _ = writeln!(
            io::stderr(),
            "memtracectl: warning: the trace has gaps ({kinds}); the text report explains them"
        );
    }
}

pub fn report(source: Source, args: args::Report) -> anyhow::Result<()> {
    let args::Report { format, output, mut selection } = args;
    let destination = Destination::new(output.as_deref())?;
    let extensions = ".txt, .json, .folded, .pb.gz, .html, .pickle or .memtrace";
    let format = format.map_or_else(|| destination.guess_format(extensions, Some), Ok)?;
    destination.check_format(format)?;
    selection.paint = destination.paint();

    let progress = Progress::start();
    let mut snapshot = source.load(&selection.pid, &progress)?;
    progress.stage("Sorting the stacks");
    selection.apply(&mut snapshot, format)?;
    let gaps = gap_kinds(snapshot.info.as_slice(), &snapshot.processes).join(", ");
    destination.write(progress, |out| memtrace_report::write(snapshot, format, &selection, out))?;
    if !format.shows_gaps() {
        warn_of_gaps(&gaps);
    }
    Ok(())
}

pub fn diff(daemon: &Address, args: args::Diff) -> anyhow::Result<()> {
    let args::Diff { before, after, ignore_lines, format, output, mut selection } = args;
    let destination = Destination::new(output.as_deref())?;
    let supported =
        |format| DiffFormat::value_variants().iter().copied().find(|&it| Format::from(it) == format);
    let format =
        format.map_or_else(|| destination.guess_format(".txt, .json, .folded or .html", supported), Ok)?;
    destination.check_format(format.into())?;
    selection.paint = destination.paint();

    let progress = Progress::start();
    // Ask for every process: one of --pid need only be in one of the two snapshots.
    let before = Source::Files(&[before]).load(&[], &progress)?;
    let after = Source::files_or_daemon(after.as_slice(), daemon).load(&[], &progress)?;
    progress.stage("Comparing");
    let line_numbers = if ignore_lines { LineNumbers::Ignore } else { LineNumbers::Compare };
    let diff = Diff::new(before, after, &selection, format, line_numbers)?;
    destination.write(progress, |out| memtrace_report::write_diff(&diff, format, &selection, out))?;
    if !Format::from(format).shows_gaps() {
        warn_of_gaps(&diff.gap_kinds().join(", "));
    }
    Ok(())
}

pub fn leaks(daemon: &Address, args: args::Leaks) -> anyhow::Result<()> {
    let args::Leaks { files, format, output, mut selection } = args;
    ensure!(selection.view() == View::Live, "leaks are judged by their live bytes. Leave out --view");
    let destination = Destination::new(output.as_deref())?;
    let supported = |format| match format {
        Format::Text => Some(Listing::Text),
        Format::Json => Some(Listing::Json),
        _ => None,
    };
    let format = format.map_or_else(|| destination.guess_format(".txt or .json", supported), Ok)?;
    selection.paint = destination.paint();

    let progress = Progress::start();
    let mut snapshot = Source::files_or_daemon(&files, daemon).load(&selection.pid, &progress)?;
    progress.stage("Looking for growth");
    let leaks = Leaks::find(&mut snapshot, &selection)?;
    destination.write(progress, |out| match format {
        Listing::Text => text::write_leaks(&leaks, &selection, out),
        Listing::Json => json::write_leaks(&leaks, &selection, out),
    })
}

pub fn ps(daemon: &Address, pids: &[u32], format: Listing) -> anyhow::Result<()> {
    let snapshot = Client::connect(daemon)?.processes(pids)?;
    print(|out| match format {
        Listing::Text => text::write_processes(&snapshot, Paint::for_stream(&io::stdout()), out),
        Listing::Json => memtrace_report::write(snapshot, Format::Json, &Selection::default(), out),
    })
}
