//! Telling the gaps that the user chose from those that need a warning.

use memtrace_proto::{Gap, Process};

/// Whether the gap only states an option that the user chose.
pub fn is_choice(gap: &Gap) -> bool {
    // A heap that was turned off later has the same kind of gap. Its figures are stale, which needs the mark.
    gap.kind == "heap_off" && gap.detail.ends_with("(--heap off)")
}

/// Whether the process has a gap that the user didn't choose, and so gets a `!`.
pub fn is_marked(process: &Process) -> bool {
    process.gaps.iter().any(|gap| !is_choice(gap))
}
