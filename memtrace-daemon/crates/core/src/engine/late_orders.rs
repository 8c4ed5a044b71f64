//! The follower's orders for images whose start is still parked.
//!
//! An order can't wait for parked records, or the other images would go on without it. So it is carried out at once,
//! and remembered for the images that those records will start.

use hashbrown::{HashMap, HashSet};

use crate::{
    HeapMode, ImageId, TreeId,
    process::{Gap, Identity},
};

/// The kernel has given some processes another tree or mode.
struct Reassignment {
    pids: HashSet<u32>,
    to: (TreeId, HeapMode),
    time: u64,
}

#[derive(Default)]
pub struct LateOrders {
    gaps: HashMap<ImageId, Vec<Gap>>,
    /// Oldest first.
    reassignments: Vec<Reassignment>,
}

impl LateOrders {
    pub fn add_gap(&mut self, image: ImageId, gap: Gap) {
        self.gaps.entry(image).or_default().push(gap);
    }

    pub fn take_gaps(&mut self, image: ImageId) -> Vec<Gap> {
        self.gaps.remove(&image).unwrap_or_default()
    }

    pub fn add_reassignment(&mut self, pids: HashSet<u32>, to: (TreeId, HeapMode), time: u64) {
        self.reassignments.push(Reassignment { pids, to, time });
    }

    /// The trees and modes that an image has been given since it started, in order.
    pub fn reassignments_of(&self, image: &Identity) -> Vec<(TreeId, HeapMode)> {
        let since =
            self.reassignments.iter().filter(|it| image.started <= it.time && it.pids.contains(&image.pid));
        since.map(|it| it.to).collect()
    }

    /// Forgets what the books have passed. `is_parked` says whether an image's records still are.
    pub fn sweep(&mut self, complete_until: u64, is_parked: impl Fn(ImageId) -> bool) {
        self.gaps.retain(|&image, _| is_parked(image));
        self.reassignments.retain(|it| it.time >= complete_until);
    }
}
