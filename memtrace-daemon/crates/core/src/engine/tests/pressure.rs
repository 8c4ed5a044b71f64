//! Each step by which the engine stays within `--max-memory`.

use memtrace_common::record::action;

use super::harness::*;
use crate::effect::{MapUpdate, Relief};

/// The books get a third of this, and tables and names an eighth.
const MAX_MEMORY: u64 = 3 * MIB;

fn with_process() -> (Harness, Process) {
    let mut harness = Harness::with(Settings { max_memory: MAX_MEMORY, ..SETTINGS });
    let process = harness.launch(TREE, HeapMode::Exact);
    (harness, process)
}

/// Allocates a block of 16 bytes from each of `count` stacks. Each then takes some 230 bytes of the books.
fn allocate_from_stacks(harness: &mut Harness, process: Process, count: u64, and_free: bool) {
    for index in 1..=count {
        harness.malloc(process, &[APP.at(0x500), APP.at(0x1000 + index), START], index * 16, 16);
        if and_free {
            harness.free(process, index * 16);
        }
    }
}

fn accounts(harness: &Harness, process: Process) -> usize {
    harness.domain(process, Domain::Heap).statement.accounts.len()
}

#[test]
fn nothing_is_given_up_while_the_books_fit() {
    let (mut harness, process) = with_process();
    allocate_from_stacks(&mut harness, process, 3000, false);
    harness.wait(3 * SECOND);
    assert_eq!(accounts(&harness, process), 3000);
    assert!(harness.seen.warnings.is_empty() && harness.seen.updates.is_empty());
}

#[test]
fn stacks_that_hold_nothing_go_first_once_the_kernel_has_let_go_of_their_ids() {
    let (mut harness, process) = with_process();
    harness.malloc(process, PARSE, 1 << 30, MIB);
    harness.free(process, 1 << 30);
    allocate_from_stacks(&mut harness, process, 10_000, true);
    harness.wait(SECOND / 10);
    assert!(matches!(harness.seen.updates[..], [MapUpdate::ResendDefinitions]));
    assert_eq!(harness.seen.warnings, []);

    harness.wait(SECOND);
    assert_eq!(harness.seen.warnings, [Relief::ShedIdleStacks]);
    assert_eq!(harness.gaps(process), [Gap::StacksShed]);
    let by_stack = harness.by_stack(process, Domain::Heap);
    assert_eq!(by_stack[PARSE].peak, amount(MIB, 1));
    assert_eq!(by_stack[&[][..]].allocated, amount(10_000 * 16, 10_000));
    assert_eq!(harness.engine.counts().stacks, 2);
}

#[test]
fn a_step_is_counted_each_time_and_warned_of_once() {
    let (mut harness, process) = with_process();
    for _ in 0..2 {
        allocate_from_stacks(&mut harness, process, 10_000, true);
        harness.wait(2 * SECOND);
    }
    assert_eq!(harness.seen.warnings, [Relief::ShedIdleStacks]);
    assert_eq!(harness.engine.counts().reliefs, 2);
}

#[test]
fn small_stacks_are_merged_next_and_the_totals_stay_exact() {
    let (mut harness, process) = with_process();
    harness.malloc(process, PARSE, 1 << 30, MIB);
    allocate_from_stacks(&mut harness, process, 10_000, false);
    harness.wait(SECOND);
    assert_eq!(harness.seen.warnings, [Relief::MergeSmallStacks]);
    assert_eq!(harness.gaps(process), [Gap::StacksMerged]);
    assert!(accounts(&harness, process) < 5000);
    assert_eq!(harness.held_by(process, Domain::Heap, PARSE), amount(MIB, 1));

    (1..=10_000).for_each(|index| harness.free(process, index * 16));
    let live: u64 = harness.by_stack(process, Domain::Heap).values().map(|it| it.live.bytes).sum();
    assert_eq!([live, harness.live(process)], [MIB, MIB]);
}

