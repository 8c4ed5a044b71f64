//! The numbers by which the eBPF programs know the ways to trace a heap.

use memtrace_common::maps::heap;
pub use memtrace_proto::HeapMode;

/// One of [`heap`].
pub fn encode(mode: HeapMode) -> u32 {
    match mode {
        HeapMode::Off => heap::OFF,
        HeapMode::Sampled => heap::SAMPLED,
        HeapMode::Exact => heap::EXACT,
    }
}

/// The reverse of [`encode`].
pub fn decode(code: u32) -> HeapMode {
    match code {
        heap::EXACT => HeapMode::Exact,
        heap::SAMPLED => HeapMode::Sampled,
        _ => HeapMode::Off,
    }
}
