//! Very many threads or processes, which must leave no descriptor behind.

use super::shell;
use crate::support::{Daemon, Sandbox, Server, succeed, wait_until};

#[test]
fn a_thousand_threads_at_attach() {
    let sandbox = need!(Sandbox::new());
    let mut target = Server::spawn(&mut sandbox.command(sandbox.program("crowd")));
    let daemon = Daemon::start(&sandbox, &[]);
    succeed(&mut sandbox.ctl(&["follow", &target.pid]));
    target.order("");
    let report = daemon.snapshot();
    assert_eq!((report.by("marked").live_count, report.gap_kinds()), (1000, vec!["attached_late"]));
    assert!(daemon.descriptors("perf_event") > 1000);
    succeed(&mut sandbox.ctl(&["unfollow", &target.pid]));
    wait_until("its events are closed", || daemon.descriptors("perf_event") == 0);
    assert_eq!(target.order(""), "ok");
}

#[test]
fn ten_thousand_short_lived_children() {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.program("children");
    let mut shell = shell(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--keep-exited=50", "--follow-pid", &shell.pid]);
    // The daemon holds each file that a kept process has mapped.
    shell.order(&format!("{program} leaf 0"));
    let before = daemon.snapshot();
    let descriptors = daemon.descriptors("");

    assert_eq!(shell.order(&format!("{program} fork 9000 && {program} spawn 1000")), "0");
    let report = daemon.snapshot();
    assert_eq!((report.lost_events, report.processes.len(), before.by("marked").live_count), (0, 51, 10));
    let folded = report.folded.domains.iter().find(|it| it.domain == "heap").unwrap().counters;
    // Each parent has a block of 77 bytes.
    assert_eq!(report.by("marked").live_bytes + folded.live_bytes, 10_001 * 10_000 + 2 * 77);
    wait_until("no descriptor is left over", || daemon.descriptors("") <= descriptors);
}
