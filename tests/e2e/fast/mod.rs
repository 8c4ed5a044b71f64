//! `--fast`: what only the recorder can get wrong. The tests that it shares with the probes are listed in
//! `again_with_fast!`, at the end of their own files.

mod bypass;
mod control_flow;
mod daemon;
mod fallback;
mod launching;
mod processes;
mod python_objects;
mod rings;
mod sampled;
mod threads;
mod unnoticed;

use crate::support::{Process, Report, Sandbox, succeed};

/// Traces a command whose first process must connect, and whose books must have no gap.
fn record(sandbox: &Sandbox, options: &[&str], command: &[&str]) -> Report {
    succeed(&mut sandbox.traced(options, command));
    let report = sandbox.report();
    let gaps: Vec<_> = report.processes.iter().flat_map(|process| &process.gaps).collect();
    assert!(gaps.is_empty() && report.lost_events == 0, "{command:?}: {gaps:?}");
    assert_source(&report.processes[0], "recorder");
    report
}

#[track_caller]
fn assert_source(process: &Process, source: &str) {
    assert_eq!(process.source(), source, "{:?}", process.command);
}

/// The processes in which `function` has called the allocator.
fn callers<'a>(report: &'a Report, function: &str) -> Vec<&'a Process> {
    report.processes.iter().filter(|process| !process.stacks(function).is_empty()).collect()
}

#[track_caller]
fn assert_near(estimate: u64, truth: u64, percent: u64, what: &str) {
    assert!(estimate.abs_diff(truth) <= truth * percent / 100, "{what}: {estimate} for {truth}");
}
