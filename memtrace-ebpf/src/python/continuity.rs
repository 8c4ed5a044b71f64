//! Telling whether anything has called malloc in a process since a thread's last walk.
//!
//! If not, a code object from malloc that was on the stack then can't have given its address to another. So a walk need not
//! read it again, and reading is most of what a walk costs.

use core::ptr::{read_volatile, write_volatile};

use aya_ebpf::{macros::map, maps::Array};
use memtrace_common::maps::{Process, heap};

use crate::{
    kernel::now,
    maps::sent_epoch,
    thread::{Probe, Thread},
};

const SLOTS: u32 = 1024;

/// In nanoseconds. Probes can't go off and come back within this time.
const LONGEST_PAUSE: u64 = 1_000_000;

/// By books: the thread that has made the last walk, if that was in Python, or 0. Processes that share a slot only
/// cost each other reads.
#[map]
static LAST_WALKERS: Array<u32> = Array::with_max_entries(SLOTS, 0);

/// Whether each call of a probed malloc leads to a walk. A recorder takes the calls before the probes do.
#[inline(always)]
pub fn walks_each_malloc(process: &Process) -> bool {
    process.heap == heap::EXACT && process.mark_offset == 0
}

/// Must be called for each walk. If it is `in_python`, this tells the thread's buffer whether it can rely on the last.
#[inline(never)]
pub fn note_walk(thread: &mut Thread, process: &Process, in_python: bool) {
    let Some(slot) = LAST_WALKERS.get_ptr_mut(process.books as u32 % SLOTS) else { return };
    // Only a walk for the heap shows that malloc is probed.
    let sees_malloc = in_python && matches!(thread.probe, Probe::Heap) && walks_each_malloc(process);
    let walker = if sees_malloc { thread.stack.walk.header.tid } else { 0 };
    // SAFETY: it points into the map.
    let last = unsafe { read_volatile(slot) };
    if last != walker {
        // SAFETY: the same.
        unsafe { write_volatile(slot, walker) };
    }
    if sees_malloc {
        let state = &mut thread.python;
        let time = now();
        // After a change of these, the daemon has to be sent each code object again.
        let sent_to = [process.books, sent_epoch()];
        let is_same = (state.sent_to[0] ^ sent_to[0]) | (state.sent_to[1] ^ sent_to[1]) == 0;
        if last == walker && is_same && time.wrapping_sub(state.walked_at) < LONGEST_PAUSE {
            state.buffer.rely_on_last_walk();
        }
        state.sent_to = sent_to;
        state.walked_at = time;
    }
}
