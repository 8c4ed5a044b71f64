//! Holding back an image's records while a file is read for it.

use memtrace_common::record::kind;

use super::harness::*;
use crate::{effect::MapUpdate, stack::Cut};

const IN_PLUGIN: &[u64] = &[PLUGIN.at(0x1000), START];

/// A process that has mapped [`PLUGIN`], which does not open.
fn with_stalled_process() -> (Harness, Process) {
    let (mut harness, process) = Harness::with_process();
    harness.stalled.push(PLUGIN);
    harness.load(process, PLUGIN);
    (harness, process)
}

#[test]
fn parked_records_are_booked_in_order_once_the_answer_comes() {
    let (mut harness, process) = with_stalled_process();
    harness.malloc(process, IN_PLUGIN, 0x10, 100);
    harness.free(process, 0x10);
    harness.malloc(process, PARSE, 0x10, 30);
    assert_eq!(harness.total(process, Domain::Heap).allocated.count, 0);
    assert!(harness.engine.is_waiting() && harness.engine.parked_weight() > 0);

    harness.unstall();
    assert_eq!(harness.by_stack(process, Domain::Heap)[IN_PLUGIN].peak, amount(100, 1));
    assert_eq!(harness.live(process), 30);
    assert_eq!(harness.gaps(process), []);
    assert!(!harness.engine.is_waiting() && harness.engine.parked_weight() == 0);
}

#[test]
fn other_images_go_on_even_in_the_same_tree() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.fork(parent);
    let before = harness.now;
    harness.stalled.push(PLUGIN);
    harness.load(child, PLUGIN);
    let other = harness.launch(OTHER_TREE, HeapMode::Exact);
    for process in [parent, child, other] {
        harness.malloc(process, PARSE, 0x10, 100);
    }
    assert_eq!([parent, child, other].map(|process| harness.live(process)), [100, 0, 100]);
    assert_eq!(harness.engine.parked_since(Some(TREE)), Some(before + 1));
    assert_eq!(harness.engine.parked_since(Some(OTHER_TREE)), None);
}

#[test]
fn the_images_that_parked_records_start_wait_too() {
    let (mut harness, parent) = with_stalled_process();
    let child = harness.fork(parent);
    harness.malloc(child, IN_PLUGIN, 0x10, 100);
    let program = harness.exec_app(child);
    harness.malloc(program, PARSE, 0x10, 30);
    harness.exit(parent, 0);
    assert!(harness.find(child).is_none() && harness.summary(parent).end.is_none());

    harness.unstall();
    assert_eq!(harness.held_by(child, Domain::Heap, IN_PLUGIN), amount(100, 1));
    assert_eq!(harness.live(program), 30);
    assert_eq!(harness.engine.counts().lost_events, 0);
    assert!(!harness.seen.asked.contains(&Asked::Release(TREE)));
}

#[test]
fn a_vfork_child_waits_with_its_parent_so_that_its_calls_find_the_books_open() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.vfork(parent);
    harness.stalled.push(PLUGIN);
    harness.load(parent, PLUGIN);
    harness.exit(parent, 0);
    harness.malloc(child, PARSE, 0x10, 100);
    harness.exit(child, 0);
    harness.unstall();
    assert_eq!(harness.live(parent), 100);
    assert_eq!(harness.engine.counts().lost_events, 0);
}

#[test]
fn images_that_need_the_same_table_share_one_read() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.fork(parent);
    harness.stalled.push(APP);
    harness.malloc_copied(parent, PARSE, 0x10, 100);
    harness.malloc_copied(child, RENDER, 0x10, 30);
    harness.unstall();
    assert_eq!(harness.seen.table_reads(APP), 1);
    assert_eq!(harness.held_by(parent, Domain::Heap, PARSE), amount(100, 1));
    assert_eq!(harness.held_by(child, Domain::Heap, RENDER), amount(30, 1));
}

#[test]
fn a_file_that_does_not_open_in_time_is_a_gap_and_its_bytes_are_counted() {
    let (mut harness, process) = with_stalled_process();
    harness.malloc(process, IN_PLUGIN, 0x10, 100);
    harness.time_out(0);
    assert_eq!(harness.held_by(process, Domain::Heap, IN_PLUGIN), amount(100, 1));
    assert_eq!(harness.gaps(process), [Gap::NotInspected(PLUGIN.path.into())]);
    assert!(!harness.seen.asked.contains(&Asked::Probe(TREE, PLUGIN)));
}

#[test]
fn a_file_that_opens_late_is_probed_and_unwound_from_then_on() {
    let (mut harness, process) = with_stalled_process();
    harness.time_out(0);
    harness.stalled.clear();
    harness.malloc_copied(process, IN_PLUGIN, 0x10, 100);
    assert_eq!(harness.newest_stack(process).1, IN_PLUGIN[..1]);

    harness.unstall();
    assert_eq!(harness.seen.asked.last(), Some(&Asked::Probe(TREE, PLUGIN)));
    harness.malloc_copied(process, IN_PLUGIN, 0x20, 30);
    assert_eq!(harness.held_by(process, Domain::Heap, IN_PLUGIN), amount(30, 1));
    assert_eq!(harness.gaps(process), [Gap::TruncatedStacks(Cut::NoUnwindInfo, 1)]);
}

