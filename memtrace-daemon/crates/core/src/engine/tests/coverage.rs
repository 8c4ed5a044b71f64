//! Whether a process's allocators were probed from the moment that it loaded them, and the gaps if not.

use memtrace_common::record::flag;

use super::harness::*;
use crate::file::{Allocators, Coverage, Expected, Part};

/// A process that has just loaded [`JEMALLOC`], which has no probes yet.
fn with_unprobed_allocator() -> (Harness, Process) {
    let (mut harness, process) = Harness::with_process();
    harness.probes_in_time = false;
    harness.load(process, JEMALLOC);
    (harness, process)
}

#[test]
fn a_new_allocators_gap_follows_the_followers_progress() {
    let (mut harness, process) = with_unprobed_allocator();
    assert_eq!(harness.seen.asked.last(), Some(&Asked::Probe(TREE, JEMALLOC)));
    assert_eq!(harness.gaps(process), [Gap::NotInspected(JEMALLOC.path.into())]);

    harness.probe(TREE, JEMALLOC, Coverage::None);
    assert_eq!(harness.gaps(process), [Gap::NotYetProbed(JEMALLOC.path.into())]);

    harness.probe(TREE, JEMALLOC, Coverage::Since(harness.now));
    assert_eq!(harness.gaps(process), [Gap::ProbedLate(JEMALLOC.path.into())]);
}

#[test]
fn later_users_in_the_tree_have_no_gap_and_another_tree_needs_its_own_probes() {
    let (mut harness, first) = with_unprobed_allocator();
    harness.probe(TREE, JEMALLOC, Coverage::Since(harness.now));
    harness.seen.asked.clear();
    let child = harness.fork(first);
    let second = harness.exec_app(child);
    harness.load(second, JEMALLOC);
    assert_eq!(harness.gaps(child), []);
    assert_eq!(harness.gaps(second), []);
    assert_eq!(harness.seen.asked, []);

    harness.launch(OTHER_TREE, HeapMode::Exact);
    assert_eq!(harness.seen.asked, [Asked::Probe(OTHER_TREE, LIBC)]);
}

#[test]
fn probes_that_fail_leave_their_reason() {
    let (mut harness, process) = with_unprobed_allocator();
    harness.probe(TREE, JEMALLOC, Coverage::Failed("no room".into()));
    assert_eq!(harness.gaps(process), [Gap::AllocatorNotProbed(JEMALLOC.path.into(), "no room".into())]);
}

#[test]
fn an_allocator_that_cannot_be_probed_leaves_its_reason() {
    let (mut harness, process) = with_unprobed_allocator();
    let refused = Allocators { refusal: Some("it is inlined".into()), ..Allocators::default() };
    harness.event(Event::Inspected(harness.mapped_file(JEMALLOC), Part::Heap, refused.into()));
    harness.probe(TREE, JEMALLOC, Coverage::None);
    assert_eq!(
        harness.gaps(process),
        [Gap::AllocatorNotProbed(JEMALLOC.path.into(), "it is inlined".into())]
    );
}

#[test]
fn an_ended_process_loses_its_gap_once_its_probes_are_known_to_have_been_there() {
    let (mut harness, process) = with_unprobed_allocator();
    harness.exit(process, 0);
    assert_eq!(harness.gaps(process), [Gap::NotInspected(JEMALLOC.path.into())]);
    harness.probe(TREE, JEMALLOC, Coverage::Since(0));
    assert_eq!(harness.gaps(process), []);
}

#[test]
fn a_gap_outlasts_unloading_and_loading_the_file_again() {
    let (mut harness, process) = with_unprobed_allocator();
    harness.probe(TREE, JEMALLOC, Coverage::Since(harness.now));
    harness.unload(process, JEMALLOC);
    harness.load(process, JEMALLOC);
    assert_eq!(harness.gaps(process), [Gap::ProbedLate(JEMALLOC.path.into())]);
}

#[test]
fn an_expected_file_that_is_probed_ahead_leaves_no_gap() {
    let (mut harness, process) = Harness::with_process();
    let files =
        harness.command(|engine| engine.expect(TREE, vec![JEMALLOC.found()], Expected::UntilFirstUse));
    for part in Part::traced(true) {
        harness.event(Event::Inspected(files[0].clone(), part, JEMALLOC.allocators(part).into()));
    }
    let since = Coverage::Since(harness.now);
    harness.command(|engine| engine.set_coverage(TREE, &files[0], Part::Heap, &since));
    harness.wait(5 * SECOND);

    harness.load(process, JEMALLOC);
    assert_eq!(harness.gaps(process), []);
    assert!(!harness.seen.asked.contains(&Asked::Probe(TREE, JEMALLOC)));
}

#[test]
fn a_late_attach_has_one_gap_for_the_files_that_were_loaded_by_then() {
    let mut harness = Harness::new();
    harness.probes_in_time = false;
    let process = harness.attach(TREE, &[APP, LIBC]);
    harness.load(process, JEMALLOC);
    for file in [APP, LIBC, JEMALLOC] {
        harness.probe(TREE, file, Coverage::Since(harness.now));
    }
    assert_eq!(harness.gaps(process), [Gap::AttachedLate, Gap::ProbedLate(JEMALLOC.path.into())]);

    let child = harness.fork(process);
    assert_eq!(harness.gaps(child), []);
}

#[test]
fn a_process_out_of_the_probes_scope_gets_perf_events_that_last_as_long_as_its_children() {
    let (mut harness, parent) = Harness::with_process();
    harness.command(|engine| engine.set_needs_events(TREE, true));
    harness.seen.asked.clear();
    let child = harness.fork_with(parent, flag::OUT_OF_SCOPE);
    let grandchild = harness.fork(child);
    harness.exit(child, 0);
    assert_eq!(harness.gaps(child), [Gap::AttachedLate]);
    assert_eq!(harness.seen.asked, [Asked::Attach(child.image)]);

    harness.exit(grandchild, 0);
    assert_eq!(harness.seen.asked[1..], [Asked::CloseEvents(child.image)]);
}

#[test]
fn an_exec_that_drops_the_probes_only_matters_in_a_tree_that_needs_perf_events() {
    let (mut harness, mut process) = Harness::with_process();
    for needs_events in [false, true] {
        harness.command(|engine| engine.set_needs_events(TREE, needs_events));
        process = harness.exec(process, "su", |record| record.header.flags = flag::OUT_OF_SCOPE);
        assert_eq!(harness.gaps(process).contains(&Gap::ProbesDropped), needs_events);
        assert_eq!(harness.seen.asked.contains(&Asked::Attach(process.image)), needs_events);
    }
}

#[test]
fn a_program_with_no_malloc_says_so() {
    let (mut harness, old) = Harness::with_process();
    let process = harness.exec(old, "static", |_| {});
    harness.load(process, APP);
    assert_eq!(harness.gaps(process), [Gap::NoAllocator]);
}

#[test]
fn a_32_bit_program_has_one_gap_and_no_figures() {
    let (mut harness, old) = Harness::with_process();
    let process = harness.exec(old, "app32", |_| {});
    harness.load(process, APP_32_BIT);
    harness.exit(process, 0);
    assert_eq!(harness.gaps(process), [Gap::Is32Bit]);
    assert_eq!(harness.domains(process), []);
}
