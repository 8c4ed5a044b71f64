//! What a process's resident set consists of, and the stacks that pin its heap's free pages.

use memtrace_proto::{Detail, Footprint, Snapshot, detail::Kind, footprint::Bound};
use serde_json::{Value, json};

use super::stacks::Table;
use crate::model::noise::NOTABLE_PINNED;

/// The most pinning stacks that are shown for one process.
const MAX_PINS: usize = 5;

pub fn footprint(it: &Footprint) -> Value {
    json!({
        "rss": it.rss_bytes,
        "pss": it.pss_bytes,
        "heapLive": it.heap_live_bytes,
        "heapUntouched": it.heap_untouched_bytes,
        "heapUntouchedBound": bound_name(it.heap_untouched_bound()),
        "allocatorUnused": it.allocator_unused_bytes,
        "allocatorUnusedBound": bound_name(it.allocator_unused_bound()),
        "pinned": it.pinned_bytes.filter(|&size| size >= NOTABLE_PINNED),
        "otherPrivate": it.other_private_bytes,
        "inherited": it.inherited_bytes,
        "shared": it.shared_bytes,
        "file": it.file_bytes,
        "unexplained": it.unexplained_bytes,
        "swapped": it.swapped_bytes,
    })
}

fn bound_name(bound: Bound) -> &'static str {
    match bound {
        Bound::Estimate => "estimate",
        Bound::AtLeast | Bound::Unspecified => "atLeast",
        Bound::AtMost => "atMost",
        Bound::Unknown => "unknown",
    }
}

/// The largest pins of each process.
pub fn largest_pins(snapshot: &Snapshot) -> impl Iterator<Item = &Detail> {
    let of_processes = snapshot.details.chunk_by(|a, b| a.process == b.process);
    let is_notable = |it: &&Detail| it.kind() == Kind::Pin && it.size >= NOTABLE_PINNED;
    of_processes.flat_map(move |details| details.iter().filter(is_notable).take(MAX_PINS))
}

pub fn pins(snapshot: &Snapshot, table: &Table) -> Vec<Value> {
    let describe = |pin: &Detail| {
        json!({
            "process": pin.process,
            "size": pin.size,
            "live": pin.requested_size,
            "blocks": pin.count,
            "stack": pin.stack.map(|stack| table.index_of(stack)),
        })
    };
    largest_pins(snapshot).map(describe).collect()
}
