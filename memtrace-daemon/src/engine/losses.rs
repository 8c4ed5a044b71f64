//! Reading how many events the kernel has dropped or skipped.

use memtrace_core::{ImageId, event::Event};

use crate::bpf::{Maps, Skips};

pub struct LossWatch {
    skips: Skips,
    /// How many events had been dropped at the last look.
    dropped: u64,
}

impl LossWatch {
    pub fn new(skips: Skips) -> Self {
        Self { skips, dropped: 0 }
    }

    /// What the engine has to be told before the next batch of records.
    pub fn news(&mut self, maps: &Maps) -> impl Iterator<Item = Event> + use<> {
        let skipped = Some(self.skips.count_new(maps)).filter(|&runs| runs > 0).map(Event::SkippedRuns);
        let total = maps.lost();
        let by_image = || maps.losses().into_iter().map(|(image, losses)| (ImageId(image), losses)).collect();
        let has_changed = std::mem::replace(&mut self.dropped, total) != total;
        skipped.into_iter().chain(has_changed.then(|| Event::Losses { total, by_image: by_image() }))
    }
}
