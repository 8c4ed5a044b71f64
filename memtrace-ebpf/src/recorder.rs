//! Sharing a process's heap with its recorder, so that each call is counted by one of the two.

use aya_ebpf::{
    bindings::BPF_F_MMAPABLE,
    macros::{map, raw_tracepoint},
    maps::Array,
    programs::RawTracePointContext,
};
use memtrace_common::{
    calls::NESTING_DISTANCE,
    maps::Process,
    recorder::{Counters, Mark, trap_counter},
};

use crate::{
    arch::{ProbeRegisters, is_in_recorder},
    kernel::{current_task, field},
    maps::{add_to, followed},
    user::user_word,
    window::Window,
};

/// [`Counters`], word by word.
#[map]
static FOR_RECORDERS: Array<u64> = Array::with_max_entries(size_of::<Counters>() as u32 / 8, BPF_F_MMAPABLE);

#[inline(always)]
pub fn counter(index: usize) -> u64 {
    FOR_RECORDERS.get(index as u32).copied().unwrap_or(0)
}

#[inline(always)]
pub fn add_to_counter(index: usize, more: u64) {
    if let Some(word) = FOR_RECORDERS.get_ptr_mut(index as u32) {
        // SAFETY: it points into the map.
        add_to(unsafe { &mut *word }, more);
    }
}

/// Tells the process's recorder that it must read the clock again. This comes after a probe has stamped its records.
#[inline(always)]
pub fn note_trap(process: &Process) {
    if process.mark_offset != 0 {
        add_to_counter(trap_counter(process.books), 1);
    }
}

/// What the recorder has to do with a call that has reached a probe.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// Nothing: the call has gone around it, or has been passed on as it was.
    None,
    /// The call is nested in one that the recorder counts.
    Counted,
    /// The recorder has chosen it as a sample.
    Chosen,
}

/// For the call that is being entered, at `slot`.
#[inline(never)]
pub fn claim(process: &Process, slot: u64, registers: ProbeRegisters, window: &mut Window) -> Claim {
    let mark = field!(current_task(), task_thread_pointer).wrapping_add(process.mark_offset);
    let marked = user_word(mark).unwrap_or(0);
    let outer = marked & !Mark::CHOSEN;
    if outer.wrapping_sub(slot) >= NESTING_DISTANCE
        || !is_in_recorder(registers, window, outer, user_word(mark + 8).unwrap_or(0))
    {
        return Claim::None;
    }
    if marked & Mark::CHOSEN == 0 { Claim::Counted } else { Claim::Chosen }
}

/// Not attached: the daemon runs it when a process's recorder connects. See `reassign` for why.
#[raw_tracepoint]
fn connect_recorder(context: RawTracePointContext) -> u32 {
    let (pid, image, mark_offset): (u32, u64, u64) = (context.arg(0), context.arg(1), context.arg(2));
    if let Some(process) = followed(pid).filter(|process| process.image == image) {
        process.mark_offset = mark_offset;
    }
    0
}
