//! What PyTorch's allocators report.
//!
//! The report to its profiler gives each block's size and the totals, in every version, so the books follow that.
//! From 2.2 a trace comes just before it, with the requested size, the stream and the segments.

use super::{
    Call, Domain, Memory, Uuid,
    call::Request,
    device::{DeviceBooks, TotalsSource},
};
use crate::{
    ledger::{Action, At, Extent, ExtentKind, PoolEvent, PrivatePool},
    stack::StackRef,
};

/// `c10::DeviceType::CUDA`.
const CUDA: u8 = 1;

/// PyTorch's own figures for one GPU, as they stand in the process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TorchTotals {
    /// The process's number for the GPU.
    pub device: u32,
    /// As `torch.cuda.memory_allocated()` gives it.
    pub allocated: u64,
    /// As `torch.cuda.memory_reserved()` gives it.
    pub reserved: u64,
    /// Recent versions keep this beside them.
    pub uuid: Option<Uuid>,
}

/// The domain of a `c10::Device`, if it is a GPU. The CPU is only reported while PyTorch's profiler runs.
fn gpu(device: u64) -> Option<Domain> {
    let [kind, index, ..] = device.to_le_bytes();
    (kind == CUDA && index < 128).then_some(Domain::Torch(index.into()))
}

/// Decodes PyTorch's `TraceEntry::Action`. `None` for one that changes no memory, such as taking a snapshot.
fn traced_action(number: u32) -> Option<Action> {
    match number {
        0 => Some(Action::Alloc),
        1 => Some(Action::FreeRequested),
        2 => Some(Action::FreeCompleted),
        3 => Some(Action::SegmentAlloc),
        4 => Some(Action::SegmentFree),
        5 => Some(Action::SegmentMap),
        6 => Some(Action::SegmentUnmap),
        8 => Some(Action::OutOfMemory),
        _ => None,
    }
}

/// One that is as large as was asked for.
fn extent(kind: ExtentKind, request: Request, stack: Option<&StackRef>) -> Extent<StackRef> {
    let Request { size, stream, private_pool } = request;
    Extent { kind, size, requested: size, stream, private_pool, stack: stack.cloned() }
}

impl DeviceBooks {
    /// Adds an event, with the totals as they are now.
    fn record(&mut self, at: At, action: Action, address: u64, extent: Extent<StackRef>) {
        let allocated = self.books.accounts.total().live.bytes;
        let reserved = self.pool.reserved;
        let At { time, thread } = at;
        self.pool.record(PoolEvent { time, thread, action, address, extent, allocated, reserved });
    }

    fn set_totals(&mut self, allocated: u64, reserved: u64) {
        self.pool.allocated = allocated;
        self.pool.reserved = reserved;
        self.totals = Some(TotalsSource::Reports);
    }

    fn add_block(&mut self, at: At, address: u64, block: Extent<StackRef>, stack: &StackRef) {
        self.books.allocate(at, stack, address, block.size);
        self.pool.blocks.insert(address, block.clone());
        self.record(at, Action::Alloc, address, block);
    }

    /// Fills in the size and the totals of a free, which its trace lacked. With no trace, makes up its events.
    fn complete_free(&mut self, at: At, address: u64, size: u64) {
        let pool = &mut self.pool;
        pool.blocks.entry(address).and_modify(|pending| pending.size = size);
        let mut was_traced = false;
        for event in pool.events.iter_mut().rev().take(2) {
            if event.address == address
                && matches!(event.action, Action::FreeRequested | Action::FreeCompleted)
            {
                event.extent.size = size;
                event.allocated = pool.allocated;
                event.reserved = pool.reserved;
                was_traced = true;
            }
        }
        if !was_traced {
            let unknown = || extent(ExtentKind::Block, Request::on_default_stream(size), None);
            let block = pool.blocks.remove(&address).unwrap_or_else(unknown);
            self.record(at, Action::FreeRequested, address, block.clone());
            self.record(at, Action::FreeCompleted, address, block);
        }
    }

    fn change_segment(&mut self, at: At, action: Action, address: u64, segment: Extent<StackRef>) {
        match action {
            Action::SegmentFree | Action::SegmentUnmap => self.pool.remove_segment(address, segment.size),
            _ => self.pool.add_segment(address, segment.clone()),
        }
        self.record(at, action, address, segment);
    }
}

impl Memory {
    /// `reportMemoryUsageToProfiler`. What PyTorch's total has beyond our books is charged to `unseen`.
    pub fn report_usage(&mut self, at: At, arguments: [u64; 6], stack: Option<&StackRef>, unseen: &StackRef) {
        let [address, change, allocated, reserved, device, _] = arguments;
        let Some(domain) = gpu(device) else { return };
        let change = change as i64;
        let size = change.unsigned_abs();
        let request = self.thread(at).request.take().unwrap_or(Request::on_default_stream(size));
        let device = self.device(domain);
        device.set_totals(allocated, reserved);
        if change > 0 {
            let stack = stack.unwrap_or(unseen);
            let block = Extent { size, ..extent(ExtentKind::Block, request, Some(stack)) };
            device.books.accounts.reconcile(at.time, unseen, allocated.saturating_sub(size));
            device.add_block(at, address, block, stack);
        } else {
            device.books.accounts.reconcile(at.time, unseen, allocated.saturating_add(size));
            device.books.free(at, address);
            // If the block was one that we never saw, its bytes come out of `unseen`.
            device.books.accounts.reconcile(at.time, unseen, allocated);
            device.complete_free(at, address, size);
        }
    }

