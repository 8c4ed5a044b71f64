//! The domain `heap`, exact and sampled.

use memtrace_common::{
    record::{flag, kind},
    site::domain,
};

use super::harness::*;

#[test]
fn each_stack_has_what_it_holds_now_and_what_it_held_at_the_peak() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x100, 100);
    harness.malloc(process, RENDER, 0x200, 50);
    harness.free(process, 0x100);
    harness.malloc(process, RENDER, 0x300, 20);

    let by_stack = harness.by_stack(process, Domain::Heap);
    assert_eq!([by_stack[PARSE].live, by_stack[RENDER].live], [amount(0, 0), amount(70, 2)]);
    assert_eq!([by_stack[PARSE].peak, by_stack[RENDER].peak], [amount(100, 1), amount(50, 1)]);
    assert_eq!(by_stack[PARSE].temporary, amount(100, 1));
    assert_eq!(harness.total(process, Domain::Heap).allocated, amount(170, 3));
}

#[test]
fn a_realloc_replaces_its_block_and_the_two_never_count_together() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x100, 100);
    harness.realloc(process, RENDER, 0x100, Some(0x200), 150);
    assert_eq!(harness.held_by(process, Domain::Heap, RENDER), amount(150, 1));
    assert_eq!(harness.total(process, Domain::Heap).peak, amount(150, 1));
}

#[test]
fn a_failed_call_is_counted_and_a_failed_realloc_leaves_its_block() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x100, 100);
    harness.fail(process, domain::HEAP, RENDER, 1 << 60);
    harness.realloc(process, RENDER, 0x100, None, 1 << 60);
    assert_eq!(harness.by_stack(process, Domain::Heap)[RENDER].failed, 2);
    assert_eq!(harness.live(process), 100);
    assert!(harness.seen.incidents.is_empty());

    harness.free(process, 0x100);
    assert_eq!(harness.live(process), 0);
}

#[test]
fn a_realloc_to_no_size_frees_its_block() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x100, 100);
    harness.begin_realloc(process, 0x100);
    harness.signal(process, kind::RESIZE_FREED);
    assert_eq!(harness.live(process), 0);
}

#[test]
fn another_thread_can_get_the_old_address_before_a_realloc_returns() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x100, 100);
    harness.begin_realloc(process, 0x100);
    harness.malloc(process.thread(1), RENDER, 0x100, 7);
    let stack = harness.stack(process, PARSE);
    harness.outcome(process, flag::ENDS_RESIZE, stack, Some(0x200), 200);
    assert_eq!(harness.held_by(process, Domain::Heap, RENDER), amount(7, 1));
    assert_eq!(harness.held_by(process, Domain::Heap, PARSE), amount(200, 1));
}

#[test]
fn a_thread_that_ends_inside_realloc_leaves_its_block() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x100, 100);
    harness.begin_realloc(process.thread(1), 0x100);
    harness.signal(process.thread(1), kind::THREAD_EXIT);
    assert_eq!(harness.live(process), 100);
    harness.free(process, 0x100);
    assert_eq!(harness.live(process), 0);
}

#[test]
fn a_free_that_operator_delete_passes_on_is_not_an_unknown_one() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x100, 100);
    for address in [0x100, 0x100, 0x900] {
        harness.free(process, address);
    }
    assert_eq!(harness.domain(process, Domain::Heap).statement.unknown_frees, 1);
}

#[test]
fn a_small_sample_stands_for_a_whole_interval_and_a_large_one_for_itself() {
    let mut harness = Harness::new();
    let process = harness.launch(TREE, HeapMode::Sampled);
    harness.malloc(process, PARSE, 0x100, KIB);
    harness.malloc(process, RENDER, 0x1000, 3 * MIB);
    assert_eq!(harness.held_by(process, Domain::Heap, PARSE), amount(SETTINGS.sample_interval, 512));
    assert_eq!(harness.held_by(process, Domain::Heap, RENDER), amount(3 * MIB, 1));

    harness.free(process, 0x100);
    assert_eq!(harness.total(process, Domain::Heap).live, amount(3 * MIB, 1));
}
