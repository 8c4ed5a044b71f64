//! The domain `torch`, on the CPU and on a GPU.

use memtrace_common::{
    record::report,
    site::domain::{DRIVER, RUNTIME, TENSOR},
};

use super::harness::*;
use crate::{domain::TorchTotals, ledger::Action};

const GPU: Domain = Domain::Torch(1);
/// That GPU as a `c10::Device`.
const DEVICE: u64 = 1 << 8 | 1;
const STREAM: u64 = 7;
const SEGMENT: u64 = 0x7000_0000;

/// A stack from inside PyTorch's caching allocator.
const IN_ALLOCATOR: &[u64] = &[C10_CUDA.at(0x500), START];

/// PyTorch's numbers for the entries of its trace.
mod traced {
    pub const ALLOC: u64 = 0;
    pub const FREE_REQUESTED: u64 = 1;
    pub const FREE_COMPLETED: u64 = 2;
    pub const SEGMENT_ALLOC: u64 = 3;
    pub const SEGMENT_FREE: u64 = 4;
    pub const SEGMENT_MAP: u64 = 5;
    pub const SEGMENT_UNMAP: u64 = 6;
    pub const SNAPSHOT: u64 = 7;
    pub const OUT_OF_MEMORY: u64 = 8;
}

struct Job {
    harness: Harness,
    process: Process,
}

impl Job {
    fn new() -> Self {
        let (mut harness, process) = Harness::with_process();
        harness.load(process, C10_CUDA);
        Self { harness, process }
    }

    fn trace(&mut self, action: u64, address: u64, size: u64) {
        self.harness.report(self.process, report::TRACE, PARSE, [0, action, address, size, STREAM, 1]);
    }

    /// A block has come or gone, and PyTorch's total is now `allocated`.
    fn usage(&mut self, address: u64, change: i64, allocated: u64) {
        let arguments = [address, change as u64, allocated, 2 * MIB, DEVICE, 0];
        self.harness.report(self.process, report::USAGE, PARSE, arguments);
    }

    fn gpu(&self) -> crate::domain::DomainSummary {
        self.harness.domain(self.process, GPU)
    }

    fn actions(&self) -> Vec<Action> {
        self.gpu().pool.events.iter().map(|event| event.action).collect()
    }
}

#[test]
fn tensors_on_the_cpu_have_books_apart_from_the_heap() {
    let (mut harness, process) = Harness::with_process();
    harness.allocate(process, TENSOR, PARSE, 0x100, 100);
    harness.allocate(process, TENSOR, RENDER, 0x200, 30);
    harness.release(process, TENSOR, 0x100);
    harness.fail(process, TENSOR, RENDER, 1 << 60);
    let total = harness.total(process, Domain::TorchCpu);
    assert_eq!([total.live, total.peak], [amount(30, 1), amount(130, 2)]);
    assert_eq!(total.failed, 1);
    assert_eq!(harness.live(process), 0);
}

#[test]
fn a_block_has_its_size_from_the_profiler_and_its_request_from_the_trace() {
    let mut job = Job::new();
    job.trace(traced::SEGMENT_ALLOC, SEGMENT, 2 * MIB);
    job.trace(traced::ALLOC, SEGMENT, 1000);
    job.usage(SEGMENT, 1024, 1024);
    let pool = job.gpu().pool;
    let block = &pool.blocks[&SEGMENT];
    assert_eq!([block.size, block.requested, block.stream], [1024, 1000, STREAM]);
    assert_eq!([pool.reserved, pool.largest_free()], [2 * MIB, 2 * MIB - 1024]);
    assert_eq!(job.harness.held_by(job.process, GPU, PARSE), amount(1024, 1));

    job.trace(traced::FREE_REQUESTED, SEGMENT, 1000);
    job.trace(traced::FREE_COMPLETED, SEGMENT, 1000);
    job.usage(SEGMENT, -1024, 0);
    job.trace(traced::SNAPSHOT, 0, 0);
    job.trace(traced::SEGMENT_FREE, SEGMENT, 2 * MIB);
    use Action::*;
    assert_eq!(job.actions(), [SegmentAlloc, Alloc, FreeRequested, FreeCompleted, SegmentFree]);
    assert_eq!([job.gpu().statement.total.live.bytes, job.gpu().pool.reserved], [0, 0]);
    assert_eq!(job.harness.gaps(job.process), []);
}