    /// Takes totals that were read from the process, for a GPU on which it has been idle since the trace began.
    pub fn take_totals(&mut self, time: u64, totals: TorchTotals, unseen: &StackRef) {
        if let Some(uuid) = totals.uuid {
            self.driver.uuids.entry(totals.device).or_insert(uuid);
        }
        let device = self.device(Domain::Torch(totals.device));
        if device.totals != Some(TotalsSource::Reports) {
            device.totals = Some(TotalsSource::Memory);
            device.pool.allocated = totals.allocated;
            device.pool.reserved = totals.reserved;
            device.books.accounts.reconcile(time, unseen, totals.allocated);
        }
    }

    /// A `record_trace` whose first argument has been replaced with the id of its pool.
    pub fn report_trace_with_pool(&mut self, at: At, arguments: [u64; 6], stack: Option<&StackRef>) {
        let [id, .., device] = arguments;
        self.device(Domain::Torch((device as u8).into())).pool.names_private_pools = true;
        self.report_trace(
            at,
            arguments,
            (id != 0).then_some(PrivatePool((id >> 32) as u32, id as u32)),
            stack,
        );
    }

    /// `record_trace`.
    pub fn report_trace(
        &mut self,
        at: At,
        arguments: [u64; 6],
        private_pool: Option<PrivatePool>,
        stack: Option<&StackRef>,
    ) {
        let [_, action, address, size, stream, device] = arguments;
        let Some(action) = traced_action(action as u32) else { return };
        let request = Request { size, stream, private_pool };
        if matches!(action, Action::Alloc | Action::OutOfMemory) {
            self.thread(at).request = Some(request);
        }
        let device = self.device(Domain::Torch((device as u8).into()));
        let traced = |kind| extent(kind, request, stack);
        match action {
            // The report to the profiler follows, with the block's real size.
            Action::Alloc => {}
            Action::FreeRequested => {
                let block = device.pool.blocks.entry(address).or_insert_with(|| traced(ExtentKind::Block));
                block.kind = ExtentKind::PendingBlock;
                let block = block.clone();
                device.record(at, action, address, block);
            }
            Action::FreeCompleted => {
                let block = device.pool.blocks.remove(&address).unwrap_or_else(|| traced(ExtentKind::Block));
                device.record(at, action, address, block);
            }
            Action::SegmentAlloc | Action::SegmentFree => {
                device.change_segment(at, action, address, traced(ExtentKind::Segment))
            }
            Action::SegmentMap | Action::SegmentUnmap => {
                device.change_segment(at, action, address, traced(ExtentKind::ExpandableSegment))
            }
            Action::OutOfMemory => device.record(at, action, address, traced(ExtentKind::Block)),
        }
    }

    /// `NativeCachingAllocator::malloc`, which is probed where there is no trace.
    pub fn report_request(&mut self, at: At, arguments: [u64; 6]) {
        let [_, _, device, size, stream, _] = arguments;
        self.segments_are_inferred = true;
        let thread = self.thread(at);
        thread.request = Some(Request { size, stream, private_pool: None });
        thread.contexts.select((device as u8).into());
    }

    /// `reportOutOfMemoryToProfiler`.
    pub fn report_out_of_memory(&mut self, at: At, arguments: [u64; 6], stack: &StackRef, unseen: &StackRef) {
        let [size, allocated, reserved, device, ..] = arguments;
        let Some(domain) = gpu(device) else { return };
        let request = self.thread(at).request.take().unwrap_or(Request::on_default_stream(size));
        let device = self.device(domain);
        device.set_totals(allocated, reserved);
        device.books.accounts.reconcile(at.time, unseen, allocated);
        device.books.fail(stack);
        // The trace, if there is one, has just made this failure's event, without the totals.
        let last_failure = device.out_of_memory.last().map(|last| last.at.time);
        let is_this_failure = |event: &&mut PoolEvent<StackRef>| {
            event.action == Action::OutOfMemory
                && event.time < at.time
                && last_failure.is_none_or(|time| time < event.time)
        };
        match device.pool.events.back_mut().filter(is_this_failure) {
            Some(traced) => {
                traced.allocated = allocated;
                traced.reserved = reserved;
            }
            None => {
                device.record(at, Action::OutOfMemory, 0, extent(ExtentKind::Block, request, Some(stack)))
            }
        }
        device.note_out_of_memory(at, request, stack, false);
        self.out_of_memory = Some((domain, request.size));
    }

    /// Takes a block that PyTorch has got from cudaMalloc for a new segment.
    pub(super) fn infer_segment(&mut self, at: At, gpu: u32, address: u64, call: &Call) {
        let request = self.thread(at).request.unwrap_or(Request::on_default_stream(call.size));
        let segment = extent(ExtentKind::Segment, Request { size: call.size, ..request }, Some(call.stack));
        self.device(Domain::Torch(gpu)).change_segment(at, Action::SegmentAlloc, address, segment);
    }

    /// Drops the segment, if any, that cudaFree has released.
    pub(super) fn infer_segment_free(&mut self, at: At, address: u64) {
        for device in self.devices.values_mut() {
            if let Some(segment) = device.pool.segments.get(&address).cloned() {
                device.change_segment(at, Action::SegmentFree, address, segment);
            }
        }
    }

    pub(super) fn allocate_tensor(&mut self, at: At, call: &Call) {
        let cpu = self.device(Domain::TorchCpu);
        let Some(address) = call.address else { return cpu.books.fail(call.stack) };
        let block = extent(ExtentKind::Block, Request::on_default_stream(call.size), Some(call.stack));
        cpu.add_block(at, address, block, call.stack);
    }

    pub(super) fn free_tensor(&mut self, at: At, address: u64) {
        let cpu = self.device(Domain::TorchCpu);
        cpu.books.free(at, address);
        if let Some(block) = cpu.pool.blocks.remove(&address) {
            cpu.record(at, Action::FreeRequested, address, block);
        }
    }
}
