//! `check`: a gate for CI.

use std::{io, process::ExitCode};

use anyhow::Context;
use memtrace_proto::{Limits, file, verdict::Outcome};
use memtrace_report::{json, text};

use crate::{
    args::{Address, Check, Listing},
    destination::Destination,
    progress::Progress,
    source::Source,
};

pub fn run(daemon: &Address, args: Check) -> anyhow::Result<ExitCode> {
    let Check {
        files,
        saved,
        max_peak,
        max_live,
        no_leaks,
        baseline,
        max_increase,
        format,
        output,
        selection,
        debug_files,
    } = args;
    let limits = Limits { max_peak_bytes: max_peak, max_live_bytes: max_live, no_leaks, max_increase };
    let destination = Destination::new(output.as_deref())?;
    let format = format.map_or_else(|| destination.guess_format(".txt or .json", Listing::of), Ok)?;
    let paint = destination.paint();

    let progress = Progress::start();
    let mut baseline =
        baseline.map(|path| file::read(&path)).transpose().context("can't use the --baseline")?;
    baseline.iter_mut().try_for_each(|it| crate::naming::add_names(it, &debug_files, &progress))?;
    let source =
        saved.as_ref().map_or(Source::files_or_daemon(&files, daemon), |it| Source::Saved(daemon, it));
    let snapshot = source.load(&selection, &debug_files, &progress)?;
    progress.stage("Checking");
    let verdict = memtrace_report::check(snapshot, baseline, &limits, &selection)?;
    let written = destination.write(progress, |out| match format {
        Listing::Text => text::write_verdict(&verdict, paint, out),
        Listing::Json => json::write_verdict(&verdict, out),
    });
    // A closed pipe ends other commands with 0, which here would be a pass.
    let is_closed = |error: &anyhow::Error| {
        error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe)
    };
    written.or_else(|error| if is_closed(&error) { Ok(()) } else { Err(error) })?;
    Ok(match verdict.outcome() {
        Outcome::Passed => ExitCode::SUCCESS,
        Outcome::Failed => 3.into(),
        Outcome::Unknown | Outcome::Unspecified => 4.into(),
    })
}