#[test]
fn a_freed_block_is_pending_until_its_stream_is_done_with_it() {
    let mut job = Job::new();
    job.usage(SEGMENT, 1024, 1024);
    assert_eq!(job.gpu().pool.pending_bytes(), 0);
    job.trace(traced::FREE_REQUESTED, SEGMENT, 1000);
    job.usage(SEGMENT, -1024, 0);
    assert_eq!(job.gpu().pool.pending_bytes(), 1024);
    job.trace(traced::FREE_COMPLETED, SEGMENT, 1000);
    assert_eq!(job.gpu().pool.pending_bytes(), 0);
}

#[test]
fn an_expandable_segment_grows_and_shrinks() {
    let mut job = Job::new();
    job.usage(SEGMENT, 1024, 1024);
    job.trace(traced::SEGMENT_MAP, SEGMENT, 2 * MIB);
    job.trace(traced::SEGMENT_MAP, SEGMENT + 2 * MIB, 4 * MIB);
    job.trace(traced::SEGMENT_UNMAP, SEGMENT + 5 * MIB, MIB);
    assert_eq!(Vec::from_iter(job.gpu().pool.segments.values().map(|it| it.size)), [5 * MIB]);
}

#[test]
fn a_gpu_has_no_figures_until_pytorch_has_told_its_totals() {
    let mut job = Job::new();
    job.trace(traced::SEGMENT_ALLOC, SEGMENT, 2 * MIB);
    assert!(!job.harness.domains(job.process).contains(&GPU));
}

#[test]
fn blocks_from_before_the_attach_are_counted_with_a_gap() {
    let mut job = Job::new();
    job.usage(SEGMENT, 1024, 5120);
    assert_eq!(job.harness.held_by(job.process, GPU, &[]).bytes, 4096);
    assert_eq!(job.harness.gaps(job.process), [Gap::Unseen]);

    job.usage(SEGMENT + MIB, -4096, 1024);
    assert_eq!(job.harness.held_by(job.process, GPU, &[]).bytes, 0);
}

#[test]
fn totals_that_were_read_stand_until_pytorch_reports_its_own() {
    let mut job = Job::new();
    let image = job.process.image;
    let read = |allocated| [TorchTotals { device: 1, allocated, reserved: 4 * MIB, uuid: None }];
    job.harness.engine.take_torch_totals(image, &read(4096));
    assert_eq!([job.gpu().statement.total.live.bytes, job.gpu().pool.reserved], [4096, 4 * MIB]);
    assert_eq!(job.harness.gaps(job.process), [Gap::Unseen]);

    job.usage(SEGMENT, 1024, 5120);
    job.harness.engine.take_torch_totals(image, &read(4096));
    assert_eq!([job.gpu().statement.total.live.bytes, job.gpu().pool.reserved], [5120, 2 * MIB]);
}

#[test]
fn a_private_pool_is_known_only_where_pytorch_names_it_and_never_joins_another() {
    let mut job = Job::new();
    job.trace(traced::SEGMENT_MAP, SEGMENT, 2 * MIB);
    job.usage(SEGMENT, 1024, 1024);
    assert_eq!(job.gpu().pool.private_free(), None);

    let arguments = [3 << 32, traced::SEGMENT_MAP, SEGMENT + 2 * MIB, 20 * MIB, STREAM, 1];
    job.harness.report(job.process, report::TRACE_WITH_POOL, PARSE, arguments);
    let pool = job.gpu().pool;
    assert_eq!((pool.private_free(), pool.largest_free()), (Some(20 * MIB), 2 * MIB - 1024));
}

