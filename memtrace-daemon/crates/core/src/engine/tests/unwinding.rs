//! Finishing a walk from a copy of the stack, and teaching the kernel its rules.

use bytemuck::{Zeroable, bytes_of};
use memtrace_common::{
    MAX_FRAMES,
    arch::Registers,
    hash::frame_key,
    page_rules::page_key,
    record::{Walk, end, kind},
};

use super::harness::*;
use crate::stack::Cut;

const THROUGH_PLUGIN: &[u64] = &[APP.at(0x1000), PLUGIN.at(0x2000), APP.at(0x3000), START];
const GENERATED: u64 = 0x5000_0000_0000;

fn key(address: u64) -> u64 {
    let file = File::holding(address).unwrap();
    frame_key(file.stamp().key(), address - file.at(0))
}

fn with_plugin() -> (Harness, Process) {
    let (mut harness, process) = Harness::with_process();
    harness.load(process, PLUGIN);
    (harness, process)
}

#[test]
fn a_copy_is_unwound_through_several_files_and_each_rule_is_taught_once() {
    let (mut harness, process) = with_plugin();
    harness.malloc_copied(process, THROUGH_PLUGIN, 0x10, 100);
    assert_eq!(harness.held_by(process, Domain::Heap, THROUGH_PLUGIN), amount(100, 1));
    assert_eq!(harness.seen.rules_taught(), Vec::from_iter(THROUGH_PLUGIN.iter().copied().map(key)));
    assert_eq!([APP, PLUGIN, LIBC].map(|file| harness.seen.table_reads(file)), [1, 1, 0]);
    assert_eq!(harness.engine.counts().copied_stacks, 1);
    assert_eq!(harness.gaps(process), []);
}

#[test]
fn a_copied_stack_and_the_same_one_walked_by_the_kernel_share_an_account() {
    let (mut harness, process) = with_plugin();
    harness.malloc_copied(process, THROUGH_PLUGIN, 0x10, 100);
    harness.malloc(process, THROUGH_PLUGIN, 0x20, 100);
    assert_eq!(harness.domain(process, Domain::Heap).statement.accounts.len(), 1);
}

#[test]
fn a_rule_that_the_kernel_misses_again_is_taught_again() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc_copied(process, PARSE, 0x10, 100);
    harness.malloc_copied(process, PARSE, 0x20, 100);
    assert_eq!(harness.seen.rules_taught(), [PARSE[0], START, PARSE[0]].map(key));
}

#[test]
fn the_code_around_a_missing_rule_is_taught_with_it_and_again_only_after_a_while() {
    let (mut harness, process) = Harness::with_process();
    let stretch = Vec::from_iter((0..32).map(|page| page_key(APP.stamp().key(), page << 12)));
    harness.malloc_copied(process, PARSE, 0x10, 100);
    harness.malloc_copied(process, RENDER, 0x20, 100);
    assert_eq!(harness.seen.pages_taught(), stretch);

    harness.wait(2 * SECOND);
    harness.malloc_copied(process, &[APP.at(0x3000), START], 0x30, 100);
    assert_eq!(harness.seen.pages_taught(), stretch.repeat(2));
}

#[test]
fn a_preview_teaches_the_missing_rule_unless_another_file_is_there_by_then() {
    let (mut harness, process) = with_plugin();
    harness.malloc_copied(process, PARSE, 0x10, 100);
    for (pc, file) in [(APP.at(0x5000), PLUGIN), (APP.at(0x6000), APP)] {
        let walk = Walk {
            header: harness.header(process, kind::STACK_COPY, 0),
            end: end::RULE_MISSING,
            registers: Registers { pc, ..Registers::default() },
            file_key: file.stamp().key(),
            ..Walk::zeroed()
        };
        harness.command(|engine| engine.preview(bytes_of(&walk)));
    }
    assert_eq!(harness.seen.rules_taught(), [PARSE[0], START, APP.at(0x6000)].map(key));
    assert_eq!(harness.engine.counts().copied_stacks, 1);
}

