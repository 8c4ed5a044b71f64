//! Events that never reach the books, and the audit that makes up for a lost fork or exit.

use memtrace_common::{
    maps::{Loss, Losses},
    record::kind,
};

use super::harness::*;
use crate::{effect::MapUpdate, stack::Cut};

fn lose(harness: &mut Harness, process: Process, cause: Loss, count: u64) {
    let mut losses = Losses::default();
    losses[cause as usize] = count;
    harness.event(Event::Losses { total: count, by_image: [(process.image, losses)].into() });
}

/// Does something whose record is dropped, and counts the loss.
fn unreported<T>(harness: &mut Harness, process: Process, action: impl FnOnce(&mut Harness) -> T) -> T {
    harness.drops_records = true;
    let result = action(harness);
    harness.drops_records = false;
    lose(harness, process, Loss::RingFull, 1);
    result
}

#[test]
fn dropped_events_are_a_gap_of_their_own_process_even_after_it_has_ended() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.fork(parent);
    lose(&mut harness, child, Loss::RingFull, 7);
    assert_eq!(harness.gaps(parent), []);
    assert_eq!(harness.gaps(child), [Gap::LostEvents(Loss::RingFull, 7)]);

    harness.exit(child, 0);
    assert!(matches!(harness.seen.updates[..], [MapUpdate::ForgetLosses(image)] if image == child.image));
    assert_eq!(harness.gaps(child), [Gap::LostEvents(Loss::RingFull, 7)]);
    assert_eq!(harness.engine.counts().lost_events, 7);
}

#[test]
fn a_dropped_mapping_is_a_gap_of_forked_children_and_not_of_the_next_program() {
    let (mut harness, parent) = Harness::with_process();
    lose(&mut harness, parent, Loss::MappingDropped, 1);
    let child = harness.fork(parent);
    let grandchild = harness.fork(child);
    assert_eq!(harness.gaps(grandchild), [Gap::MappingMissed]);
    let next = harness.exec_app(child);
    assert_eq!(harness.gaps(next), []);
}

#[test]
fn a_mapping_that_the_kernel_missed_is_read_from_proc_or_else_is_a_gap() {
    let (mut harness, process) = Harness::with_process();
    harness.proc_maps = Some(vec![APP, LIBC, PLUGIN]);
    harness.signal(process, kind::MAPPING_MISSED);
    assert_eq!(harness.seen.asked.last(), Some(&Asked::Probe(TREE, PLUGIN)));
    assert_eq!(harness.gaps(process), []);

    harness.proc_maps = None;
    harness.signal(process, kind::MAPPING_MISSED);
    assert_eq!(harness.gaps(process), [Gap::MappingMissed]);
}

#[test]
fn skipped_runs_are_a_gap_of_every_process_that_was_running() {
    let (mut harness, first) = Harness::with_process();
    let ended = harness.fork(first);
    harness.exit(ended, 0);
    let second = harness.launch(OTHER_TREE, HeapMode::Exact);
    harness.event(Event::SkippedRuns(3));
    let later = harness.fork(first);

    assert_eq!(harness.gaps(first), [Gap::SkippedRuns(3)]);
    assert_eq!(harness.gaps(second), [Gap::SkippedRuns(3)]);
    assert_eq!(harness.gaps(ended), []);
    assert_eq!(harness.gaps(later), []);
    assert_eq!(harness.engine.counts().lost_events, 3);
}

#[test]
fn skipped_runs_are_a_gap_of_a_child_whose_fork_was_still_on_its_way() {
    let (mut harness, parent) = Harness::with_process();
    harness.stalled.push(PLUGIN);
    harness.load(parent, PLUGIN);
    let child = harness.fork(parent);
    harness.event(Event::SkippedRuns(3));
    harness.event(Event::SkippedRuns(0));
    harness.unstall();
    assert_eq!(harness.gaps(child), [Gap::SkippedRuns(3)]);
}

