//! How an image's heap has been traced over time.

use crate::HeapMode;

/// The modes that have gone into the figures of a heap, and when it was turned on and off.
#[derive(Clone, Copy, Debug, Default)]
pub struct HeapHistory {
    /// Whether the heap has figures.
    pub was_traced: bool,
    /// Whether any of them come from samples, and so are estimates.
    pub was_sampled: bool,
    /// Whether the process's recorder has connected.
    pub has_recorder: bool,
    /// Whether Python's small objects are among them.
    pub has_objects: bool,
    /// When it was last turned on as the process ran.
    pub started: Option<u64>,
    /// When it was turned off, if it still is.
    pub stopped: Option<u64>,
}

impl HeapHistory {
    pub(crate) fn add_recorder(&mut self, with_objects: bool) {
        self.has_recorder = true;
        self.has_objects |= with_objects;
    }

    pub(super) fn add(&mut self, mode: HeapMode) {
        self.was_traced |= mode.is_on();
        self.was_sampled |= mode == HeapMode::Sampled;
    }
}
