//! Growth, and the incidents at which the books are saved.

use memtrace_common::{record::kind, site::domain::RUNTIME};

use super::harness::*;
use crate::effect::Happening;

/// The incidents, grouped by the copy of the books that they share.
fn incidents(harness: &Harness) -> Vec<Vec<Happening>> {
    harness.seen.incidents.iter().map(|(notices, _)| notices.iter().map(|it| it.what).collect()).collect()
}

#[test]
fn growth_is_announced_from_the_lowest_point_once_it_is_large() {
    let (mut harness, process) = Harness::with_process();
    harness.seen.notices.clear();
    for size in [500, 400, 499, 500, 600] {
        harness.count_pages(process, size * MIB);
    }
    assert_eq!(harness.seen.notices, [(process.image, Happening::Grown { from: 400 * MIB, to: 500 * MIB })]);
    assert!(harness.seen.incidents.is_empty());
}

#[test]
fn the_threshold_is_an_incident_again_only_after_a_real_fall() {
    let mut harness = Harness::with(Settings { rss_threshold: Some(100 * MIB), ..SETTINGS });
    let process = harness.launch(TREE, HeapMode::Exact);
    let counts = [99, 100, 91, 101, 89, 100].map(|size| {
        harness.count_pages(process, size * MIB);
        harness.event(Event::IncidentsSaved);
        harness.seen.incidents.len()
    });
    assert_eq!(counts, [0, 1, 1, 1, 1, 2]);
    assert_eq!(incidents(&harness)[0], [Happening::PassedThreshold(100 * MIB)]);

    let child = harness.fork(process);
    harness.count_pages(child, 100 * MIB);
    assert_eq!(harness.seen.incidents.len(), 2);
}

#[test]
fn a_kill_comes_once_with_the_books_of_that_moment() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x100, 100);
    harness.signal(process, kind::OOM_KILL);
    harness.event(Event::IncidentsSaved);
    harness.signal(process, kind::OOM_KILL);
    harness.free(process, 0x100);

    assert_eq!(incidents(&harness), [[Happening::OomKilled]]);
    let saved = &harness.seen.incidents[0].1.as_ref().unwrap().images[0];
    assert!(saved.identity.oom_killed);
    assert_eq!(saved.domains[0].statement.total.live.bytes, 100);
}

#[test]
fn incidents_wait_while_one_is_being_saved_and_then_share_a_copy() {
    let (mut harness, parent) = Harness::with_process();
    for _ in 0..3 {
        let child = harness.fork(parent);
        harness.signal(child, kind::OOM_KILL);
        harness.exit(child, 9);
    }
    assert_eq!(incidents(&harness).len(), 1);
    harness.event(Event::IncidentsSaved);
    assert_eq!(incidents(&harness)[1], [Happening::OomKilled; 2]);

    // At shutdown, none can wait.
    harness.signal(parent, kind::OOM_KILL);
    assert_eq!(incidents(&harness).len(), 2);
    harness.command(Engine::report_incidents);
    assert_eq!(incidents(&harness).len(), 3);
}

#[test]
fn the_books_are_not_copied_if_nobody_saves_them() {
    let mut harness = Harness::with(Settings { saves_incidents: false, ..SETTINGS });
    let process = harness.launch(TREE, HeapMode::Exact);
    harness.signal(process, kind::OOM_KILL);
    assert!(matches!(harness.seen.incidents[..], [(_, None)]));
}

#[test]
fn a_full_gpu_is_an_incident_once_a_minute_and_a_notice_in_between() {
    let (mut harness, process) = Harness::with_process();
    let full = |size| Happening::GpuOutOfMemory(Domain::Cuda(Some(0)), size);
    for size in [1, 2, 3] {
        harness.fail(process, RUNTIME, PARSE, size);
        harness.event(Event::IncidentsSaved);
        harness.wait(31 * SECOND);
    }
    assert_eq!(incidents(&harness), [[full(1)], [full(3)]]);
    assert_eq!(harness.seen.notices.last(), Some(&(process.image, full(2))));
}
