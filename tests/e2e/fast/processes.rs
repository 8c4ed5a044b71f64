//! Each process connects by itself, whatever has made it and whatever it does to itself, and loses nothing at its end.

use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal;

use super::{assert_source, callers, record};
use crate::support::Sandbox;

#[test]
fn every_kind_of_child_has_books_of_its_own() {
    let sandbox = need!(Sandbox::fast());
    let report = record(&sandbox, &[], &[&sandbox.program("offspring")]);
    let children = callers(&report, "in_child");
    let mut found: Vec<_> =
        children.iter().map(|it| (it.by("in_child").live_bytes, it.by("in_child").allocated_count)).collect();
    found.sort_unstable();
    assert_eq!(found, [1, 2, 3, 4, 5, 6, 7, 8, 9].map(|way| (1000 * way, 10)));
    children.iter().for_each(|child| assert_source(child, "recorder"));

    let [parent] = callers(&report, "in_parent")[..] else { panic!("{report:?}") };
    assert_eq!((parent.by("in_parent").allocated_count, parent.by("in_child").live_bytes), (10, 8000));
}

#[test]
fn a_target_that_ends_abruptly_loses_none_of_its_last_calls() {
    let sandbox = need!(Sandbox::fast());
    let program = sandbox.program("abrupt");
    for signal in [Some(Signal::SIGKILL as i32), Some(Signal::SIGTERM as i32), None] {
        let output = sandbox.traced(&[], &[&program, &signal.unwrap_or(0).to_string()]).output().unwrap();
        assert_eq!(output.status.signal(), signal);
        let report = sandbox.report();
        let found = (report.by("kept").live_count, report.by("temporary").temporary_count);
        assert_eq!((found, report.gap_kinds()), ((5000, 5000), vec![]), "{signal:?}");
        assert_source(&report.processes[0], "recorder");
    }
}

/// Runs tests/programs/confined.c. Its child's calls must come from one of `sources`.
fn stays_exact_after(change: &str, sources: &[&str]) {
    let sandbox = need!(Sandbox::fast());
    let report = record(&sandbox, &[], &[&sandbox.program("confined"), change]);
    let [parent, child] = &report.processes[..] else { panic!("{report:?}") };
    let counts = [parent.by("before"), parent.by("in_main"), parent.by("in_thread"), child.by("in_child")];
    assert_eq!(counts.map(|it| (it.allocated_count, it.live_bytes)), [(1000, 100_000); 4]);
    assert!(sources.contains(&child.source()), "{}", child.source());
}

#[test]
fn closing_every_descriptor() {
    stays_exact_after("close", &["recorder"]);
}

#[test]
fn a_limit_of_no_descriptors() {
    stays_exact_after("no-descriptors", &["recorder", "probes"]);
}

#[test]
fn a_seccomp_filter_that_kills_at_any_call_but_the_programs_own() {
    stays_exact_after("seccomp", &["probes"]);
}

#[test]
fn a_change_of_user() {
    stays_exact_after("user", &["recorder"]);
}

#[test]
fn a_process_in_namespaces_of_its_own_is_counted() {
    let sandbox = need!(Sandbox::fast());
    let command = ["unshare", "--pid", "--net", "--fork", &sandbox.program("children"), "fork", "3"];
    let report = record(&sandbox, &[], &command);
    let counts: Vec<_> =
        callers(&report, "marked").iter().map(|it| it.by("marked").allocated_count).collect();
    assert_eq!(counts, [10; 3]);
}
