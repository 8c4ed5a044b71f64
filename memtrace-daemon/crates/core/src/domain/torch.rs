//! What PyTorch's allocators report.
//!
//! The report to its profiler gives each block's size and the totals, in every version, so the books follow that.
//! From 2.2 a trace comes just before it, with the requested size, the stream and the segments.

use super::{Domain, Ledger, Memory, Outcome};
use crate::{
    ledger::{Action, At, Event, Extent},
    stack::StackRef,
};

const CUDA: u8 = 1;

/// The index of a `c10::Device`, if it is a GPU. The CPU is only reported while PyTorch's profiler runs.
fn gpu(device: u64) -> Option<Domain> {
    let [kind, index, ..] = device.to_le_bytes();
    (kind == CUDA && index < 128).then_some(Domain::Torch(index.into()))
}

fn extent(size: u64, requested: u64, stream: u64, stack: Option<&StackRef>) -> Extent<StackRef> {
    Extent { size, requested, stream, stack: stack.cloned(), special: false }
}

impl Ledger {
    fn record(&mut self, at: At, action: Action, address: u64, extent: Extent<StackRef>) {
        let allocated = self.books.accounts.total().live.bytes;
        let reserved = self.pool.reserved;
        self.pool.record(Event {
            time: at.time,
            thread: at.thread,
            action,
            address,
            extent,
            allocated,
            reserved,
        });
    }

    fn add_block(&mut self, at: At, address: u64, block: Extent<StackRef>, stack: &StackRef) {
        self.books.allocate(at, stack, address, block.size);
        self.pool.blocks.insert(address, block.clone());
        self.record(at, Action::Alloc, address, block);
    }

    /// For a free that no trace has told of.
    fn drop_block(&mut self, at: At, address: u64, size: u64) {
        let block = self.pool.blocks.remove(&address).unwrap_or_else(|| extent(size, size, 0, None));
        self.record(at, Action::FreeRequested, address, block.clone());
        self.record(at, Action::FreeCompleted, address, block);
    }

    fn change_segment(&mut self, at: At, action: Action, address: u64, segment: Extent<StackRef>) {
        match action {
            Action::SegmentFree | Action::SegmentUnmap => self.pool.remove_segment(address, segment.size),
            _ => self
                .pool
                .add_segment(address, Extent { special: action == Action::SegmentMap, ..segment.clone() }),
        }
        self.record(at, action, address, segment);
    }
}

impl Memory {
    /// `reportMemoryUsageToProfiler`. What PyTorch's total has beyond our books is charged to `unseen`.
    pub fn report_usage(&mut self, at: At, arguments: [u64; 6], stack: Option<&StackRef>, unseen: &StackRef) {
        let [address, change, allocated, reserved, device, _] = arguments;
        let Some(domain) = gpu(device) else { return };
        let request = self.thread(at).request.take();
        let size = (change as i64).unsigned_abs();
        let ledger = self.ledger(domain);
        (ledger.pool.allocated, ledger.pool.reserved, ledger.has_totals) = (allocated, reserved, true);
        if change as i64 > 0 {
            let (requested, stream) = request.unwrap_or((size, 0));
            let stack = stack.unwrap_or(unseen);
            ledger.books.accounts.reconcile(at.time, unseen, allocated.saturating_sub(size));
            return ledger.add_block(at, address, extent(size, requested, stream, Some(stack)), stack);
        }
        ledger.books.accounts.reconcile(at.time, unseen, allocated.saturating_add(size));
        ledger.books.free(at, address);
        ledger.books.accounts.reconcile(at.time, unseen, allocated);
        // The trace, if there was one, came before we knew the size and the totals.
        ledger.pool.blocks.entry(address).and_modify(|pending| pending.size = size);
        let mut traced = ledger.pool.events.iter_mut().rev().take(2).filter(|event| {
            event.address == address && matches!(event.action, Action::FreeRequested | Action::FreeCompleted)
        });
        match traced.next() {
            None => ledger.drop_block(at, address, size),
            Some(last) => [last].into_iter().chain(traced).for_each(|event| {
                (event.extent.size, event.allocated, event.reserved) = (size, allocated, reserved);
            }),
        }
    }