#[test]
fn runs_that_are_skipped_while_nothing_is_followed_are_no_loss() {
    let mut harness = Harness::new();
    harness.event(Event::SkippedRuns(3));
    assert_eq!(harness.engine.counts().lost_events, 0);
}

#[test]
fn a_record_of_an_unknown_image_or_kind_is_a_loss_unless_it_means_nothing_alone() {
    let (mut harness, process) = Harness::with_process();
    let ended = harness.fork(process);
    harness.exit(ended, 0);
    harness.signal(ended, kind::THREAD_EXIT);
    harness.stack(ended, PARSE);
    assert_eq!(harness.engine.counts().lost_events, 0);

    harness.free(ended, 0x10);
    harness.signal(process, 999);
    // Too short for its kind.
    harness.signal(process, kind::ALLOCATE);
    assert_eq!(harness.engine.counts().lost_events, 3);
}

#[test]
fn a_block_whose_stack_was_lost_is_counted_without_one() {
    let (mut harness, process) = Harness::with_process();
    harness.outcome(process, 0, 0x1235, Some(0x10), 100);
    assert_eq!(harness.held_by(process, Domain::Heap, &[]), amount(100, 1));
    assert_eq!(harness.gaps(process), [Gap::TruncatedStacks(Cut::Behind, 1)]);
}

#[test]
fn there_is_one_audit_after_a_loss_and_none_without() {
    let (mut harness, process) = Harness::with_process();
    harness.wait(5 * SECOND);
    assert_eq!(harness.seen.audits, 0);

    lose(&mut harness, process, Loss::RingFull, 1);
    harness.wait(10 * SECOND);
    // It compares, and then confirms.
    assert_eq!(harness.seen.audits, 2);
    assert_eq!(harness.summary(process).end, None);
}

#[test]
fn the_audit_closes_an_image_whose_exit_was_lost() {
    let (mut harness, process) = Harness::with_process();
    unreported(&mut harness, process, |harness| harness.exit(process, 0));
    harness.wait(3 * SECOND);
    assert_eq!(harness.summary(process).end.map(|(end, _)| end), Some(End::Exit(None)));
    assert!(harness.gaps(process).contains(&Gap::LostLifecycle));
    assert!(harness.seen.asked.contains(&Asked::Release(TREE)));
}

#[test]
fn the_audit_recovers_a_child_whose_fork_was_lost() {
    let (mut harness, parent) = Harness::with_process();
    let child = unreported(&mut harness, parent, |harness| harness.fork(parent));
    harness.seen.asked.clear();
    harness.wait(3 * SECOND);
    assert_eq!(harness.seen.asked, [Asked::Recover(child.image)]);
}

#[test]
fn after_a_lost_exec_the_new_image_is_recovered_before_the_tree_can_look_empty() {
    let (mut harness, old) = Harness::with_process();
    let new = unreported(&mut harness, old, |harness| harness.exec(old, "ls", |_| {}));
    harness.seen.asked.clear();
    harness.wait(3 * SECOND);
    assert_eq!(harness.seen.asked[..2], [Asked::Recover(new.image), Asked::Release(TREE)]);
}

#[test]
fn the_audit_does_not_take_a_parked_fork_or_exit_for_a_lost_one() {
    let (mut harness, parent) = Harness::with_process();
    harness.stalled.push(PLUGIN);
    harness.load(parent, PLUGIN);
    let child = harness.fork(parent);
    harness.exit(parent, 0);
    lose(&mut harness, child, Loss::RingFull, 1);
    harness.wait(5 * SECOND);
    harness.unstall();
    harness.wait(3 * SECOND);

    assert_eq!(harness.seen.audits, 2);
    assert_eq!(harness.summary(parent).end.map(|(end, _)| end), Some(End::Exit(Some(0))));
    assert_eq!(harness.gaps(parent), []);
    assert!(!harness.seen.asked.contains(&Asked::Recover(child.image)));
}
