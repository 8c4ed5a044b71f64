//! More threads than a process has rings, at once or in turn, and threads that run through a fork.

use super::{callers, record};
use crate::support::Sandbox;

#[test]
fn three_hundred_at_once_that_free_each_others_blocks() {
    let sandbox = need!(Sandbox::fast());
    let marked = record(&sandbox, &[], &[&sandbox.program("threads"), "crowd"]).by("marked");
    assert_eq!((marked.allocated_count, marked.peak_bytes, marked.live_count), (3000, 3_000_000, 1800));
}

#[test]
fn two_thousand_in_turn_that_also_allocate_in_their_destructors() {
    let sandbox = need!(Sandbox::fast());
    let report = record(&sandbox, &[], &[&sandbox.program("threads"), "churn"]);
    let counts = |function| (report.by(function).allocated_count, report.by(function).live_count);
    assert_eq!(["marked", "in_destructor"].map(counts), [(20_000, 18_000), (2000, 2000)]);
}

#[test]
fn a_child_that_is_forked_among_busy_threads_has_only_its_own_calls() {
    let sandbox = need!(Sandbox::fast());
    let report = record(&sandbox, &[], &[&sandbox.program("threads"), "fork"]);
    let [parent] = callers(&report, "busy")[..] else { panic!("{report:?}") };
    assert_eq!((parent.by("busy").allocated_count, parent.by("busy").live_count), (80_000, 0));
    let counts: Vec<_> = report.processes[1..].iter().map(|it| it.heap().counters.allocated_count).collect();
    assert_eq!(counts, [1; 40]);
}
