//! The domains `mapped` and `resident`.

use memtrace_common::record::action;

use super::harness::*;

const BASE: u64 = 0x7000_0000_0000;

#[test]
fn mapped_bytes_belong_to_the_stack_that_mapped_them_and_can_be_unmapped_in_part() {
    let (mut harness, process) = Harness::with_process();
    harness.paging(process, PARSE, action::MAP, BASE, 8 * MIB);
    harness.paging(process, &[], action::UNMAP, BASE + MIB, 2 * MIB);
    assert_eq!(harness.held_by(process, Domain::Mapped, PARSE), amount(6 * MIB, 2));
    assert_eq!(harness.total(process, Domain::Resident).live.bytes, 0);

    harness.paging(process, RENDER, action::MAP, BASE, 4 * MIB);
    assert_eq!(harness.held_by(process, Domain::Mapped, PARSE), amount(4 * MIB, 1));
    assert_eq!(harness.held_by(process, Domain::Mapped, RENDER), amount(4 * MIB, 1));
}

#[test]
fn a_failed_mmap_and_an_unknown_munmap_are_counted() {
    let (mut harness, process) = Harness::with_process();
    harness.paging(process, PARSE, action::FAIL, 0, 1 << 60);
    harness.paging(process, &[], action::UNMAP, BASE, MIB);
    let statement = harness.domain(process, Domain::Mapped).statement;
    assert_eq!([statement.total.failed, statement.unknown_frees], [1, 1]);
}

#[test]
fn pages_belong_to_the_stack_that_first_touched_them_until_they_are_given_back() {
    let (mut harness, process) = Harness::with_process();
    harness.paging(process, PARSE, action::MAP, BASE, 8 * MIB);
    harness.paging(process, RENDER, action::TOUCH, BASE, 4 * MIB);
    harness.paging(process, PARSE, action::TOUCH, BASE, 5 * MIB);
    assert_eq!(harness.held_by(process, Domain::Resident, RENDER).bytes, 4 * MIB);
    assert_eq!(harness.held_by(process, Domain::Resident, PARSE).bytes, MIB);

    harness.paging(process, &[], action::DISCARD, BASE, 3 * MIB);
    assert_eq!(harness.total(process, Domain::Resident).live.bytes, 2 * MIB);
    assert_eq!(harness.total(process, Domain::Mapped).live.bytes, 8 * MIB);

    harness.paging(process, &[], action::UNMAP, BASE, 8 * MIB);
    let total = harness.total(process, Domain::Resident);
    assert_eq!([total.live.bytes, total.peak.bytes], [0, 5 * MIB]);
}

#[test]
fn mremap_takes_the_mapping_and_leaves_the_pages_with_their_stack() {
    let (mut harness, process) = Harness::with_process();
    let target = BASE + 64 * MIB;
    harness.paging(process, PARSE, action::MAP_POPULATED, BASE, 2 * MIB);
    harness.paging(process, &[], action::BEGIN_MOVE, BASE, 2 * MIB);
    harness.paging(process, RENDER, action::MOVE, target, 4 * MIB);
    assert_eq!(harness.held_by(process, Domain::Mapped, PARSE).bytes, 0);
    assert_eq!(harness.held_by(process, Domain::Mapped, RENDER).bytes, 4 * MIB);
    assert_eq!(harness.held_by(process, Domain::Resident, PARSE).bytes, 2 * MIB);

    harness.paging(process, &[], action::UNMAP, target, 4 * MIB);
    assert_eq!(harness.total(process, Domain::Resident).live.bytes, 0);
}

