//! The domains `cuda` and `pinned`.

use memtrace_common::{
    record::report,
    site::domain::{DRIVER, HANDLE, PINNED, RUNTIME},
};

use super::harness::*;

fn live(harness: &Harness, process: Process, device: Option<u32>) -> u64 {
    harness.total(process, Domain::Cuda(device)).live.bytes
}

#[test]
fn each_thread_allocates_on_the_device_that_it_has_selected_and_any_can_free() {
    let (mut harness, process) = Harness::with_process();
    harness.load(process, CUDART);
    harness.report(process, report::DEVICE_SELECTED, &[], [1, 0, 0, 0, 0, 0]);
    harness.allocate(process, RUNTIME, PARSE, 0x100, 100);
    harness.allocate(process.thread(1), RUNTIME, PARSE, 0x200, 30);
    assert_eq!([0, 1].map(|device| live(&harness, process, Some(device))), [30, 100]);

    harness.release(process.thread(1), RUNTIME, 0x100);
    assert_eq!([0, 1].map(|device| live(&harness, process, Some(device))), [30, 0]);
    assert_eq!(harness.live(process), 0);
}

#[test]
fn after_a_late_attach_a_threads_device_is_not_known() {
    let mut harness = Harness::new();
    let process = harness.attach(TREE, &[APP, LIBC, CUDART]);
    harness.allocate(process, RUNTIME, PARSE, 0x100, 100);
    assert_eq!(live(&harness, process, None), 100);
}

/// A call that has stored `stored`, for the argument `argument`.
fn tell(harness: &mut Harness, process: Process, what: u8, argument: u64, stored: u64) {
    harness.report(process, what, &[], [argument, 0, 0, stored, 0, 0]);
}

#[test]
fn the_context_decides_for_the_driver_and_the_runtime_and_an_older_one_has_no_device() {
    let mut harness = Harness::new();
    let process = harness.attach(TREE, &[APP, LIBC, CUDART]);
    tell(&mut harness, process, report::CONTEXT_OF_DEVICE, 2, 0xa0);
    tell(&mut harness, process, report::CONTEXT_OF_GREEN, 0xa0, 0xb0);
    tell(&mut harness, process, report::DEVICE_SELECTED, 1, 0);
    harness.allocate(process, DRIVER, PARSE, 0x100, 1);
    tell(&mut harness, process, report::CONTEXT_PUSHED, 0xb0, 0);
    harness.allocate(process, RUNTIME, PARSE, 0x200, 2);
    tell(&mut harness, process, report::CONTEXT_SET, 0xdead, 0);
    harness.allocate(process, RUNTIME, PARSE, 0x300, 4);
    harness.allocate(process, DRIVER, PARSE, 0x400, 8);
    tell(&mut harness, process, report::CONTEXT_POPPED, 0, 0);
    harness.allocate(process, DRIVER, PARSE, 0x500, 16);
    assert_eq!([Some(1), Some(2), None].map(|device| live(&harness, process, device)), [17, 2, 12]);
}

#[test]
fn a_handles_memory_lives_until_its_last_reference_and_mapping_are_gone() {
    let (mut harness, process) = Harness::with_process();
    let create = |harness: &mut Harness, size| {
        tell(harness, process, report::LOCATION, 2 << 32 | 1, 0);
        harness.allocate(process, HANDLE, PARSE, 7, size);
    };
    create(&mut harness, 100);
    for address in [0x1000, 0x1064] {
        harness.report(process, report::HANDLE_MAPPED, &[], [100, 7, address, 0, 0, 0]);
    }
    harness.release(process, HANDLE, 7);
    // The number is free for other memory, and the first gets another.
    create(&mut harness, 30);
    tell(&mut harness, process, report::HANDLE_RETAINED, 0x1070, 8);
    harness.report(process, report::UNMAPPED, &[], [0x1000, 200, 0, 0, 0, 0]);
    for (handle, left) in [(9, 130), (8, 30), (8, 30), (7, 0)] {
        harness.release(process, HANDLE, handle);
        assert_eq!(live(&harness, process, Some(2)), left);
    }
    assert_eq!(harness.domains(process).len(), 4);
}

#[test]
fn a_free_that_the_runtime_passes_on_to_the_driver_counts_once() {
    let (mut harness, process) = Harness::with_process();
    harness.allocate(process, RUNTIME, PARSE, 0x100, 100);
    harness.release(process, RUNTIME, 0x100);
    harness.release(process, DRIVER, 0x100);
    assert!(!harness.domains(process).contains(&Domain::Cuda(None)));

    harness.release(process, DRIVER, 0x900);
    assert_eq!(harness.domain(process, Domain::Cuda(None)).statement.unknown_frees, 1);
}

#[test]
fn pinned_memory_has_books_of_its_own() {
    let (mut harness, process) = Harness::with_process();
    harness.allocate(process, PINNED, PARSE, 0x100, 100);
    assert_eq!(harness.domains(process), [Domain::Heap, Domain::Pinned, Domain::Resident, Domain::Mapped]);
    assert_eq!(harness.held_by(process, Domain::Pinned, PARSE), amount(100, 1));

    harness.release(process, PINNED, 0x100);
    assert_eq!(harness.total(process, Domain::Pinned).live, amount(0, 0));
}

#[test]
fn running_out_keeps_the_request_and_the_stacks_that_were_live() {
    let (mut harness, process) = Harness::with_process();
    harness.allocate(process, RUNTIME, PARSE, 0x100, 100);
    harness.fail(process, RUNTIME, RENDER, 900);
    harness.release(process, RUNTIME, 0x100);

    let device = harness.domain(process, Domain::Cuda(Some(0)));
    let [error] = &device.out_of_memory[..] else { panic!("{} errors", device.out_of_memory.len()) };
    assert_eq!([error.requested, error.allocated], [900, 100]);
    assert_eq!(Vec::from_iter(error.live.iter().map(|&(_, live)| live)), [amount(100, 1)]);
    assert_eq!(device.statement.total.failed, 1);
}
