//! The moments of a domain's past at which its books are kept exactly.
//!
//! Time is cut into slices. One ends with its interval, or once the live bytes are a step away from where it began.
//! Each leaves two moments: its peak and its end. So a spike that is higher than a step has its rise, its top and its fall,
//! however long the trace is. Intervals and steps grow to keep the moments few.

use crate::ledger::{Amount, Counters};

const MAX_MOMENTS: usize = 1024;
/// How many intervals cover the trace, at most. A domain that has never held `LARGE_BYTES` gets a quarter of that.
const MAX_INTERVALS: u64 = 128;
const LARGE_BYTES: u64 = 16 << 20;
/// About a millisecond.
const FIRST_INTERVAL: u64 = 1 << 20;
const FIRST_STEP: u64 = 64 << 10;
/// A step is at least the peak over this.
const STEPS_IN_PEAK: u64 = 256;

/// The figures of a stack or a domain at one time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Level {
    /// As in [`Counters`].
    pub live: Amount,
    /// As in [`Counters`].
    pub allocated: Amount,
    /// As in [`Counters`].
    pub temporary: Amount,
}

impl From<&Counters> for Level {
    #[inline]
    fn from(&Counters { live, allocated, temporary, .. }: &Counters) -> Self {
        Self { live, allocated, temporary }
    }
}

/// A time between two changes of a domain.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// The time of the change before it.
    pub from: u64,
    /// The time of the change after it; `None` for the present.
    pub until: Option<u64>,
    /// The domain's figures.
    pub total: Level,
    /// No fewer bytes were live since the moment before.
    pub low: u64,
    /// And no more.
    pub high: u64,
    /// It follows every change of this serial number or a lower one.
    pub(super) serial: u64,
}

impl Moment {
    fn bytes(&self) -> u64 {
        self.total.live.bytes
    }
}

#[derive(Clone)]
pub struct Moments {
    kept: Vec<Moment>,
    /// The highest moment of the open slice, if the bytes have fallen since.
    peak: Option<Moment>,
    /// That of the changes from now on. It grows with each moment.
    serial: u64,
    interval: u64,
    step: u64,
    /// The time of the first change, and of the latest.
    first_change: Option<u64>,
    last_change: u64,
    /// The open slice ends with a change from this time on, or one that takes the bytes a step away from `base`.
    deadline: u64,
    base: u64,
    /// The fewest bytes in the open slice, and the most that they have fallen from.
    low: u64,
    high: u64,
}

impl Default for Moments {
    fn default() -> Self {
        Self {
            kept: Vec::new(),
            peak: None,
            serial: 1,
            interval: FIRST_INTERVAL,
            step: FIRST_STEP,
            first_change: None,
            last_change: 0,
            deadline: 0,
            base: 0,
            low: 0,
            high: 0,
        }
    }
}

impl Moments {
    /// Call it before each change, with the figures until then and the bytes that will be live after it.
    #[inline(always)]
    pub fn before_change(&mut self, time: u64, total: &Counters, after: u64) {
        let time = time.max(self.last_change);
        let bytes = total.live.bytes;
        if time >= self.deadline || after.abs_diff(self.base) > self.step {
            self.next_slice(time, total, after);
        } else if bytes > self.high && after < bytes {
            self.high = bytes;
            self.peak = Some(self.moment(Some(time), total));
            self.serial += 1;
        }
        self.low = self.low.min(after);
        self.last_change = time;
    }

    #[inline]
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// The serial number of the last moment before the open slice.
    #[inline]
    pub fn settled_serial(&self) -> u64 {
        self.kept.last().map_or(0, |it| it.serial)
    }

    /// The length of the intervals in which there is a moment if anything has changed.
    pub fn interval(&self) -> u64 {
        self.interval
    }

    /// Every moment, and then the present.
    pub fn list(&self, total: &Counters) -> Vec<Moment> {
        let present = self.first_change.map(|_| self.moment(None, total));
        let peak = self.peak.zip(present).map(|(peak, it)| Moment { low: it.low, high: it.high, ..peak });
        self.kept.iter().copied().chain(peak).chain(present).collect()
    }

    pub fn weight(&self) -> usize {
        self.kept.capacity() * size_of::<Moment>()
    }

    #[inline]
    fn moment(&self, until: Option<u64>, total: &Counters) -> Moment {
        let high = self.high.max(total.live.bytes);
        Moment {
            from: self.last_change,
            until,
            total: total.into(),
            low: self.low,
            high,
            serial: self.serial,
        }
    }

    #[cold]
    fn next_slice(&mut self, time: u64, total: &Counters, after: u64) {
        if self.first_change.is_some() {
            let end = self.moment(Some(time), total);
            keep(&mut self.kept, self.peak.take(), end);
            self.serial += 1;
        }
        let traced = time - *self.first_change.get_or_insert(time);
        let intervals = if total.peak.bytes < LARGE_BYTES { MAX_INTERVALS / 4 } else { MAX_INTERVALS };
        self.step = self.step.max(total.peak.bytes / STEPS_IN_PEAK);
        if traced / self.interval >= intervals {
            self.interval = (traced / intervals + 1).next_power_of_two();
            self.thin();
        }
        if self.kept.len() >= MAX_MOMENTS - 2 {
            while self.kept.len() > MAX_MOMENTS * 7 / 8 {
                self.step = self.step.saturating_add(self.step / 4);
                self.thin();
            }
        }
        self.base = total.live.bytes;
        self.low = after;
        self.high = self.base;
        // A jump is a slice of its own, so that the moment after it is kept.
        let is_jump = after.abs_diff(self.base) > self.step;
        self.deadline = if is_jump { 0 } else { (time | (self.interval - 1)).saturating_add(1) };
        if is_jump {
            self.high = after;
        }
    }

    /// Leaves what the present interval and step would have kept.
    fn thin(&mut self) {
        let old = std::mem::take(&mut self.kept);
        let mut base = 0;
        let mut first = 0;
        for (at, &end) in old.iter().enumerate() {
            let is_far = |it: &Moment| it.bytes().abs_diff(base) > self.step;
            let is_later = |it: &Moment| it.from / self.interval != end.from / self.interval;
            if !is_far(&end) && old.get(at + 1).is_some_and(|next| !is_far(next) && !is_later(next)) {
                continue;
            }
            let slice = &old[first..=at];
            let low = slice.iter().fold(u64::MAX, |low, it| low.min(it.low));
            let high = slice.iter().fold(0, |high, it| high.max(it.high));
            let peak = slice.iter().copied().max_by_key(Moment::bytes).filter(|it| it.bytes() > base);
            keep(&mut self.kept, peak, Moment { low, high, ..end });
            base = end.bytes();
            first = at + 1;
        }
    }
}

/// Keeps the moments of one slice.
fn keep(kept: &mut Vec<Moment>, peak: Option<Moment>, end: Moment) {
    let peak = peak.filter(|it| it.bytes() > end.bytes());
    kept.extend(peak.map(|it| Moment { low: end.low, high: end.high, ..it }));
    kept.push(end);
}