#[test]
fn many_pages_outside_the_heaps_blocks_are_noted_with_the_module_that_touched_them() {
    let (mut harness, process) = Harness::with_process();
    harness.load(process, PLUGIN);
    harness.paging(process, PARSE, action::MAP_POPULATED, BASE, 40 * MIB);
    harness.malloc(process, PARSE, BASE, 40 * MIB);
    assert_eq!(harness.summary(process).allocator_pages, 40 * MIB);
    assert!(harness.summary(process).outside_heap.is_none());

    let memset = [LIBC.at(0x500), PLUGIN.at(0x500), START];
    harness.paging(process, &memset, action::TOUCH, BASE + 64 * MIB, 48 * MIB);
    let outside = harness.summary(process).outside_heap.clone().unwrap();
    assert_eq!([outside.size, outside.resident], [48 * MIB, 88 * MIB]);
    assert_eq!(outside.module, Some((PLUGIN.path.into(), 48 * MIB)));
}

#[test]
fn the_peak_of_a_process_is_not_taken_for_that_of_its_later_program_or_its_child() {
    let (mut harness, parent) = Harness::with_process();
    harness.count_pages(parent, 900 * MIB);
    harness.count_pages(parent, 50 * MIB);
    let child = harness.fork(parent);
    let small = harness.exec(child, "small", |record| record.peak_pages = 70 * MIB / 4096);
    harness.count_pages(small, 2 * MIB);
    let large = harness.exec(small, "large", |record| record.peak_pages = 70 * MIB / 4096);
    harness.exit_with_peak(large, 9, 80 * MIB);
    let peaks = [parent, child, small, large].map(|it| harness.summary(it).rss.peak.unwrap() / MIB);
    assert_eq!(peaks, [900, 70, 2, 80]);
    assert_eq!([child, small].map(|it| harness.summary(it).rss.private_at_fork), [50 * MIB, 0]);
}

/// Allocates and writes 200 bodies of 100,000 bytes, with a session after each, and frees the bodies.
fn fragment(harness: &mut Harness, process: Process) {
    const STRIDE: u64 = 100_016 + 112;
    harness.paging(process, PARSE, action::TOUCH, BASE, (200 * STRIDE).next_multiple_of(4096));
    for body in (0..200).map(|n| BASE + 16 + n * STRIDE) {
        harness.malloc(process, PARSE, body, 100_000);
        harness.malloc(process, RENDER, body + 100_016, 96);
        harness.free(process, body);
    }
}

/// What is pinned and what is untouched, to the nearest MiB, and the live bytes of each stack that pins over one.
fn occupancy(harness: &Harness, process: Process) -> ([u64; 2], Vec<u64>) {
    let it = harness.summary(process).occupancy.clone().unwrap();
    let pins = it.pins.iter().filter(|pin| pin.pinned > MIB).map(|pin| pin.live.bytes);
    ([it.pinned, it.untouched].map(|bytes| (bytes + MIB / 2) / MIB), pins.collect())
}

#[test]
fn free_pages_are_pinned_by_the_blocks_above_them_whatever_is_untouched_and_after_the_exit() {
    let (mut harness, process) = Harness::with_process();
    fragment(&mut harness, process);
    assert_eq!(occupancy(&harness, process), ([19, 0], vec![200 * 96]));
    harness.malloc(process, PARSE, BASE + 1024 * MIB + 16, 400 * MIB);
    harness.exit(process, 0);
    assert_eq!(occupancy(&harness, process), ([19, 400], vec![200 * 96]));
}

#[test]
fn nothing_pins_the_top_of_an_arena_or_what_was_given_back() {
    let (mut harness, process) = Harness::with_process();
    fragment(&mut harness, process);
    harness.paging(process, &[], action::DISCARD, BASE, 20 * MIB);
    for arena in [BASE + 64 * MIB, BASE + 128 * MIB] {
        harness.paging(process, PARSE, action::TOUCH, arena, 10 * MIB);
        harness.malloc(process, RENDER, arena + 16, 96);
        harness.malloc(process, PARSE, arena + 128, 10 * MIB - 128);
        harness.free(process, arena + 128);
    }
    assert_eq!(occupancy(&harness, process), ([0, 0], vec![]));
}

