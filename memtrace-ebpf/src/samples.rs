//! Choosing the blocks of a sampled heap, and remembering them, so that the free of any other sends nothing.

use aya_ebpf::{
    Global,
    bindings::{BPF_ANY, BPF_F_NO_PREALLOC},
    helpers::bpf_get_prandom_u32,
    macros::map,
    maps::HashMap,
};
use memtrace_common::maps::{MAX_SAMPLES, Process, heap, sample_key};

/// The live sampled blocks, by [`sample_key`]. When an image ends, the daemon removes those that it has not freed.
#[map]
static SAMPLES: HashMap<u64, u8> = HashMap::with_max_entries(MAX_SAMPLES, BPF_F_NO_PREALLOC);

#[unsafe(no_mangle)]
static SAMPLE_INTERVAL: Global<u64> = Global::new(0);

/// Decides at random whether to sample a block, with a probability of its size over the sample interval.
#[inline(always)]
pub fn is_chosen(size: u64) -> bool {
    // SAFETY: the helper has no conditions.
    let random = u64::from(unsafe { bpf_get_prandom_u32() });
    (random * SAMPLE_INTERVAL.load()) >> 32 < size.max(1)
}

/// Adds a block to the samples. False if the map is full.
#[inline(never)]
pub fn remember(process: &Process, address: u64) -> bool {
    SAMPLES.insert(sample_key(process.books, address), 0, BPF_ANY.into()).is_ok()
}

/// Forgets a block of the heap, and says whether the daemon may know of it.
#[inline(always)]
pub fn release(process: &Process, address: u64) -> bool {
    let was_sampled = process.heap_so_far & heap::SAMPLED != 0 && forget(process, address);
    was_sampled || process.heap_so_far & heap::EXACT != 0
}

/// Removes a block from the samples, and says whether it was one.
#[inline(never)]
pub fn forget(process: &Process, address: u64) -> bool {
    let key = sample_key(process.books, address);
    // Removing takes a lock, and looking doesn't.
    SAMPLES.get_ptr(key).is_some() && SAMPLES.remove(key).is_ok()
}
