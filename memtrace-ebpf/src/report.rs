//! Probes on the functions through which PyTorch reports to itself. They are only entered, since an exception
//! can't pass a return probe, and their arguments go to the daemon as they are.

use memtrace_common::{
    maps::{Loss, Process},
    record::{NO_STACK, Report, kind, report},
};

use crate::{
    maps::count_loss,
    ring::{Priority, Wake, emit, header},
    thread::{Probe, Thread},
    user::user_word,
    walk,
    x86_64::ProbeRegisters,
};

/// Sends a call of the function that `what`, one of [`report`], stands for. `thread.arguments` must be filled in.
#[inline(always)]
pub fn entered(thread: &mut Thread, process: &Process, tid: u32, registers: ProbeRegisters, what: u8) {
    let wants_stack = match what {
        // The size is positive and the device's type is CUDA: a block is allocated on a GPU.
        report::USAGE => thread.arguments[1] as i64 > 0 && thread.arguments[4] as u8 == 1,
        // PyTorch's actions SEGMENT_ALLOC, SEGMENT_MAP and OOM.
        report::TRACE => matches!(thread.arguments[1] as u32, 3 | 5 | 8),
        _ => what == report::OUT_OF_MEMORY,
    };
    let mut stack = NO_STACK;
    if wants_stack {
        let slot = registers.return_slot();
        thread.stack.walk.registers = registers.caller(slot, user_word(slot).unwrap_or(0));
        let Some(id) = walk::capture(thread, process, tid, Probe::Uprobe) else {
            return count_loss(process.books, Loss::RingFull);
        };
        stack = id;
    }
    send(thread, process, tid, what, stack);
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
