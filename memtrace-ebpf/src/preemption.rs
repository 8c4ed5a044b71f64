//! Staying correct when a program is preempted, and another task runs the same program on that CPU.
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
    maps::{Array, LruHashMap, ProgramArray},
};
use memtrace_common::maps::{Tracepoint, counter};

use crate::maps::{add_to, current_ids, shared_counter};

/// Defines a tracepoint's first program. Unlike aya's macro it returns 1, or the kernel would keep the event from
/// everybody else who uses it through perf.
macro_rules! first_program {
    ($name:ident, |$context:pat_param| $body:block) => {
        #[unsafe(no_mangle)]
        #[unsafe(link_section = "tracepoint")]
        fn $name(context: *mut core::ffi::c_void) -> u32 {
            let $context = aya_ebpf::programs::TracePointContext::new(context);
            $body
            1
        }
    };
}
pub(crate) use first_program;

/// Not 0 if the first programs are attached.
#[unsafe(no_mangle)]
static HAS_SPARES: Global<u64> = Global::new(0);

/// Always empty, so that the tail call in [`keep_own_stack`] never jumps.
#[map]
static NO_PROGRAMS: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// By thread id: the event that a first program has handled. The spare removes it, and so knows to skip that event.
#[map]
static HANDLED: LruHashMap<u32, u64> = LruHashMap::with_max_entries(16_384, 0);

const SLOTS: u32 = 4096;

/// By thread id and [`Tracepoint`], on a cache line of its own: the event that the first program has seen and the
/// spare has yet to, or 0.
#[map]
static BEGUN: Array<[u64; 8]> = Array::with_max_entries(SLOTS, 0);

/// Ends a uprobe's program that has nothing to do. Every such program must call this on some path.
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
pub enum Program {
    First,
    /// Where there is no first, it takes every event.
    Spare,
}

impl Program {
    /// Counts the events that only the spare sees. Both programs must call this first, whatever the event.
    ///
    /// The kernel counts how often it skips the first program. By comparing the two counts, the daemon can tell
    /// whether both programs were skipped. `detail` distinguishes the event from one that the first program itself
    /// causes, for which the kernel skips it.
    #[inline(always)]
    pub fn count_event(self, tracepoint: Tracepoint, detail: u32) {
        if !has_spares() {
            return;
        }
        let (_, tid) = current_ids();
        // SAFETY: it points into the map.
        let Some(marks) = BEGUN.get_ptr_mut(tid % SLOTS).map(|marks| unsafe { &mut *marks }) else { return };
        let mark = &mut marks[tracepoint as usize];
        let own = u64::from(detail) << 32 | u64::from(tid + 1);
        match self {
            Self::First => *mark = own,
            Self::Spare if *mark == own => *mark = 0,
            Self::Spare => {
                if let Some(seen) = shared_counter(counter::SEEN_BY_SPARE + tracepoint as u32) {
                    add_to(seen, 1);
                }
            }
        }
    }

    /// Whether this program is the one to handle the event. `event` must distinguish it from the thread's previous one,
    /// for which the spare may have been skipped.
    #[inline(always)]
    pub fn handles(self, event: impl FnOnce() -> u64) -> bool {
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
