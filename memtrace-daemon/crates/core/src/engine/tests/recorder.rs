//! The calls that a recorder has seen, alone and mixed with those of the probes.

use bytemuck::{bytes_of, cast_slice};
use memtrace_common::{
    maps::Loss,
    record::kind,
    recorder::{Call, entry, thread_of},
};

use super::harness::*;
use crate::process::Gap;

/// Each call is its kind, its frames, its address and its size.
fn record(harness: &mut Harness, process: Process, calls: &[(u64, &[u64], u64, u64)]) {
    let stacks = Vec::from_iter(calls.iter().map(|(_, frames, ..)| harness.stack(process, frames)));
    let header = harness.header(process, kind::CALLS, 0);
    let call = |(&(kind, _, address, size), stack): (&(u64, _, _, _), u64)| Call {
        time: header.time,
        address,
        size,
        stack,
        thread: thread_of(0),
        kind: kind as u32,
    };
    harness.send(header, cast_slice(&Vec::from_iter(calls.iter().zip(stacks).map(call))));
}

#[test]
fn they_give_the_same_books_as_the_probes() {
    let (mut harness, probed) = Harness::with_process();
    let recorded = harness.fork(probed);
    harness.malloc(probed, PARSE, 0x100, 100);
    harness.realloc(probed, RENDER, 0x100, None, 1 << 60);
    harness.realloc(probed, RENDER, 0x100, Some(0x200), 150);
    harness.malloc(probed, PARSE, 0x300, 7);
    harness.free(probed, 0x300);
    record(
        &mut harness,
        recorded,
        &[
            (entry::ALLOCATE, PARSE, 0x100, 100),
            (entry::RESIZE, &[], 0x100, 0),
            (entry::REALLOCATE, RENDER, 0, 1 << 60),
            (entry::RESIZE, &[], 0x100, 0),
            (entry::REALLOCATE, RENDER, 0x200, 150),
            (entry::ALLOCATE, PARSE, 0x300, 7),
            (entry::FREE, &[], 0x300, 0),
        ],
    );
    assert_eq!(harness.by_stack(recorded, Domain::Heap), harness.by_stack(probed, Domain::Heap));
    assert_eq!(harness.live(recorded), 150);
}

#[test]
fn a_free_that_both_have_seen_is_no_unknown_one() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x100, 100);
    harness.free(process, 0x100);
    record(&mut harness, process, &[(entry::FREE, &[], 0x100, 0), (entry::FREE, &[], 0x900, 0)]);
    assert_eq!(
        (harness.live(process), harness.domain(process, Domain::Heap).statement.unknown_frees),
        (0, 1)
    );
}

#[test]
fn what_it_has_dropped_is_a_gap_whatever_count_it_claims() {
    let (mut harness, process) = Harness::with_process();
    for (count, total) in [(5, 5), (2, 7), (u64::MAX, 1 << 40), (u64::MAX, 1 << 40)] {
        let header = harness.header(process, kind::CALLS_LOST, 0);
        harness.send(header, bytes_of::<u64>(&count));
        assert_eq!(harness.gaps(process), [Gap::LostEvents(Loss::RecorderFull, total)]);
    }
    harness.exit(process, 0);
    assert_eq!(harness.gaps(process), [Gap::LostEvents(Loss::RecorderFull, 1 << 40)]);
}

#[test]
fn a_recorder_is_a_gap_unless_it_is_ours() {
    let (mut harness, foreign) = Harness::with_process();
    let ours = harness.fork(foreign);
    harness.command(|engine| engine.expect_recorder(ours.image));
    let ours = harness.exec_app(ours);
    [foreign, ours].into_iter().for_each(|process| harness.load(process, RECORDER));
    assert_eq!([harness.gaps(foreign), harness.gaps(ours)], [vec![Gap::OtherRecorder], vec![]]);
}

#[test]
fn many_blocks_that_are_freed_either_way_leave_the_same_books_as_the_probes() {
    let (mut harness, probed) = Harness::with_process();
    let recorded = harness.fork(probed);
    let mut live = std::collections::BTreeSet::new();
    for step in 0..6000 {
        let random = memtrace_common::hash::mix(14, step);
        let address = 16 + 16 * (random % 1500);
        if live.insert(address) {
            harness.malloc(probed, PARSE, address, step);
            record(&mut harness, recorded, &[(entry::ALLOCATE, PARSE, address, step)]);
        } else {
            live.remove(&address);
            harness.free(probed, address);
            match step % 2 {
                0 => harness.free(recorded, address),
                _ => record(&mut harness, recorded, &[(entry::FREE, &[], address, 0)]),
            }
        }
    }
    let [recorded, probed] = [recorded, probed].map(|it| harness.total(it, Domain::Heap));
    assert_eq!(
        (recorded.live, recorded.peak, recorded.live.count),
        (probed.live, probed.peak, live.len() as u64)
    );
}