    /// `record_trace`.
    pub fn report_trace(&mut self, at: At, arguments: [u64; 6], stack: Option<&StackRef>) {
        let [_, action, address, size, stream, device] = arguments;
        if matches!(action as u32, 0 | 8) {
            self.thread(at).request = Some((size, stream));
        }
        let ledger = self.ledger(Domain::Torch((device as u8).into()));
        let traced = extent(size, size, stream, stack);
        match action as u32 {
            1 => {
                let block = ledger.pool.blocks.entry(address).or_insert(traced);
                block.special = true;
                let block = block.clone();
                ledger.record(at, Action::FreeRequested, address, block);
            }
            2 => {
                let block = ledger.pool.blocks.remove(&address);
                ledger.record(at, Action::FreeCompleted, address, block.unwrap_or(traced));
            }
            3 => ledger.change_segment(at, Action::SegmentAlloc, address, traced),
            4 => ledger.change_segment(at, Action::SegmentFree, address, traced),
            5 => ledger.change_segment(at, Action::SegmentMap, address, traced),
            6 => ledger.change_segment(at, Action::SegmentUnmap, address, traced),
            8 => ledger.record(at, Action::OutOfMemory, address, traced),
            _ => {}
        }
    }

    /// `NativeCachingAllocator::malloc`, which is probed where there is no trace.
    pub fn report_request(&mut self, at: At, arguments: [u64; 6]) {
        let [_, _, device, size, stream, _] = arguments;
        self.segments_are_inferred = true;
        let thread = self.thread(at);
        (thread.request, thread.device) = (Some((size, stream)), Some((device as u8).into()));
    }

    /// `reportOutOfMemoryToProfiler`.
    pub fn report_out_of_memory(&mut self, at: At, arguments: [u64; 6], stack: &StackRef, unseen: &StackRef) {
        let [size, allocated, reserved, device, ..] = arguments;
        let Some(domain) = gpu(device) else { return };
        let (requested, stream) = self.thread(at).request.take().unwrap_or((size, 0));
        let ledger = self.ledger(domain);
        (ledger.pool.allocated, ledger.pool.reserved, ledger.has_totals) = (allocated, reserved, true);
        ledger.books.accounts.reconcile(at.time, unseen, allocated);
        ledger.books.fail(stack);
        match ledger
            .pool
            .events
            .back_mut()
            .filter(|event| event.action == Action::OutOfMemory && event.time < at.time)
        {
            Some(traced) if ledger.out_of_memory.last().is_none_or(|last| last.at.time < traced.time) => {
                (traced.allocated, traced.reserved) = (allocated, reserved);
            }
            _ => ledger.record(at, Action::OutOfMemory, 0, extent(requested, requested, stream, Some(stack))),
        }
        ledger.run_out(at, requested, stack, false);
        self.ran_out = Some((domain, requested));
    }

    pub(super) fn infer_segment(&mut self, at: At, device: u32, call: &Outcome) {
        let stream = self.thread(at).request.map_or(0, |(_, stream)| stream);
        let segment = extent(call.size, call.size, stream, Some(call.stack));
        self.ledger(Domain::Torch(device)).change_segment(at, Action::SegmentAlloc, call.address, segment);
    }

    pub(super) fn infer_segment_free(&mut self, at: At, address: u64) {
        for ledger in self.others.values_mut() {
            if let Some(segment) = ledger.pool.segments.get(&address).cloned() {
                ledger.change_segment(at, Action::SegmentFree, address, segment);
            }
        }
    }

    pub(super) fn allocate_tensor(&mut self, at: At, call: &Outcome) {
        let block = extent(call.size, call.size, 0, Some(call.stack));
        match call.address {
            0 => self.ledger(Domain::TorchCpu).books.fail(call.stack),
            address => self.ledger(Domain::TorchCpu).add_block(at, address, block, call.stack),
        }
    }

    pub(super) fn free_tensor(&mut self, at: At, address: u64) {
        let ledger = self.ledger(Domain::TorchCpu);
        ledger.books.free(at, address);
        if let Some(block) = ledger.pool.blocks.remove(&address) {
            ledger.record(at, Action::FreeRequested, address, block);
        }
    }
}
