//! The daemon's own memory.

use std::sync::atomic::{AtomicI32, Ordering};

use procfs::process::Process;

/// Its private pages, in bytes. The rings are not among them.
pub fn used() -> u64 {
    Process::myself().and_then(|daemon| daemon.status()).ok().and_then(|status| status.rssanon).unwrap_or(0)
        << 10
}

/// The most freed memory that glibc keeps at the top of each thread's arena. Blocks of up to half that size come from
/// an arena, whose pages are reused. Each batch of records would otherwise fault in new ones.
static TRIM_THRESHOLD: AtomicI32 = AtomicI32::new(MOST_KEPT);

/// The highest that threshold is set, and its part of `--max-memory`.
const MOST_KEPT: i32 = 32 << 20;
const KEPT_SHARE: u64 = 64;

/// Freeing a block of this size makes glibc compare the top of its arena with the threshold.
const LARGE_BLOCK: usize = 128 << 10;

fn set_option(option: i32, value: i32) {
    // SAFETY: it has no conditions.
    unsafe { libc::mallopt(option, value) };
}

/// To be called at the start. Once [`trim_own_arena`] has run, glibc no longer adapts these by itself.
pub fn set_thresholds(max_memory: u64) {
    let kept = (max_memory / KEPT_SHARE).min(MOST_KEPT as u64) as i32;
    TRIM_THRESHOLD.store(kept, Ordering::Relaxed);
    set_option(libc::M_MMAP_THRESHOLD, kept / 2);
    set_option(libc::M_TRIM_THRESHOLD, kept);
}

/// Gives back the free top of this thread's arena, which [`trim`] can't reach. Each of the pool's threads would keep its own.
pub fn trim_own_arena() {
    set_option(libc::M_TRIM_THRESHOLD, 2 * LARGE_BLOCK as i32);
    drop(std::hint::black_box(Vec::<u8>::with_capacity(LARGE_BLOCK)));
    set_option(libc::M_TRIM_THRESHOLD, TRIM_THRESHOLD.load(Ordering::Relaxed));
}

/// Gives freed pages back to the system. glibc would keep most of them.
pub fn trim() {
    // SAFETY: it has no conditions.
    unsafe { libc::malloc_trim(0) };
}
