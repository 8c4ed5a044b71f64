//! What the records of allocator calls do to an image's books.

use memtrace_common::{
    record::{Block, NO_STACK, Paging, Report, action, flag, report},
    recorder::{self, entry},
    site::domain,
};

use crate::{
    domain::{Call, Caller},
    ledger::At,
    process::Image,
    stack::{Cut, StackRef, StackStore},
};

/// The stack that a record names, or an empty one if its definition was lost.
fn stack_of(image: &Image, stacks: &mut StackStore, at: At, id: u64) -> StackRef {
    image.stacks.get(at.thread, id).cloned().unwrap_or_else(|| stacks.empty(Cut::Behind))
}

/// The innermost code of a stack that is not CUDA's own.
fn caller_of(image: &Image, stack: &StackRef) -> Caller {
    let mut files = stack.frames().map(|frame| image.code.file(frame.file()?).map(|used| &used.file));
    match files.find(|file| file.is_none_or(|it| !it.is_named("libcudart") && !it.is_cuda_driver())).flatten()
    {
        Some(file) if file.is_named("libc10_cuda") => Caller::Torch,
        file => Caller::Other(file.map(|it| it.id)),
    }
}

/// A small block is taken to show that this much around it is the allocator's.
const BLOCK_REACH: u64 = 64 << 10;

/// Books a system call or a page fault.
pub fn paging(image: &mut Image, stacks: &mut StackStore, at: At, record: &Paging) {
    let stack = (record.stack != NO_STACK).then(|| stack_of(image, stacks, at, record.stack));
    let takes_memory = matches!(record.action, action::MAP | action::MAP_POPULATED | action::TOUCH);
    // The recorder's own memory is not the program's.
    if !(takes_memory && stack.as_ref().is_some_and(|stack| stack.in_recorder)) {
        image.memory.space.apply(at, record, stack.as_ref());
    }
}

/// Books a call that has returned a block, or has failed to.
#[inline]
pub fn outcome(image: &mut Image, stacks: &mut StackStore, at: At, block: &Block, sample_interval: u64) {
    match block.header.domain() {
        domain::HEAP => heap_outcome(image, stacks, at, block, sample_interval),
        _ => device_outcome(image, stacks, at, block),
    }
}

/// `None` if the call has failed.
#[inline]
fn address_of(block: &Block) -> Option<u64> {
    (block.address != 0).then_some(block.address)
}

#[inline]
fn heap_outcome(image: &mut Image, stacks: &mut StackStore, at: At, block: &Block, sample_interval: u64) {
    // Unlike `stack_of`, this doesn't touch the stack's reference count, since nearly every event comes this way.
    let unknown;
    let stack = match image.stacks.get(at.thread, block.stack) {
        Some(stack) => stack,
        None => {
            unknown = stacks.empty(Cut::Behind);
            &unknown
        }
    };
    let heap = &mut image.memory.heap;
    let flags = block.header.flags;
    let address = address_of(block);
    if flags & flag::ENDS_RESIZE != 0 {
        heap.end_resize(at, address.is_some());
    }
    let Some(address) = address else { return heap.fail(stack) };
    let reach = if flags & flag::SAMPLED == 0 {
        heap.allocate(at, stack, address, block.size);
        BLOCK_REACH
    } else {
        heap.allocate_sample(at, stack, address, block.size, sample_interval);
        // A sample also stands for the blocks around it that were not traced.
        BLOCK_REACH.max((4 * sample_interval).next_power_of_two())
    };
    image.memory.space.note_block(address, block.size, reach);
}

/// How many calls ahead a block's place in the table is fetched.
const PREFETCH_DISTANCE: usize = 8;

/// Books the calls that an image's recorder has seen.
pub fn recorded(image: &mut Image, stacks: &mut StackStore, calls: &[recorder::Call]) {
    let heap = &mut image.memory.heap;
    let mut rest = calls;
    while let [call, after @ ..] = rest {
        rest = after;
        if let Some(later) = rest.get(PREFETCH_DISTANCE) {
            heap.prefetch(later.address, later.size != 0);
        }
        let at = At { time: call.time, thread: call.thread };
        match u64::from(call.kind) {
            entry::FREE => heap.free(at, call.address),
            entry::RESIZE => heap.begin_resize(at, call.address),
            entry::RESIZE_FREED => heap.end_resize(at, true),
            kind => {
                let unknown;
                let stack = match image.stacks.get(at.thread, call.stack) {
                    Some(stack) => stack,
                    None => {
                        unknown = stacks.empty(Cut::Behind);
                        &unknown
                    }
                };
                if kind == entry::REALLOCATE {
                    heap.end_resize(at, call.address != 0);
                }
                if call.address == 0 {
                    heap.fail(stack);
                    continue;
                }
                let is_its_free = |next: &recorder::Call| {
                    (u64::from(next.kind), next.address, next.thread)
                        == (entry::FREE, call.address, call.thread)
                };
                match rest {
                    [next, after @ ..] if is_its_free(next) => {
                        heap.allocate_and_free(at, stack, call.size, next.time, call.address);
                        rest = after;
                    }
                    _ => heap.allocate_young(at, stack, call.address, call.size),
                }
                image.memory.space.note_block(call.address, call.size, BLOCK_REACH);
            }
        }
    }
}

fn device_outcome(image: &mut Image, stacks: &mut StackStore, at: At, block: &Block) {
    let header = &block.header;
    let stack = stack_of(image, stacks, at, block.stack);
    let call = Call {
        domain: header.domain(),
        address: address_of(block),
        size: block.size,
        out_of_memory: header.flags & flag::OUT_OF_MEMORY != 0,
        caller: caller_of(image, &stack),
        seen_from_start: header.domain() == domain::RUNTIME && image.has_had_device_probes(),
        stack: &stack,
    };
    image.memory.allocate(at, &call);
}

/// Books what PyTorch or CUDA has reported.
pub fn report(image: &mut Image, stacks: &mut StackStore, at: At, record: &Report) {
    let stack = (record.stack != NO_STACK).then(|| stack_of(image, stacks, at, record.stack));
    let memory = &mut image.memory;
    let arguments = record.arguments;
    let unseen = stacks.empty(Cut::Unseen);
    match record.what as u8 {
        report::USAGE => memory.report_usage(at, arguments, stack.as_ref(), &unseen),
        report::TRACE => memory.report_trace(at, arguments, None, stack.as_ref()),
        report::TRACE_WITH_POOL => memory.report_trace_with_pool(at, arguments, stack.as_ref()),
        report::REQUEST => memory.report_request(at, arguments),
        report::OUT_OF_MEMORY => {
            memory.report_out_of_memory(at, arguments, stack.as_ref().unwrap_or(&unseen), &unseen)
        }
        what => memory.report_of_cuda(at, what, arguments),
    }
}
