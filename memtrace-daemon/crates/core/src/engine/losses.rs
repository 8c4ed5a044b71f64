//! Counting the events that never reached the books.

use hashbrown::HashMap;
use memtrace_common::maps::Losses;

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
    /// Records that belonged to no image that we know.
    pub strays: u64,
    /// Events that the kernel has kept from the programs.
    pub skipped: u64,
    /// When some of those were last counted, and how many.
    pub last_skipped: Option<(u64, u64)>,
}

impl LossCounts {
    pub fn total(&self) -> u64 {
        self.dropped + self.skipped + self.strays
    }

    pub fn of(&self, image: ImageId) -> Losses {
        self.by_image.get(&image).copied().unwrap_or_default()
    }

    /// The same for an image that has ended. The kernel can forget them.
    pub fn take(&mut self, image: ImageId, effects: &mut Effects) -> Losses {
        self.by_image
            .remove(&image)
            .inspect(|_| effects.update(MapUpdate::ForgetLosses(image)))
            .unwrap_or_default()
    }

    /// The skipped events that may be of an image whose start was still on its way to us when they were counted.
    pub fn skipped_since(&self, started: u64) -> u64 {
        self.last_skipped.filter(|&(counted, _)| started < counted).map_or(0, |(_, runs)| runs)
    }
}
