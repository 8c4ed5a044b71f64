//! A copy of the books, from which a snapshot is made.

use std::sync::Arc;

use super::{Folded, Summary};

/// The books at one moment. Their frames have no names yet.
pub struct Capture {
    pub time: u64,
    pub lost_events: u64,
    pub images: Vec<Arc<Summary>>,
    pub folded: Folded,
}