#[test]
fn then_the_smaller_ended_processes_are_folded() {
    let (mut harness, parent) = with_process();
    let children = Vec::from_iter((1..=400).map(|size| {
        let child = harness.fork(parent);
        harness.malloc(child, PARSE, 0x10, size);
        harness.exit(child, 0);
        child
    }));
    harness.wait(SECOND);
    assert_eq!(harness.seen.warnings, [Relief::FoldEndedProcesses]);
    assert!(harness.find(children[0]).is_none() && harness.find(children[399]).is_some());
    let counts = harness.engine.counts();
    assert_eq!(counts.ended_processes + counts.folded_processes, 400);
}

#[test]
fn then_the_heap_with_the_most_blocks_is_turned_off() {
    let (mut harness, small) = with_process();
    let large = harness.fork(small);
    (1..=5000).for_each(|index| harness.malloc(small, PARSE, index * 16, 16));
    (1..=60_000).for_each(|index| harness.malloc(large, PARSE, index * 16, 16));
    harness.wait(SECOND);
    assert_eq!(harness.seen.warnings, [Relief::TurnHeapOff { pid: large.pid }]);
    assert!(
        matches!(harness.seen.updates.last(), Some(&MapUpdate::TurnHeapOff { pid, .. }) if pid == large.pid)
    );
    assert_eq!(harness.live(large), 60_000 * 16);
    assert_eq!(harness.gaps(large), [Gap::HeapStopped, Gap::HeapOffForMemory]);
    assert_eq!(harness.gaps(small), []);

    let child = harness.fork(Process { heap: HeapMode::Off, ..large });
    assert_eq!(harness.gaps(child), [Gap::HeapOffForMemory]);
}

#[test]
fn last_of_all_the_largest_process_is_no_longer_followed() {
    let (mut harness, small) = with_process();
    let large = harness.fork(small);
    (0..20_000).for_each(|index| harness.paging(large, PARSE, action::MAP, (1 << 40) + index * 8192, 4096));
    harness.wait(3 * SECOND);
    assert_eq!(harness.seen.warnings, [Relief::Unfollow { pid: large.pid }]);
    assert_eq!(harness.summary(large).end.map(|(end, _)| end), Some(End::Unfollow));
    assert_eq!(harness.gaps(large), [Gap::UnfollowedForMemory]);
    assert_eq!(harness.summary(small).end, None);
}

#[test]
fn an_idle_unwind_table_over_its_share_is_dropped_and_read_again_for_a_new_rule() {
    for (max_memory, reads) in [(SETTINGS.max_memory, 1), (MAX_MEMORY, 2)] {
        let mut harness = Harness::with(Settings { max_memory, ..SETTINGS });
        let process = harness.launch(TREE, HeapMode::Exact);
        harness.malloc_copied(process, PARSE, 0x10, 1);
        harness.wait(3 * SECOND);
        harness.malloc_copied(process, PARSE, 0x20, 1);
        assert_eq!(harness.seen.table_reads(APP), 1);

        harness.malloc_copied(process, RENDER, 0x30, 1);
        assert_eq!(harness.seen.table_reads(APP), reads);
        assert_eq!(harness.gaps(process), []);
    }
}

#[test]
fn a_table_in_use_takes_its_room_from_the_books() {
    let (mut harness, process) = with_process();
    allocate_from_stacks(&mut harness, process, 3000, false);
    harness.malloc_copied(process, PARSE, 1 << 30, 1);
    harness.wait(SECOND / 2);
    assert_eq!(harness.seen.warnings, [Relief::MergeSmallStacks]);
}

#[test]
fn names_take_their_room_from_the_books_but_never_more_than_half() {
    for (stacks, warnings) in [(3000, &[Relief::MergeSmallStacks][..]), (1000, &[])] {
        let (mut harness, process) = with_process();
        harness.names_weight = 100 << 20;
        allocate_from_stacks(&mut harness, process, stacks, false);
        harness.wait(3 * SECOND);
        assert_eq!(harness.seen.warnings, warnings);
    }
}
