//! Work that other threads have done on the engine's, and when it may run.
//!
//! A job travels through the drain, behind the records that were sent before it. Some of those may then be parked. A job
//! that reads the books waits for them. One that tells of a change must not, since other images' later records go on.

use memtrace_core::{TreeId, engine::Engine};

use super::Descriptors;

/// Whose earlier records must be in the books before a job runs.
#[derive(Clone, Copy)]
pub enum Wait {
    /// Only those that are not parked.
    Nothing,
    /// Those of one tree, so that a file which has stalled in another doesn't hold it up.
    Tree(TreeId),
    AllTrees,
    /// Those of all trees, but for no longer than this many nanoseconds.
    AtMost(u64),
}

pub type Work = Box<dyn FnOnce(&mut Engine, &mut Descriptors) + Send>;

pub struct Job {
    pub wait: Wait,
    /// When it was posted.
    pub time: u64,
    pub work: Work,
}

impl Job {
    pub fn is_due(&self, engine: &Engine, now: u64) -> bool {
        let has_caught_up = |tree| engine.parked_since(tree).is_none_or(|since| since > self.time);
        match self.wait {
            Wait::Nothing => true,
            Wait::Tree(tree) => has_caught_up(Some(tree)),
            Wait::AllTrees => has_caught_up(None),
            Wait::AtMost(patience) => has_caught_up(None) || now >= self.time + patience,
        }
    }
}
