//! Calls whose arguments go to the daemon as they are: those through which PyTorch reports to itself, and those that
//! change CUDA's contexts and handles. PyTorch's are only entered, since an exception can't pass a return probe.

use memtrace_common::{
    maps::{Loss, Process},
    record::{NO_STACK, Report, kind, report},
    site::shape,
};

use crate::{
    arch::ProbeRegisters,
    maps::count_loss,
    ring::{Priority, Wake, emit, header},
    thread::{Probe, Thread},
    user::user_word,
    walk,
};

/// Sends a call of the function that `what`, one of [`report`], stands for. `thread.arguments` must be filled in.
#[inline(always)]
pub fn entered(thread: &mut Thread, process: &Process, tid: u32, registers: ProbeRegisters, what: u8) {
    let wants_stack = match what {
        // The size is positive and the device's type is CUDA: a block is allocated on a GPU.
        report::USAGE => thread.arguments[1] as i64 > 0 && thread.arguments[4] as u8 == 1,
        // PyTorch's actions SEGMENT_ALLOC, SEGMENT_MAP and OOM.
        report::TRACE | report::TRACE_WITH_POOL => matches!(thread.arguments[1] as u32, 3 | 5 | 8),
        _ => what == report::OUT_OF_MEMORY,
    };
    let slot = registers.return_slot();
    if what == report::TRACE_WITH_POOL {
        // The id is a pair of counters. It takes the place of `this`.
        let [first, second] = registers.seventh_argument(slot);
        thread.arguments[0] = first << 32 | second & u64::from(u32::MAX);
    }
    let mut stack = NO_STACK;
    if wants_stack {
        thread.stack.walk.registers = registers.caller(slot, registers.return_address(slot).unwrap_or(0));
        let Some(id) = walk::capture(thread, process, tid, Probe::Uprobe) else {
            return count_loss(process.books, Loss::RingFull);
        };
        stack = id;
    }
    send(thread, process, tid, what, stack);
}

/// Sends `thread.call`, which has succeeded, and whose shape has [`shape::TELLS`].
#[inline(always)]
pub fn tell(thread: &mut Thread, process: &Process, tid: u32) {
    thread.arguments[0] = thread.call.size;
    thread.arguments[1] = thread.call.rows;
    thread.arguments[2] = thread.call.out;
    if thread.call.out != 0 {
        thread.arguments[3] = user_word(thread.call.out).unwrap_or(0);
        thread.arguments[4] = user_word(thread.call.out + 8).unwrap_or(0);
    }
    send(thread, process, tid, thread.call.shape & !shape::TELLS, NO_STACK);
}

/// Sends the thread's arguments.
#[inline(never)]
pub fn send(thread: &Thread, process: &Process, tid: u32, what: u8, stack: u64) {
    emit(process.books, Priority::Allocation, Wake::WhenFilling, |record: &mut Report| {
        record.header = header(kind::REPORT, 0, process.books, tid);
        record.what = what.into();
        record.stack = stack;
        for index in 0..record.arguments.len() {
            record.arguments[index] = thread.arguments[index];
        }
    });
}
