//! Counting the events that never reached the books.

use hashbrown::HashMap;
use memtrace_common::maps::{Loss, Losses};

use crate::{
    ImageId,
    effect::{Effects, MapUpdate},
};

#[derive(Default)]
pub struct LossCounts {
    /// Events that the eBPF programs have dropped.
    pub dropped: u64,
    /// The same for each image.
    pub by_image: HashMap<ImageId, Losses>,
    /// Events that recorders have dropped: in all, and for each running image.
    by_recorders: (u64, HashMap<ImageId, u64>),
    /// Records that belonged to no image that we know.
    pub strays: u64,
    /// Events that the kernel has kept from the programs.
    pub skipped: u64,
    /// When some of those were last counted, and how many.
    pub last_skipped: Option<(u64, u64)>,
}

impl LossCounts {
    pub fn total(&self) -> u64 {
        self.dropped + self.skipped + self.strays + self.by_recorders.0
    }

    /// The process can claim any count, so there is a limit that keeps the sums from overflowing.
    pub fn add_recorders(&mut self, image: ImageId, count: u64) {
        const MOST: u64 = 1 << 40;
        let (total, by_image) = &mut self.by_recorders;
        let own = by_image.entry(image).or_default();
        let count = count.min(MOST - *own);
        *own += count;
        *total = (*total + count).min(MOST << 20);
    }

    pub fn of(&self, image: ImageId) -> Losses {
        let mut losses = self.by_image.get(&image).copied().unwrap_or_default();
        losses[Loss::RecorderFull as usize] = self.by_recorders.1.get(&image).copied().unwrap_or(0);
        losses
    }

    /// The same for an image that has ended. The kernel can forget them.
    pub fn take(&mut self, image: ImageId, effects: &mut Effects) -> Losses {
        let losses = self.of(image);
        self.by_recorders.1.remove(&image);
        if self.by_image.remove(&image).is_some() {
            effects.update(MapUpdate::ForgetLosses(image));
        }
        losses
    }

    /// The skipped events that may be of an image whose start was still on its way to us when they were counted.
    pub fn skipped_since(&self, started: u64) -> u64 {
        self.last_skipped.filter(|&(counted, _)| started < counted).map_or(0, |(_, runs)| runs)
    }
}
