//! Sharing a process's heap with its recorder, so that each call is counted by one of the two.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use memtrace_common::{calls::NESTING_DISTANCE, maps::Process, recorder::Mark};

use crate::{
    kernel::{current_task, field},
    maps::followed,
    user::user_word,
};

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

/// For the call whose return address is at `slot`.
#[inline(never)]
pub fn claim(process: &Process, slot: u64) -> Claim {
    let mark = field!(current_task(), task_thread_pointer).wrapping_add(process.mark_offset);
    let marked = user_word(mark).unwrap_or(0);
    let outer = marked & !Mark::CHOSEN;
    if outer.wrapping_sub(slot) >= NESTING_DISTANCE || user_word(outer) != user_word(mark + 8) {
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