#[test]
fn a_file_that_opens_after_its_process_has_ended_is_closed_again() {
    let (mut harness, process) = with_stalled_process();
    harness.time_out(0);
    harness.exit(process, 0);
    harness.wait(20 * SECOND);
    harness.unstall();
    assert_eq!(harness.seen.open, [PLUGIN.path].into());
    harness.wait(SECOND);
    assert!(harness.seen.open.is_empty());
}

#[test]
fn a_table_that_comes_late_takes_back_the_rule_that_stood_in_for_it() {
    let (mut harness, process) = Harness::with_process();
    harness.stalled.push(APP);
    harness.malloc_copied(process, PARSE, 0x10, 100);
    harness.time_out(0);
    assert_eq!(harness.gaps(process), [Gap::TruncatedStacks(Cut::NoUnwindInfo, 1)]);

    harness.unstall();
    let [MapUpdate::TeachRule { key: taught, .. }, MapUpdate::ForgetRule { key }] = harness.seen.updates[..]
    else {
        panic!("{:?}", harness.seen.updates)
    };
    assert_eq!(key, taught);
    harness.malloc_copied(process, PARSE, 0x20, 30);
    assert_eq!(harness.held_by(process, Domain::Heap, PARSE), amount(30, 1));
    assert_eq!(harness.seen.table_reads(APP), 1);
}

#[test]
fn stop_waiting_gives_up_the_present_questions_and_the_next_still_get_their_chance() {
    let (mut harness, process) = with_stalled_process();
    harness.malloc(process, PARSE, 0x10, 100);
    harness.stalled.push(JEMALLOC);
    harness.load(process, JEMALLOC);
    harness.free(process, 0x10);
    harness.event(Event::StopWaiting);
    assert_eq!(harness.live(process), 100);

    harness.answer(1);
    assert_eq!(harness.live(process), 0);
    assert_eq!(harness.gaps(process), [Gap::NotInspected(PLUGIN.path.into())]);
}

#[test]
fn no_record_is_parked_for_more_than_ten_seconds_however_many_files_it_waits_for() {
    let (mut harness, process) = with_stalled_process();
    for file in [JEMALLOC, CUDART] {
        harness.stalled.push(file);
        harness.load(process, file);
    }
    harness.malloc(process, PARSE, 0x10, 100);
    harness.wait(10 * SECOND - SECOND / 10);
    assert_eq!(harness.live(process), 0);
    harness.wait(SECOND / 10);
    assert_eq!(harness.live(process), 100);
}

#[test]
fn a_kill_behind_a_stalled_file_is_still_an_incident() {
    let (mut harness, process) = with_stalled_process();
    harness.signal(process, kind::OOM_KILL);
    harness.exit(process, 9);
    harness.time_out(0);
    assert_eq!(harness.seen.incidents.len(), 1);
    assert!(harness.summary(process).identity.oom_killed);
}

#[test]
fn a_trees_parked_records_are_booked_before_it_is_unfollowed() {
    let (mut harness, parent) = with_stalled_process();
    let child = harness.fork(parent);
    harness.malloc(parent, PARSE, 0x10, 100);
    harness.malloc(child, PARSE, 0x10, 100);
    assert_eq!(harness.command(|engine| engine.unfollow(TREE)), 2);
    assert_eq!([parent, child].map(|process| harness.live(process)), [100, 100]);
    assert_eq!(harness.engine.counts().lost_events, 0);
    assert_eq!(harness.engine.counts().running_processes, 0);
    assert!(!harness.engine.is_waiting());
}

#[test]
fn the_child_of_an_evicted_process_is_followed_although_its_fork_was_parked() {
    let (mut harness, parent) = with_stalled_process();
    let child = harness.fork(parent);
    harness.event(Event::Evicted(parent.image));
    harness.malloc(child, PARSE, 0x10, 100);
    assert_eq!(harness.live(child), 100);
    assert!(!harness.seen.asked.contains(&Asked::Release(TREE)));
}

#[test]
fn orders_reach_the_images_whose_start_is_still_parked() {
    let (mut harness, parent) = with_stalled_process();
    let child = harness.fork(parent);
    let pids = [parent.pid, child.pid].into();
    harness.command(|engine| engine.reassign(&pids, TREE, HeapMode::Sampled));
    harness.command(|engine| engine.add_gap(child.image, Gap::OutranProbes));
    assert!(harness.engine.parked_since(Some(OTHER_TREE)).is_some());
    harness.exit(child, 0);

    harness.unstall();
    assert!([parent, child].iter().all(|&process| harness.summary(process).heap.was_sampled));
    assert_eq!(harness.gaps(child), [Gap::OutranProbes]);
}

#[test]
fn books_that_have_waited_for_long_say_so_even_with_no_record_parked() {
    let (mut harness, process) = with_stalled_process();
    harness.wait(SECOND);
    assert_eq!(harness.gaps(process), [Gap::WaitingForFile]);
    harness.wait(10 * SECOND);
    assert!(!harness.engine.is_waiting() && !harness.gaps(process).contains(&Gap::WaitingForFile));
}
