//! Moving processes between trees, turning their heaps on and off, and no longer following them.

use super::harness::*;
use crate::{effect::MapUpdate, file::Coverage};

/// Gives a process another tree or mode, in the follower's order of steps. Returns those that changed trees.
fn reassign(harness: &mut Harness, process: Process, tree: TreeId, heap: HeapMode) -> Vec<(u32, ImageId)> {
    let pids = [process.pid].into();
    if heap.is_on() {
        harness.command(|engine| engine.restart_heaps(&pids));
    }
    harness.command(|engine| engine.reassign(&pids, tree, heap))
}

#[test]
fn a_process_that_moves_keeps_its_books_and_takes_its_files_along() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x10, 100);
    assert_eq!(reassign(&mut harness, process, OTHER_TREE, HeapMode::Exact), [(process.pid, process.image)]);
    harness.probe(OTHER_TREE, LIBC, Coverage::Since(harness.now));
    let now = harness.now;
    harness.command(|engine| engine.finish_attach(OTHER_TREE, now, None));

    assert_eq!(harness.seen.asked.last(), Some(&Asked::Release(TREE)));
    assert_eq!(harness.engine.tree_of(process.image), Some(OTHER_TREE));
    assert_eq!([TREE, OTHER_TREE].map(|tree| harness.engine.files_in(tree).count()), [0, 2]);
    assert_eq!(harness.live(process), 100);
    assert_eq!(harness.gaps(process), []);

    harness.wait(SECOND);
    assert_eq!(harness.seen.asked.last(), Some(&Asked::Unprobe(TREE, LIBC)));
    assert_eq!(harness.seen.closed, []);

    harness.seen.asked.clear();
    harness.exit(process, 0);
    assert_eq!(harness.seen.asked, [Asked::CloseEvents(process.image), Asked::Release(OTHER_TREE)]);
}

#[test]
fn a_move_does_not_hide_a_gap_from_before_it() {
    let (mut harness, process) = Harness::with_process();
    harness.probes_in_time = false;
    harness.load(process, JEMALLOC);
    harness.probe(TREE, JEMALLOC, Coverage::Since(harness.now));
    reassign(&mut harness, process, OTHER_TREE, HeapMode::Exact);
    assert_eq!(harness.gaps(process), [Gap::ProbedLate(JEMALLOC.path.into())]);
}

#[test]
fn a_heap_that_is_turned_on_is_counted_from_then_with_one_gap() {
    let mut harness = Harness::new();
    harness.probes_in_time = false;
    let process = harness.launch(TREE, HeapMode::Off);
    harness.probe(TREE, APP, Coverage::None);
    harness.probe(TREE, LIBC, Coverage::None);
    assert_eq!(harness.gaps(process), [Gap::HeapOff]);
    assert_eq!(harness.domains(process), [Domain::Resident, Domain::Mapped]);

    assert_eq!(reassign(&mut harness, process, TREE, HeapMode::Exact), []);
    harness.probe(TREE, LIBC, Coverage::Since(harness.now));
    let now = harness.now;
    harness.command(|engine| engine.finish_attach(TREE, now, None));
    harness.malloc(process, PARSE, 0x10, 100);
    assert_eq!(harness.live(process), 100);
    assert_eq!(harness.gaps(process), [Gap::HeapStarted]);
}

#[test]
fn a_heap_that_is_turned_off_keeps_its_figures_as_they_were() {
    let mut harness = Harness::new();
    let process = harness.launch(TREE, HeapMode::Sampled);
    harness.malloc(process, PARSE, 0x10, MIB);
    reassign(&mut harness, process, TREE, HeapMode::Off);
    harness.free(process, 0x10);
    harness.malloc(process, PARSE, 0x20, 2 * MIB);

    assert_eq!(harness.live(process), MIB);
    assert_eq!(harness.gaps(process), [Gap::HeapStopped]);
    assert!(matches!(&harness.seen.updates[..], [MapUpdate::ForgetSamples(_, blocks)] if *blocks == [0x10]));
}

#[test]
fn a_heap_that_is_turned_on_again_starts_from_nothing() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x10, 100);
    reassign(&mut harness, process, TREE, HeapMode::Off);
    reassign(&mut harness, process, TREE, HeapMode::Exact);
    harness.malloc(process, RENDER, 0x20, 30);
    assert_eq!(harness.total(process, Domain::Heap).allocated, amount(30, 1));
    assert_eq!(harness.gaps(process), [Gap::HeapStarted]);
}

#[test]
fn a_heap_that_changes_from_exact_to_sampled_keeps_its_blocks() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x10, 100);
    harness.malloc(process, PARSE, 0x20, 30);
    reassign(&mut harness, process, TREE, HeapMode::Sampled);
    harness.free(process, 0x10);
    assert_eq!(harness.live(process), 30);
    assert!(harness.summary(process).heap.was_sampled);
}

#[test]
fn an_unfollowed_trees_last_records_are_no_loss_for_a_while() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.fork(parent);
    let other = harness.launch(OTHER_TREE, HeapMode::Exact);
    assert_eq!(harness.command(|engine| engine.unfollow(TREE)), 2);
    assert_eq!(harness.summary(child).end.map(|(end, _)| end), Some(End::Unfollow));
    assert_eq!(harness.gaps(child), [Gap::Unfollowed]);
    assert_eq!(harness.summary(other).end, None);

    harness.free(child, 0x10);
    assert_eq!(harness.engine.counts().lost_events, 0);
    harness.wait(21 * SECOND);
    harness.free(child, 0x10);
    assert_eq!(harness.engine.counts().lost_events, 1);
}

#[test]
fn a_set_uid_program_is_expelled_from_a_users_tree_and_stays_in_roots() {
    let mut harness = Harness::new();
    harness.command(|engine| engine.add_tree(TREE, Some(USER)));
    for (tree, is_expelled) in [(TREE, true), (OTHER_TREE, false)] {
        let process = harness.launch(tree, HeapMode::Exact);
        assert!(!harness.seen.asked.contains(&Asked::Expel(process.pid)));
        harness.exec(process, "sudo", |record| record.privileged = 1);
        assert_eq!(harness.seen.asked.contains(&Asked::Expel(process.pid)), is_expelled);
    }
}