#[test]
fn each_threads_call_gets_that_threads_copy() {
    let (mut harness, process) = Harness::with_process();
    let copied = harness.copy_stack(process, PARSE);
    harness.malloc_copied(process.thread(1), RENDER, 0x20, 30);
    harness.outcome(process, 0, copied, Some(0x10), 100);
    assert_eq!([PARSE, RENDER].map(|it| harness.held_by(process, Domain::Heap, it).bytes), [100, 30]);
}

#[test]
fn a_stack_that_cannot_be_finished_is_cut_with_the_reason() {
    let too_deep = [APP.at(0x1000); MAX_FRAMES + 9];
    for (frames, kept, cut) in [
        (&[APP.at(0x1000), APP.at(NO_RULE), START][..], 2, Cut::NoUnwindInfo),
        (&[APP.at(0x1000), APP.at(0x2000)], 2, Cut::Unreadable),
        (&too_deep, MAX_FRAMES, Cut::TooDeep),
    ] {
        let (mut harness, process) = Harness::with_process();
        harness.malloc_copied(process, frames, 0x10, 100);
        assert_eq!(harness.newest_stack(process).1, frames[..kept]);
        assert_eq!(harness.gaps(process), [Gap::TruncatedStacks(cut, 1)]);
    }
}

#[test]
fn code_with_no_table_is_walked_by_its_frame_pointers() {
    let (mut harness, process) = Harness::with_process();
    harness.load(process, STRIPPED);
    harness.generate_code(process, GENERATED);
    let frames = [STRIPPED.at(0x1000), GENERATED + 8, START];
    let stack =
        harness.copy_memory(process, frames[0], &[STACK_POINTER + 16, frames[1] + 1, 0, frames[2] + 1]);
    harness.outcome(process, 0, stack, Some(0x10), 100);

    let (stack, addresses) = harness.newest_stack(process);
    assert_eq!(addresses, frames);
    assert!(stack.guessed && stack.cut.is_none());
}

#[test]
fn a_frame_pointer_that_leads_to_no_code_adds_no_frame() {
    let (mut harness, process) = Harness::with_process();
    harness.load(process, STRIPPED);
    harness.malloc_copied(process, &[STRIPPED.at(0x1000), 0xdead], 0x10, 100);
    assert_eq!(harness.newest_stack(process).1, [STRIPPED.at(0x1000)]);
    assert_eq!(harness.gaps(process), [Gap::TruncatedStacks(Cut::NoUnwindInfo, 1)]);
}

#[test]
fn a_walk_with_no_copy_stays_cut_but_its_missing_rule_is_taught() {
    let (mut harness, process) = Harness::with_process();
    let pc = APP.at(0x1000);
    let walk = Walk {
        header: harness.header(process, kind::STACK, 0),
        id: 1,
        end: end::RULE_MISSING,
        registers: Registers { pc, ..Registers::default() },
        ..Walk::zeroed()
    };
    harness.send(walk, bytes_of(&pc));
    harness.outcome(process, 0, walk.id, Some(0x10), 100);
    assert_eq!(harness.seen.rules_taught(), [key(pc)]);
    assert_eq!(harness.gaps(process), [Gap::TruncatedStacks(Cut::Behind, 1)]);
}

#[test]
fn the_perf_map_is_looked_for_at_the_first_generated_frame_and_closed_at_the_end() {
    let (mut harness, process) = Harness::with_process();
    harness.malloc(process, PARSE, 0x10, 1);
    assert_eq!(harness.seen.perf_maps_found, []);

    harness.malloc(process, &[GENERATED, START], 0x20, 1);
    harness.malloc(process, &[GENERATED + 8, START], 0x30, 1);
    harness.exit(process, 0);
    assert_eq!(harness.seen.perf_maps_found, [process.image]);
    assert_eq!(harness.seen.perf_maps_closed, [process.image]);
    assert_eq!(harness.summary(process).anonymous_frames(), [GENERATED, GENERATED + 8].into());
}
