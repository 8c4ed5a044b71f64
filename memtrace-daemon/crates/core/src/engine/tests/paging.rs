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
    // What a process ran before it was found is not known.
    harness.exit_with_peak(parent, 0, 2000 * MIB);
    let peaks = [parent, child, small, large].map(|it| harness.summary(it).rss.peak.unwrap() / MIB);
    assert_eq!(peaks, [900, 70, 2, 80]);
    assert_eq!([child, small].map(|it| harness.summary(it).rss.private_at_fork), [50 * MIB, 0]);
}
