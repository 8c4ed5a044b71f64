//! The daemon's own memory.

use super::process;

/// Its private pages, in bytes. The rings are not among them.
pub fn used() -> u64 {
    process::rss(std::process::id()).map_or(0, |rss| rss.private)
}

/// The most freed memory that glibc keeps at the top of each thread's arena, where [`trim`] can't reach it.
const MAX_KEPT: i32 = 4 << 20;

/// Left to itself, glibc raises its thresholds until each of the pool's threads can keep 64 MiB that it has freed.
pub fn limit_what_is_kept() {
    // SAFETY: they have no conditions.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, MAX_KEPT);
        libc::mallopt(libc::M_MMAP_THRESHOLD, MAX_KEPT);
    }
}

/// Gives freed pages back to the system. glibc would keep most of them.
pub fn trim() {
    // SAFETY: it has no conditions.
    unsafe { libc::malloc_trim(0) };
}