#[test]
fn a_segment_from_before_the_trace_that_sleeps_and_wakes_is_counted_once() {
    let mut job = Job::new();
    job.usage(SEGMENT, 1024, 1024);
    job.harness.report(job.process, report::UNMAPPED, &[], [SEGMENT, 2 * MIB, 0, 0, 0, 0]);
    job.harness.report(job.process, report::LOCATION, &[], [1 << 32 | 1, 0, 0, 0, 0, 0]);
    job.harness.allocate(job.process, memtrace_common::site::domain::HANDLE, RENDER, 7, 2 * MIB);
    job.harness.report(job.process, report::HANDLE_MAPPED, &[], [2 * MIB, 7, SEGMENT, 0, 0, 0]);
    let [gpu] = &job.harness.summary(job.process).gpus.clone()[..] else { panic!("not one GPU") };
    assert_eq!((gpu.counted, gpu.outside_bytes()), (2 * MIB, 0));
}

#[test]
fn of_another_librarys_block_only_what_is_in_no_segment_is_outside() {
    let mut job = Job::new();
    job.harness.allocate(job.process, DRIVER, RENDER, SEGMENT, 5 * MIB);
    job.trace(traced::SEGMENT_ALLOC, SEGMENT + MIB, 2 * MIB);
    job.usage(SEGMENT + MIB, 1024, 1024);
    // The call had no known context, and the segment tells its device.
    let [gpu] = &job.harness.summary(job.process).gpus.clone()[..] else { panic!("not one GPU") };
    assert_eq!((gpu.device, gpu.counted, gpu.outside_bytes()), (Some(1), 5 * MIB, 3 * MIB));
}

#[test]
fn with_no_trace_the_segments_come_from_pytorchs_calls_to_cuda() {
    let mut job = Job::new();
    let process = job.process;
    job.harness.report(process, report::REQUEST, &[], [0, 0, 1, 1000, STREAM, 0]);
    job.harness.allocate(process, RUNTIME, IN_ALLOCATOR, SEGMENT, 2 * MIB);
    job.usage(SEGMENT, 1024, 1024);
    job.harness.allocate(process, RUNTIME, RENDER, 0x100, 30);
    assert_eq!(job.gpu().pool.segments[&SEGMENT].stream, STREAM);
    assert_eq!(job.harness.summary(process).gpus[0].outside_bytes(), 30);

    job.usage(SEGMENT, -1024, 0);
    job.harness.release(process, RUNTIME, SEGMENT);
    use Action::*;
    assert_eq!(job.actions(), [SegmentAlloc, Alloc, FreeRequested, FreeCompleted, SegmentFree]);
}

#[test]
fn calls_to_cuda_that_the_caching_allocator_never_reports_are_a_gap() {
    let mut job = Job::new();
    job.harness.allocate(job.process, RUNTIME, IN_ALLOCATOR, SEGMENT, 2 * MIB);
    assert_eq!(job.harness.gaps(job.process), [Gap::TorchBypassed]);
}

#[test]
fn only_pytorchs_own_verdict_counts_as_running_out() {
    let mut job = Job::new();
    job.usage(SEGMENT, 1024, 1024);
    job.harness.fail(job.process, RUNTIME, IN_ALLOCATOR, 20 * MIB);
    assert!(job.harness.seen.incidents.is_empty());

    job.trace(traced::OUT_OF_MEMORY, 0, 9 * MIB);
    job.harness.report(job.process, report::OUT_OF_MEMORY, RENDER, [20 * MIB, 1024, 2 * MIB, DEVICE, 0, 0]);
    assert_eq!(job.harness.seen.incidents.len(), 1);
    assert_eq!(job.actions(), [Action::Alloc, Action::OutOfMemory]);
    let error = &job.gpu().out_of_memory[0];
    assert_eq!([error.requested, error.allocated, error.reserved], [9 * MIB, 1024, 2 * MIB]);
}
