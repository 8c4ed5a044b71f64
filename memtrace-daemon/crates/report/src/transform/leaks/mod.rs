//! Finding the lines whose memory keeps growing.
//!
//! | File | Job |
//! | --- | --- |
//! | `trend/` | The shape and rate of one timeline |
//! | `usage.rs` | The same for a usage, over the time for which its domain was traced |
//! | `evidence.rs` | Whether a stack holds its bytes, or only extended an allocator's arena |
//! | `lines.rs` | Which stacks are of one line |
//! | `growth.rs` | The growth of one line in one domain of one process, and what is at stake |
//! | `search.rs` | All that grows in one process |
//! | `suspect.rs` | One entry for each cause, over domains and processes, and their ranking |

mod evidence;
mod growth;
mod lines;
mod search;
mod suspect;
mod trend;
mod usage;

use memtrace_proto::{Process, Snapshot};

pub(crate) use self::{
    evidence::is_python_arena,
    growth::Growth,
    lines::Lines,
    suspect::{Suspect, suspects},
    usage::{MIN_GROWTH_NS, MIN_TRACED_NS, domain_span},
};
pub use self::{
    trend::{Ending, Shape, Trend},
    usage::trend,
};
use crate::model::process::traced_span;

/// What keeps growing in a snapshot. [`text::write_leaks`](crate::text::write_leaks) and
/// [`json::write_leaks`](crate::json::write_leaks) show it.
pub struct Leaks<'a> {
    pub(crate) snapshot: &'a Snapshot,
    /// Those with the most at stake first.
    pub(crate) growing: Vec<Suspect>,
    /// The lasting steps, the largest first.
    pub(crate) steps: Vec<Suspect>,
}

impl Leaks<'_> {
    /// Whether none of the process's domains was traced for long enough to be judged.
    pub(crate) fn is_too_brief(&self, process: &Process) -> bool {
        let durations =
            process.domains.iter().map(|it| domain_span(self.snapshot, process, it).duration_ns());
        durations.max().unwrap_or(traced_span(self.snapshot, process).duration_ns()) < MIN_TRACED_NS
    }
}
