//! Reporting an allocator's call once it has returned.

use memtrace_common::{
    PAGE_SIZE,
    maps::{Loss, Process, heap},
    record::{Block, Header, flag, kind},
    site::{LARGEST_CACHED, domain, manner, shape},
};

use crate::{
    kernel::{CONTINUE, STOP, repeat},
    maps::count_loss,
    report,
    ring::{Priority, Wake, emit, header},
    samples,
    thread::{Probe, Thread},
    user::user_word,
    walk,
};

/// `cudaErrorMemoryAllocation` in the runtime, and `CUDA_ERROR_OUT_OF_MEMORY` in the driver.
const CUDA_OUT_OF_MEMORY: u32 = 2;

/// The size of `count` elements. A product that overflows makes the call fail, so its value doesn't matter, except
/// that it must not be 0: resizing a block to 0 bytes frees it.
#[inline(always)]
pub fn multiply(size: u64, count: u64) -> u64 {
    match size.wrapping_mul(count) {
        0 if size != 0 && count != 0 => u64::MAX,
        product => product,
    }
}

/// Reports `thread.call`. The walk's registers must already be those of its caller.
#[inline(always)]
pub fn finish(thread: &mut Thread, process: &Process, tid: u32, result: u64) {
    if needs_stack(thread, process, tid, result) {
        let probe = if thread.call.domain == domain::HEAP { Probe::Heap } else { Probe::Uprobe };
        match walk::capture(thread, process, tid, probe) {
            Some(stack) => send(thread, process, tid, stack, result as u32),
            None => count_loss(process.books, Loss::RingFull),
        }
    }
}

/// Sets the call's `out` to the address of its new block, or 0 if it failed, and its `size` to the block's size.
/// `None` if the process's memory can't be read.
#[inline(always)]
fn find_block(thread: &mut Thread, result: u64) -> Option<()> {
    let call = &mut thread.call;
    let has_rows = matches!(call.shape, shape::PITCHED | shape::VOLUME);
    (call.out, call.size) = match call.out {
        _ if call.shape == shape::IN_PLACE => (if result >= call.size { call.resized } else { 0 }, call.size),
        0 if call.domain <= domain::TENSOR => (result, call.size),
        _ if result as u32 != 0 => (0, if has_rows { 0 } else { call.size }),
        block if call.shape == shape::REGISTERED => (block, call.size),
        out if has_rows => (user_word(out)?, multiply(user_word(call.size)?, call.rows)),
        out => (user_word(out)?, call.size),
    };
    if call.shape == shape::STRING {
        call.size = 1;
        repeat(1 << 16, measure_string, &mut &mut *thread);
    }
    Some(())
}

#[inline(always)]
fn measure_string(_: u64, thread: &mut &mut Thread) -> i64 {
    let len = thread.window.string_len(thread.call.out + thread.call.size - 1);
    thread.call.size += len;
    if len == PAGE_SIZE as u64 - 1 { CONTINUE } else { STOP }
}

/// Finds the call's block, and deals with the calls that need no stack. True if the call is still to be sent, with one.
#[inline(never)]
fn needs_stack(thread: &mut Thread, process: &Process, tid: u32, result: u64) -> bool {
    if thread.call.shape & shape::TELLS != 0 {
        if result as u32 == 0 {
            report::tell(thread, process, tid);
        }
        return false;
    }
    if find_block(thread, result).is_none() {
        count_loss(process.books, Loss::Unreadable);
        return false;
    }
    let call = &thread.call;
    if call.out == 0 {
        if call.size == 0 && call.resized != 0 {
            return end_resize(thread, process, tid);
        }
        // The block of a resize that fails is live again.
        if call.announced != 0 && process.heap_so_far == heap::SAMPLED {
            samples::remember(process, call.resized);
        }
        // Outside the heap, a null block for 0 bytes with a status of success is not a failure.
        return call.domain == domain::HEAP || call.size != 0 || result as u32 != 0;
    }
    Thread::calls(&mut thread.calls, call.domain).latest().inner = call.out;
    if (call.manner & manner::THROWS != 0 && call.out == call.inner)
        || (call.manner & manner::LARGE_ONLY != 0 && call.size <= LARGEST_CACHED)
        || (call.mode == heap::SAMPLED && !samples::is_chosen(call.size))
    {
        return end_resize(thread, process, tid);
    }
    true
}

/// Ends a call that has no new block to report: if it was a resize, tells the daemon that the old block is freed.
/// Always false, so that the caller can return it.
#[inline(always)]
fn end_resize(thread: &Thread, process: &Process, tid: u32) -> bool {
    if thread.call.announced != 0 {
        emit(process.books, Priority::Allocation, Wake::WhenFilling, |record: &mut Header| {
            *record = header(kind::RESIZE_FREED, 0, process.books, tid);
        });
    }
    false
}

#[inline(never)]
fn send(thread: &Thread, process: &Process, tid: u32, stack: u64, status: u32) {
    let call = &thread.call;
    let address = call.out;
    let size = call.size;
    let sampled = call.mode & heap::SAMPLED != 0 && address != 0;
    if sampled && !samples::remember(process, address) {
        return count_loss(process.books, Loss::SamplesFull);
    }
    let ran_out = call.domain != domain::HEAP && address == 0 && status == CUDA_OUT_OF_MEMORY;
    let kind = if address == 0 { kind::FAIL } else { kind::ALLOCATE };
    let flags = u16::from(call.domain) << flag::DOMAIN_SHIFT
        | if call.announced == 0 { 0 } else { flag::ENDS_RESIZE }
        | if ran_out { flag::OUT_OF_MEMORY } else { 0 }
        | if sampled { flag::SAMPLED } else { 0 };
    // Stamped after the walk, so that it is later than the record of its stack, whichever thread sent that.
    let sent = emit(process.books, Priority::Allocation, Wake::WhenFilling, |record| {
        *record = Block { header: header(kind, flags, process.books, tid), address, size, stack };
    });
    if sampled && !sent {
        samples::forget(process.books, address);
    }
}
