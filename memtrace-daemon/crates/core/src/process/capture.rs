//! A copy of the books, from which a snapshot is made.

use std::sync::Arc;

use super::{Folded, Summary};
use crate::{
    ledger::MergePlan,
    stack::{Merger, StackStore, limit_that_halves},
};

/// About what an account takes in a snapshot with flat stacks, besides the indexes of its frames.
const FLAT_WEIGHT: usize = 512;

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

impl Capture {
    /// Merges the smallest stacks until a snapshot with flat stacks takes about `room` bytes at most, or no more can be
    /// merged. The books themselves keep theirs.
    pub fn fit_flat(&mut self, room: usize) {
        let mut stacks = StackStore::default();
        let mut last = usize::MAX;
        loop {
            let accounts = self.images.iter().flat_map(|image| image.accounts());
            let weight =
                accounts.map(|it| FLAT_WEIGHT + 4 * (it.stack.depth() + it.stack.python.len())).sum();
            if weight <= room || weight >= std::mem::replace(&mut last, weight) {
                return;
            }
            let counts = self.images.iter().flat_map(|image| image.account_counts());
            let mut plan = Merger { limit: limit_that_halves(counts.collect()), stacks: &mut stacks };
            for image in &mut self.images {
                if image.account_counts().any(|count| plan.applies_to(count)) {
                    Arc::make_mut(image).merge(&mut plan);
                }
            }
        }
    }
}
