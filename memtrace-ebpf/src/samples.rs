//! Choosing the blocks of a sampled heap, and remembering them, so that the free of any other sends nothing.

use aya_ebpf::{
    Global,
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    helpers::bpf_get_prandom_u32,
    macros::{map, raw_tracepoint},
    maps::HashMap,
    programs::RawTracePointContext,
};
use memtrace_common::{
    maps::{MAX_SAMPLES, Process, heap, sample_key},
    recorder::sample_counter,
};

use crate::recorder;

/// The live sampled blocks, by [`sample_key`]. When an image ends, the daemon removes those that it has not freed.
#[map]
static SAMPLES: HashMap<u64, u8> = HashMap::with_max_entries(MAX_SAMPLES, BPF_F_NO_PREALLOC);

/// A counter that wrapped would hide other processes' frees. Only chosen addresses can fill one.
const MAX_PER_COUNTER: u8 = 128;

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
    let key = sample_key(process.books, address);
    let counter = sample_counter(process.books, address);
    let is_crowded = (recorder::counter(counter / 8) >> (counter % 8 * 8)) as u8 >= MAX_PER_COUNTER;
    if is_crowded || SAMPLES.insert(key, 0, BPF_NOEXIST.into()).is_err() {
        return SAMPLES.get_ptr(key).is_some();
    }
    count(process.books, address, 1);
    true
}

/// Changes the block's counter, which recorders read.
#[inline(always)]
fn count(books: u64, address: u64, change: i64) {
    let counter = sample_counter(books, address);
    recorder::add_to_counter(counter / 8, (change << (counter % 8 * 8)) as u64);
}

/// Forgets a block of the heap, and says whether the daemon may know of it.
#[inline(always)]
pub fn release(process: &Process, address: u64) -> bool {
    let was_sampled = process.heap_so_far & heap::SAMPLED != 0 && forget(process.books, address);
    was_sampled || process.heap_so_far & heap::EXACT != 0
}

/// Removes a block from the samples, and says whether it was one.
#[inline(never)]
pub fn forget(books: u64, address: u64) -> bool {
    let key = sample_key(books, address);
    // Removing takes a lock, and looking doesn't.
    let was_sampled = SAMPLES.get_ptr(key).is_some() && SAMPLES.remove(key).is_ok();
    if was_sampled {
        count(books, address, -1);
    }
    was_sampled
}

/// Not attached: the daemon runs it for a sample whose free no longer matters, since only programs can write the counters.
#[raw_tracepoint]
fn forget_sample(context: RawTracePointContext) -> u32 {
    forget(context.arg(0), context.arg(1)).into()
}
