//! Which of a domain's stacks are large enough to have [samples](super::samples), within a bound on their number.

use super::{
    Figures,
    moments::{Level, Moment, Moments},
    samples::{LIST_COST, Sample, Samples},
};
use crate::ledger::Counters;

/// How many samples a domain may have, of 56 bytes each. Beyond that, fewer stacks count as large.
const MAX_SAMPLES: usize = 32 << 10;
const FIRST_LARGE_BYTES: u64 = 16 << 10;
/// A stack is also large once it has allocated this many times as much.
const ALLOCATED_RATIO: u64 = 64;

/// Decides which of a domain's stacks have samples.
pub struct Sampler {
    /// A stack is large once it holds this much.
    large_bytes: u64,
    count: usize,
}

impl Default for Sampler {
    fn default() -> Self {
        Self { large_bytes: FIRST_LARGE_BYTES, count: 0 }
    }
}

impl Sampler {
    /// Call it before a change of a stack that `grows` by so many bytes.
    #[inline(always)]
    pub fn before_change(&mut self, figures: &mut Figures, grows: u64, moments: &Moments) {
        let Counters { live, allocated, .. } = &figures.counters;
        match &mut figures.samples {
            Some(samples) if samples.serial == moments.serial() => {}
            Some(samples) => self.save(samples, (&figures.counters).into(), moments),
            None if self.is_large(live.bytes.saturating_add(grows), allocated.bytes) => {
                self.begin(figures, moments)
            }
            None => {}
        }
    }

    #[inline(always)]
    fn is_large(&self, live: u64, allocated: u64) -> bool {
        live.max(allocated / ALLOCATED_RATIO) >= self.large_bytes
    }

    #[cold]
    fn begin(&mut self, figures: &mut Figures, moments: &Moments) {
        let small = Sample { serial: moments.settled_serial(), level: (&figures.counters).into() };
        figures.samples = Some(Box::new(Samples { earlier: vec![small], serial: moments.serial() }));
        self.count += 1 + LIST_COST;
    }

    #[inline]
    fn save(&mut self, samples: &mut Samples, level: Level, moments: &Moments) {
        let sample = Sample { serial: std::mem::replace(&mut samples.serial, moments.serial()), level };
        match samples.earlier.last_mut() {
            // It was saved for a peak of the open slice, and there has been a higher one since.
            Some(last) if last.serial > moments.settled_serial() => *last = sample,
            _ => {
                samples.earlier.push(sample);
                self.count += 1;
            }
        }
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.count > MAX_SAMPLES
    }

    /// Drops the samples of moments that are gone, and if need be all those of the smaller stacks.
    #[cold]
    pub fn thin<'a>(&mut self, stacks: impl Iterator<Item = &'a mut Figures>, moments: &[Moment]) {
        let mut large = Vec::from_iter(stacks.filter(|it| it.samples.is_some()));
        for samples in large.iter_mut().filter_map(|it| it.samples.as_mut()) {
            let needed = samples.by_moment(moments, Level::default()).map(|(_, sample)| sample);
            samples.earlier = needed.filter(|it| it.serial != samples.serial).collect();
        }
        loop {
            let lists = large.iter().filter_map(|it| it.samples.as_ref());
            self.count = lists.map(|it| it.earlier.len() + LIST_COST).sum();
            if self.count <= MAX_SAMPLES * 3 / 4 {
                return;
            }
            self.large_bytes = self.large_bytes.saturating_mul(2);
            for Figures { samples, counters, timeline, .. } in large.iter_mut().map(|it| &mut **it) {
                let most = timeline.points().iter().map(|it| it.max).max().unwrap_or(0);
                samples.take_if(|_| {
                    self.large_bytes == u64::MAX || !self.is_large(most, counters.allocated.bytes)
                });
            }
        }
    }

    pub fn weight(&self) -> usize {
        self.count * size_of::<Sample>()
    }
}
