//! The maps that more than one family of probes uses.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    helpers::bpf_get_current_pid_tgid,
    macros::map,
    maps::{Array, HashMap},
};
use memtrace_common::maps::{Loss, Losses, MAX_PROCESSES, NO_TREE, Process, counter};

use crate::kernel::opaque;

/// The followed processes, by pid.
#[map]
pub static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(MAX_PROCESSES, BPF_F_NO_PREALLOC);

/// How many events each image has lost. The daemon removes an entry when its image has ended.
#[map]
static LOSSES: HashMap<u64, Losses> = HashMap::with_max_entries(MAX_PROCESSES, BPF_F_NO_PREALLOC);

/// The first value of an entry in [`LOSSES`]. It is static because the programs have no room for it on their stacks.
static NO_LOSSES: Losses = [0; _];

/// Indexed by the constants in [`counter`].
#[map]
static COUNTERS: Array<u64> = Array::with_max_entries(counter::COUNT, 0);

/// The running thread's process id and thread id.
#[inline(always)]
pub fn current_ids() -> (u32, u32) {
    let ids = bpf_get_current_pid_tgid();
    ((ids >> 32) as u32, ids as u32)
}

/// The process `pid`, if it is followed.
#[inline(always)]
pub fn followed(pid: u32) -> Option<&'static mut Process> {
    // SAFETY: a map's value stays allocated while a program that looked it up runs. A removed one can be reused at
    // once, so the daemon first sets `NO_TREE`, and waits for the programs that are running.
    PROCESSES.get_ptr_mut(pid).map(|process| unsafe { &mut *process }).filter(|it| it.tree != NO_TREE)
}

/// Adds to a word that other CPUs add to as well, and returns what it held.
#[inline(always)]
pub fn add_to(word: &mut u64, more: u64) -> u64 {
    // SAFETY: it is a reference.
    unsafe { atomic_xadd::<_, _, { AtomicOrdering::SeqCst }>(word, more) }
}

/// The counter at `index`, which is one of the constants in [`counter`].
#[inline(always)]
pub fn shared_counter(index: u32) -> Option<&'static mut u64> {
    // SAFETY: it points into the map.
    COUNTERS.get_ptr_mut(index).map(|counter| unsafe { &mut *counter })
}

/// Returns the new value, or 0 if there is no such counter.
#[inline(always)]
fn increment(counter: Option<*mut u64>) -> u64 {
    // SAFETY: the pointer is to a map's value.
    counter.map_or(0, |counter| add_to(unsafe { &mut *counter }, 1) + 1)
}

/// An id that no image or space has had.
#[inline(always)]
pub fn new_id() -> u64 {
    increment(COUNTERS.get_ptr_mut(counter::LAST_ID))
}

/// See [`counter::SENT_EPOCH`].
#[inline(always)]
pub fn sent_epoch() -> u64 {
    COUNTERS.get(counter::SENT_EPOCH).copied().unwrap_or(0)
}

/// Counts one event that the daemon will never see.
#[inline(never)]
pub fn count_loss(image: u64, cause: Loss) {
    if LOSSES.get_ptr_mut(image).is_none() {
        // If this fails, another CPU got there first, or the map is full and only the total counts.
        #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would be on the stack")]
        let _ = LOSSES.insert(image, &NO_LOSSES, BPF_NOEXIST.into());
    }
    let index = opaque(cause as u64).min(Loss::ALL.len() as u64 - 1) as usize;
    increment(LOSSES.get_ptr_mut(image).map(|losses| losses.cast::<u64>().wrapping_add(index)));
    // Last, because the daemon only reads the images' counts when this one has changed.
    increment(COUNTERS.get_ptr_mut(counter::LOST));
}
