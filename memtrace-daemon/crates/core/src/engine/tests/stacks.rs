//! Taking in stacks: those that the recorder is in, those that are wrong, and those that follow a change of mappings.

use bytemuck::{Zeroable, cast_slice};
use memtrace_common::{
    MAX_FRAMES,
    arch::Registers,
    record::{CodePiece, Header, PythonFrame, Walk, action, end, flag, kind},
};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::harness::*;
use crate::stack::Cut;

/// Defines a stack that is said to be whole, and allocates from it.
fn allocate(harness: &mut Harness, process: Process, frames: &[u64], guesses: u64) {
    let header = harness.header(process, kind::STACK, 0);
    let registers = Registers { guesses, ..Registers::default() };
    let walk = Walk { header, id: 1, end: end::WHOLE, python_end: end::WHOLE, registers, ..Walk::zeroed() };
    harness.send(walk, cast_slice(frames));
    harness.outcome(process, 0, walk.id, Some(header.time), 100);
}

#[test]
fn the_recorders_frames_are_left_out_and_its_own_memory_is_not_booked() {
    let (mut harness, process) = Harness::with_process();
    harness.load(process, RECORDER);
    let own = [RECORDER.at(0x100), APP.at(0x1000), START];
    let for_the_program = [LIBC.at(0x100), RECORDER.at(0x200), APP.at(0x1000), START];
    harness.paging(process, &own, action::MAP, 1 << 40, MIB);
    harness.paging(process, &own, action::TOUCH, 1 << 40, MIB);
    harness.paging(process, &own, action::MAP_POPULATED, 2 << 40, MIB);
    harness.paging(process, &for_the_program, action::MAP, 3 << 40, 4 * MIB);
    harness.malloc(process, &own, 0x10, 100);

    assert_eq!(harness.total(process, Domain::Mapped).live, amount(4 * MIB, 1));
    assert_eq!(harness.total(process, Domain::Resident).allocated, amount(0, 0));
    assert_eq!(harness.held_by(process, Domain::Mapped, &[LIBC.at(0x100), APP.at(0x1000), START]).count, 1);
    assert_eq!(harness.held_by(process, Domain::Heap, PARSE), amount(100, 1));
}

#[test]
fn a_walk_by_frame_pointers_ends_at_the_first_address_that_is_not_code() {
    let (mut harness, process) = Harness::with_process();
    allocate(&mut harness, process, &[APP.at(0x1000), 0xdead, APP.at(0x2000), START], 1);
    assert_eq!(harness.newest_stack(process).1, [APP.at(0x1000)]);
    assert_eq!(harness.gaps(process), [Gap::TruncatedStacks(Cut::NoUnwindInfo, 1)]);
}

#[test]
fn a_walk_with_too_many_frames_is_cut() {
    let (mut harness, process) = Harness::with_process();
    allocate(&mut harness, process, &vec![APP.at(0x1000); 70_000], 0);
    assert_eq!(harness.newest_stack(process).1.len(), MAX_FRAMES);
    assert_eq!(harness.gaps(process), [Gap::TruncatedStacks(Cut::TooDeep, 1)]);
}

#[test]
fn an_address_is_looked_up_again_in_another_image_and_after_a_new_mapping() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.fork(parent);
    let mut is_in_file = |process, loads: &[File]| {
        loads.iter().for_each(|&file| harness.load(process, file));
        allocate(&mut harness, process, &[PLUGIN.at(0x1000), START], 0);
        harness.newest_stack(process).0.frames().all(|frame| frame.file().is_some())
    };
    assert_eq!(
        [is_in_file(parent, &[]), is_in_file(parent, &[PLUGIN]), is_in_file(child, &[])],
        [false, true, false]
    );
}

