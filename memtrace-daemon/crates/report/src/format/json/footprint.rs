//! What a process's resident set consists of.

use memtrace_proto::{self as proto, footprint::Bound};
use serde::Serialize;

#[derive(Serialize)]
pub struct Footprint {
    rss_bytes: u64,
    pss_bytes: Option<u64>,
    heap_live_bytes: Option<u64>,
    heap_untouched_bytes: u64,
    heap_untouched_bound: &'static str,
    allocator_unused_bytes: u64,
    allocator_unused_bound: &'static str,
    pinned_bytes: Option<u64>,
    other_private_bytes: u64,
    inherited_bytes: u64,
    private_at_fork_bytes: u64,
    shared_bytes: u64,
    file_bytes: u64,
    unexplained_bytes: i64,
    swapped_bytes: Option<u64>,
}

fn bound_name(bound: Bound) -> &'static str {
    match bound {
        Bound::Estimate => "estimate",
        Bound::AtLeast | Bound::Unspecified => "at_least",
        Bound::AtMost => "at_most",
        Bound::Unknown => "unknown",
    }
}

impl From<proto::Footprint> for Footprint {
    fn from(it: proto::Footprint) -> Self {
        Self {
            rss_bytes: it.rss_bytes,
            pss_bytes: it.pss_bytes,
            heap_live_bytes: it.heap_live_bytes,
            heap_untouched_bytes: it.heap_untouched_bytes,
            heap_untouched_bound: bound_name(it.heap_untouched_bound()),
            allocator_unused_bytes: it.allocator_unused_bytes,
            allocator_unused_bound: bound_name(it.allocator_unused_bound()),
            pinned_bytes: it.pinned_bytes,
            other_private_bytes: it.other_private_bytes,
            inherited_bytes: it.inherited_bytes,
            private_at_fork_bytes: it.private_at_fork_bytes,
            shared_bytes: it.shared_bytes,
            file_bytes: it.file_bytes,
            unexplained_bytes: it.unexplained_bytes,
            swapped_bytes: it.swapped_bytes,
        }
    }
}
