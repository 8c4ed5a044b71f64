//! Staying right when a program is preempted, and another task runs the same program on that CPU.
//!
//! A uprobe's program is then simply run twice at once, so it must have no state that belongs to the CPU.
//!
//! A raw tracepoint's program can be preempted from Linux 7.0, and the kernel then skips it for every other task on
//! that CPU. On such a kernel the daemon attaches a second program, named `…_first`, ahead of it. That one does the work,
//! and the usual one is its spare. The first is attached to the tracepoint's perf event, so it is never preempted, and
//! only skipped while a task is preempted in the bpf system call.

use aya_ebpf::{
    EbpfContext, Global,
    bindings::BPF_ANY,
    macros::map,
    maps::{LruHashMap, ProgramArray},
};

use crate::maps::current_ids;

/// What a perf event's program returns, so that other users of the event still get it.
pub const PASS_ON: u32 = 1;

/// Not 0 if the first programs are attached.
#[unsafe(no_mangle)]
static HAS_SPARES: Global<u64> = Global::new(0);

/// Always empty.
#[map]
static NO_PROGRAMS: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// By thread, the event that a first program has handled, until the spare has seen that.
#[map]
static HANDLED: LruHashMap<u32, u64> = LruHashMap::with_max_entries(16_384, 0);

/// Ends a uprobe's program that has nothing to do. Each must have a path that leads here.
///
/// From Linux 6.13 the kernel gives a program one stack for each CPU, on which a preempted run's frames would be
/// overwritten. It leaves a program on the task's own stack if it has a tail call, even one that leads nowhere.
#[inline(always)]
pub fn keep_own_stack(context: &impl EbpfContext) -> u32 {
    // SAFETY: there is no program to jump to, so the call returns.
    unsafe { NO_PROGRAMS.tail_call(context, 0) };
    0
}

#[inline(always)]
pub fn has_spares() -> bool {
    HAS_SPARES.load() != 0
}

/// Which of a tracepoint's two programs is running.
#[derive(Clone, Copy)]
pub enum Turn {
    First,
    /// Where there is no first, it takes every event.
    Spare,
}

impl Turn {
    /// Whether this program is the one to handle the event. `event` must tell it from the thread's previous one,
    /// for which the spare may have been skipped.
    #[inline(always)]
    pub fn takes(self, event: impl FnOnce() -> u64) -> bool {
        if has_spares() { self.claim(event()) } else { true }
    }

    #[inline(never)]
    fn claim(self, event: u64) -> bool {
        let (_, tid) = current_ids();
        match self {
            Self::First => HANDLED.insert(tid, event, BPF_ANY.into()).is_ok(),
            Self::Spare => {
                // SAFETY: the value is compared at once.
                let is_handled = unsafe { HANDLED.get(tid) } == Some(&event);
                let _ = HANDLED.remove(tid);
                !is_handled
            }
        }
    }
}