#[test]
fn a_capture_is_merged_until_its_flat_stacks_fit_and_the_books_stay_whole() {
    let (mut harness, process) = Harness::with_process();
    (1..=2000).for_each(|index| harness.malloc(process, &[APP.at(0x1000 + index), START], index * 16, index));
    harness.exit(process, 0);
    let mut capture = harness.engine.capture(&Query::default());
    capture.fit_flat(10 << 20);
    assert_eq!(capture.images[0].accounts().count(), 2000);

    capture.fit_flat(100 << 10);
    let image = &capture.images[0];
    assert!((50..200).contains(&image.accounts().count()));
    assert_eq!(image.accounts().map(|it| it.counters().live.bytes).sum::<u64>(), harness.live(process));
    assert_eq!(image.all_gaps(), [Gap::StacksMerged]);
    assert_eq!(harness.gaps(process), []);
}

/// Mostly small, so that it means something.
fn number() -> impl Strategy<Value = u32> {
    prop_oneof![6 => 0..5u32, 1 => any::<u32>()]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_stack_is_the_same_whichever_came_before_it(
        changes in vec(
            (
                0..12usize,
                vec(select(vec![0xdead, RECORDER.at(0x100), APP.at(0x1000), APP.at(0x2000), PYTHON.at(EVALUATOR.start)]), 0..4),
                0..2u64,
            ),
            1..20,
        ),
    ) {
        let (mut harness, process) = Harness::with_process();
        [PYTHON, RECORDER].into_iter().for_each(|file| harness.load(process, file));
        let mut addresses = vec![APP.at(0x3000); 20];
        let mut stacks = Vec::new();
        for (dropped, inner, guesses) in changes {
            addresses.splice(..(dropped / 3).min(addresses.len()), inner);
            stacks.push((addresses.clone(), guesses));
        }
        let mut take_in = |addresses: &[u64], guesses| {
            allocate(&mut harness, process, addresses, guesses);
            harness.engine.processes.running.values().find_map(|image| image.stacks.get(0, 1)).cloned().unwrap()
        };
        let in_turn = Vec::from_iter(stacks.iter().map(|(addresses, guesses)| take_in(addresses, *guesses)));
        for ((addresses, guesses), expected) in stacks.iter().zip(in_turn) {
            take_in(&[START], 0);
            prop_assert_eq!(take_in(addresses, *guesses), expected);
        }
    }

    #[test]
    fn whatever_is_sent_as_a_stack_the_totals_are_right_and_it_can_be_merged(
        pieces in vec(([number(), number(), number(), number()], vec(any::<u8>(), 0..9)), 0..30),
        walks in vec(
            (
                vec(select(vec![0, u64::MAX, START, APP.at(0x1000), PYTHON.at(EVALUATOR.start)]), 0..300),
                vec([number(), number(), number()], 0..300),
                [number(), number(), number()],
            ),
            40..50,
        ),
    ) {
        let (mut harness, process) = Harness::with_process();
        harness.load(process, PYTHON);
        let whole = (0..5).flat_map(|code| (0..3).map(move |part| ([code, part, 0, 1], vec![code as u8; 2])));
        for ([code, part, offset, width], bytes) in whole.chain(pieces) {
            let header = harness.header(process, kind::CODE_PIECE, flag::LAST_PIECE);
            let piece = CodePiece { header, code: code.into(), address: u64::MAX, part, offset, width, first_line: width };
            harness.send(piece, &bytes);
        }
        for (addresses, python, [end, python_end, guesses]) in &walks {
            let frame = |&[code, at, call]: &[u32; 3]| PythonFrame { code: code.into(), instruction: at as i32, call };
            let header = harness.header(process, kind::PYTHON_STACK, 0);
            harness.send(header, cast_slice(&Vec::from_iter(python.iter().map(frame))));
            let header = Header { kind: kind::STACK, ..header };
            let registers = Registers { guesses: (*guesses / 4).into(), ..Registers::default() };
            let walk = Walk { header, id: 1, end: *end, python_end: *python_end, registers, ..Walk::zeroed() };
            harness.send(walk, cast_slice(addresses));
            harness.outcome(process, 0, walk.id, Some(header.time), 1);
        }
        let mut capture = harness.engine.capture(&Query::default());
        capture.fit_flat(0);
        let live: u64 = capture.images[0].accounts().map(|it| it.counters().live.bytes).sum();
        prop_assert_eq!(live, walks.len() as u64);
    }
}
