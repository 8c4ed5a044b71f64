//! `snapshot`, `report`, `diff`, `leaks` and `ps`: the commands that turn snapshots into a report.

use std::io::{self, Write};

use anyhow::{anyhow, ensure};
use clap::ValueEnum;
use hashbrown::HashMap;
use memtrace_proto::{Gap, Snapshot, process::State};
use memtrace_report::{
    Diff, DiffFormat, Format, LineNumbers, Paint, Selection, View, json,
    leaks::Leaks,
    printable,
    process::{gap_kinds, rss},
    text,
    units::bytes,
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
    let args::Report { format, output, mut selection, debug_files } = args;
    let destination = Destination::new(output.as_deref())?;
    let extensions = ".txt, .json, .folded, .pb.gz, .html, .pickle or .memtrace";
    let format = format.map_or_else(|| destination.guess_format(extensions, Some), Ok)?;
    destination.check_format(format)?;
    selection.paint = destination.paint();

    let progress = Progress::start();
    let mut snapshot = source.load(&selection, &debug_files, &progress)?;
    progress.stage("Sorting the stacks");
    selection.apply(&mut snapshot, format).map_err(|error| match source {
        Source::Daemon(_) if error.is_outside_trace() => {
            anyhow!("{error}. To look in the daemon's history, add --saved with a time just after that")
        }
        _ => error.into(),
    })?;
    let gaps = gap_kinds(snapshot.info.as_slice(), &snapshot.processes).join(", ");
    let window = snapshot.info.as_ref().and_then(|info| text::describe_window(info, &snapshot.processes));
    window.iter().filter(|_| !format.shows_gaps()).for_each(|window| progress.say(window));
    destination.write(progress, |out| memtrace_report::write(snapshot, format, &selection, out))?;
    if !format.shows_gaps() {
        warn_of_gaps(&gaps);
    }
    Ok(())
}

/// A restart empties the books, so that the memory of the processes that have outlived it would seem to have been freed.
fn mark_restart(before: &Snapshot, after: &mut Snapshot, progress: &Progress) {
    let started = |snapshot: &Snapshot| snapshot.info.as_ref().map(|info| info.started_unix_ns);
    if started(before) == started(after) {
        return;
    }
    progress.say(
        "the daemon was restarted in between, so the true growth can be far larger than what follows. Compare each side \
         with the shutdown in `memtracectl saved --history`",
    );
    let running = before.processes.iter().filter(|it| it.state() == State::Running);
    let earlier = HashMap::<_, _>::from_iter(running.map(|it| ((it.pid, &it.command), it)));
    for process in &mut after.processes {
        let Some(&then) = earlier.get(&(process.pid, &process.command)) else { continue };
        let sizes = rss(then).zip(rss(process)).map(|(then, now)| (bytes(then), bytes(now)));
        let change =
            sizes.map(|(then, now)| format!(". Its RSS went from {then} to {now}")).unwrap_or_default();
        let detail = format!(
            "the daemon was restarted in between, so the later figures lack all from before that, and each change is a lower bound{change}"
        );
        process.gaps.push(Gap { kind: "restarted".into(), detail });
    }
}

pub fn diff(daemon: &Address, args: args::Diff) -> anyhow::Result<()> {
    let args::Diff { before, after, saved, ignore_lines, format, output, mut selection, debug_files } = args;
    let destination = Destination::new(output.as_deref())?;
    let supported =
        |format| DiffFormat::value_variants().iter().copied().find(|&it| Format::from(it) == format);
    let format =
        format.map_or_else(|| destination.guess_format(".txt, .json, .folded or .html", supported), Ok)?;
    destination.check_format(format.into())?;
    selection.paint = destination.paint();

    let progress = Progress::start();
    let mut sources = Vec::from_iter(saved.iter().map(|it| Source::Saved(daemon, it)));
    sources.extend(before.iter().chain(&after).map(|path| Source::Files(std::slice::from_ref(path))));
    ensure!(sources.len() <= 2, "a diff has two sides. Give --saved once or twice");
    // Ask for every process: one of --pid need only be in one of the two snapshots.
    let any_pid = Selection { pid: Vec::new(), ..selection.clone() };
    let load = |at: usize| {
        sources.get(at).unwrap_or(&Source::Daemon(daemon)).load(&any_pid, &debug_files, &progress)
    };
    let diff = if sources.len() < 2 && selection.times.is_set() {
        ensure!(
            selection.times.from.is_some(),
            "to compare two moments of one trace, give the earlier as --from and the later as --to"
        );
        Diff::within(load(0)?, &selection, format)?
    } else {
        let mut before = load(0)?;
        let mut after = load(1)?;
        let taken = |it: &Snapshot| it.info.as_ref().map(|it| it.started_unix_ns.saturating_add(it.taken_ns));
        if saved.len() == 2 && taken(&before) > taken(&after) {
            std::mem::swap(&mut before, &mut after);
        }
        if !saved.is_empty() {
            mark_restart(&before, &mut after, &progress);
        }
        progress.stage("Comparing");
        let line_numbers = if ignore_lines { LineNumbers::Ignore } else { LineNumbers::Compare };
        Diff::new(before, after, &selection, format, line_numbers)?
    };
    destination.write(progress, |out| memtrace_report::write_diff(&diff, format, &selection, out))?;
    if !Format::from(format).shows_gaps() {
        warn_of_gaps(&diff.gap_kinds().join(", "));
    }
    Ok(())
}

pub fn leaks(daemon: &Address, args: args::Leaks) -> anyhow::Result<()> {
    let args::Leaks { files, saved, format, output, mut selection, debug_files } = args;
    ensure!(selection.view() == View::Live, "leaks are judged by their live bytes. Leave out --view");
    let destination = Destination::new(output.as_deref())?;
    let format = format.map_or_else(|| destination.guess_format(".txt or .json", Listing::of), Ok)?;
    selection.paint = destination.paint();

    let progress = Progress::start();
    let source =
        saved.as_ref().map_or(Source::files_or_daemon(&files, daemon), |it| Source::Saved(daemon, it));
    let mut snapshot = source.load(&selection, &debug_files, &progress)?;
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
