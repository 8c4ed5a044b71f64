//! The daemon's own memory.

use procfs::process::Process;

/// Its private pages, in bytes. The rings are not among them.
pub fn used() -> u64 {
    Process::myself().and_then(|daemon| daemon.status()).ok().and_then(|status| status.rssanon).unwrap_or(0)
        << 10
}

/// Smaller blocks come from an arena, whose pages are reused. A batch of records would otherwise fault in new ones.
const MMAP_THRESHOLD: i32 = 16 << 20;

/// The most freed memory that glibc keeps at the top of each thread's arena.
const TRIM_THRESHOLD: i32 = 2 * MMAP_THRESHOLD;

/// Freeing a block of this size makes glibc compare the top of its arena with the threshold.
const LARGE_BLOCK: usize = 128 << 10;

fn set_option(option: i32, value: i32) {
    // SAFETY: it has no conditions.
    unsafe { libc::mallopt(option, value) };
}

/// To be called at the start. Once [`trim_own_arena`] has run, glibc no longer adapts these by itself.
pub fn set_thresholds() {
    set_option(libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD);
    set_option(libc::M_TRIM_THRESHOLD, TRIM_THRESHOLD);
}

/// Gives back the free top of this thread's arena, which [`trim`] can't reach. Each of the pool's threads would keep its own.
pub fn trim_own_arena() {
    set_option(libc::M_TRIM_THRESHOLD, 2 * LARGE_BLOCK as i32);
    drop(std::hint::black_box(Vec::<u8>::with_capacity(LARGE_BLOCK)));
    set_option(libc::M_TRIM_THRESHOLD, TRIM_THRESHOLD);
}

/// Gives freed pages back to the system. glibc would keep most of them.
pub fn trim() {
    // SAFETY: it has no conditions.
    unsafe { libc::malloc_trim(0) };
}
