//! A copy of the books, from which a snapshot is made.

use std::sync::Arc;

use super::{Folded, Summary};

/// The books at one moment. Their frames have no names yet.
pub struct Capture {
    /// When it was taken.
    pub time: u64,
    /// See [`Counts::lost_events`](crate::engine::Counts::lost_events).
    pub lost_events: u64,
    /// The ended images that are kept, and then the running ones.
    pub images: Vec<Arc<Summary>>,
    /// The totals of the other ended ones. Empty unless every process was asked for.
    pub folded: Folded,
}
