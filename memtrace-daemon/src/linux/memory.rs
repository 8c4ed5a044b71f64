//! The daemon's own memory.

use super::process;

/// Its private pages, in bytes. The rings are not among them.
pub fn used() -> u64 {
    process::rss(std::process::id()).map_or(0, |rss| rss.private)
}

/// Gives freed pages back to the system. glibc would keep most of them.
pub fn trim() {
    // SAFETY: it has no conditions.
    unsafe { libc::malloc_trim(0) };
}