#[test]
fn the_headers_of_small_blocks_are_not_free_and_a_block_that_is_being_resized_is_live() {
    let (mut harness, process) = Harness::with_process();
    harness.paging(process, PARSE, action::TOUCH, BASE, 10 * MIB);
    harness.malloc(process, PARSE, BASE + 16, 8 * MIB - 16);
    (0..2 * MIB / 32).for_each(|n| harness.malloc(process, RENDER, BASE + 8 * MIB + 16 + n * 32, 1));
    harness.begin_realloc(process, BASE + 16);
    assert_eq!(occupancy(&harness, process), ([0, 0], vec![]));
}

#[test]
fn in_another_allocator_a_block_pins_only_its_own_page() {
    let (mut harness, process) = Harness::with_process();
    harness.load(process, JEMALLOC);
    fragment(&mut harness, process);
    assert!(harness.summary(process).occupancy.as_ref().unwrap().pinned < 2 * MIB);

    let slabs = BASE + 64 * MIB;
    harness.paging(process, PARSE, action::TOUCH, slabs, 16 * MIB);
    (0..4096).for_each(|page| harness.malloc(process, PARSE, slabs + page * 4096 + 64, 16));
    let ([pinned, _], pins) = occupancy(&harness, process);
    assert!((16..=17).contains(&pinned) && pins[0] == 4096 * 16, "{pinned} {pins:?}");
}

#[test]
fn pages_from_before_the_heap_was_traced_can_hold_unknown_blocks_and_are_not_free() {
    let (mut harness, process) = Harness::with_process();
    let follow = |harness: &mut Harness, heap| {
        let pids = [process.pid].into();
        harness.engine.restart_heaps(&pids);
        harness.engine.reassign(&pids, process.tree, heap);
        let now = harness.advance();
        harness.engine.finish_attach(process.tree, now, None);
    };
    follow(&mut harness, HeapMode::Off);
    harness.paging(process, PARSE, action::TOUCH, BASE, 20 * MIB);
    assert!(harness.summary(process).occupancy.is_none());
    follow(&mut harness, HeapMode::Exact);
    fragment(&mut harness, process);
    let it = harness.summary(process).occupancy.clone().unwrap();
    assert_eq!([it.pinned, it.doubtful / MIB], [0, 19]);
}

#[test]
fn a_heap_of_many_blocks_is_gone_through_again_once_it_has_changed_much() {
    let (mut harness, process) = Harness::with_process();
    harness.paging(process, PARSE, action::TOUCH, BASE, 32 * MIB);
    harness.malloc(process, PARSE, BASE + 16, 24 * MIB - 16);
    (0..8 * MIB / 32).for_each(|n| harness.malloc(process, RENDER, BASE + 24 * MIB + 16 + n * 32, 24));
    assert_eq!(occupancy(&harness, process), ([0, 0], vec![]));
    harness.free(process, BASE + 16);
    assert_eq!(occupancy(&harness, process), ([24, 0], vec![6 * MIB]));
}

#[test]
fn pins_that_a_program_frees_as_it_ends_are_kept_from_before() {
    let (mut harness, process) = Harness::with_process();
    harness.paging(process, PARSE, action::TOUCH, BASE, 41 * MIB);
    harness.malloc(process, PARSE, BASE + 16, 40 * MIB - 16);
    harness.malloc(process, RENDER, BASE + 40 * MIB + 16, 96);
    harness.free(process, BASE + 16);
    harness.wait(3 * SECOND);
    harness.free(process, BASE + 40 * MIB + 16);
    harness.wait(SECOND);
    harness.exit(process, 0);
    let summary = harness.summary(process);
    assert_eq!(occupancy(&harness, process), ([0, 0], vec![]));
    assert_eq!([summary.pins()[0].pinned / MIB, summary.pins()[0].live.bytes], [40, 96]);
}
