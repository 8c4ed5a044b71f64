//! Running a test a second time, with `--fast` added to each command that it launches.

use std::cell::Cell;

use super::Report;

/// What the reports of such a test have shown so far.
#[derive(Clone, Copy, PartialEq)]
enum Seen {
    NoReport,
    OnlyProbes,
    Recorder,
}

thread_local! {
    /// `None` unless this thread is inside [`with_fast`].
    static SEEN: Cell<Option<Seen>> = const { Cell::new(None) };
}

/// Fails if the probes have done all the work, since the test would then say nothing about the recorder.
pub fn with_fast(test: fn()) {
    SEEN.set(Some(Seen::NoReport));
    test();
    assert!(SEEN.take() != Some(Seen::OnlyProbes), "no process has connected to the recorder");
}

pub(super) fn is_on() -> bool {
    SEEN.get().is_some()
}

pub(super) fn note(report: &Report) {
    if SEEN.get().is_some_and(|seen| seen != Seen::Recorder) {
        let is_recorded = report.sources().contains(&"recorder");
        SEEN.set(Some(if is_recorded { Seen::Recorder } else { Seen::OnlyProbes }));
    }
}
