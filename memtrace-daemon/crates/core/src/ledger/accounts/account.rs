//! One stack's account. Most stacks allocate once or twice, so an account that is not in use is packed into a few bytes.

use super::{
    moments::{Level, Moment},
    samples::Samples,
};
use crate::ledger::{Amount, Counters, Point, Timeline};

/// How many bytes packed figures may take. That is enough for two or three points of a timeline.
const PACKED_SIZE: usize = 39;

/// About how much memory an account takes at least, with its entry in the index.
pub const ACCOUNT_WEIGHT: usize = size_of::<Account<usize>>() + 10;

/// What one that is not packed takes besides, with a few points in its timeline.
pub const UNPACKED_WEIGHT: usize = size_of::<Figures>() + 144;

/// What is behind a range or a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Backing {
    /// Memory of the process's own.
    Anonymous,
    /// Shared memory.
    Shared,
    /// A file.
    File,
    /// A private copy of a page, made on a write.
    Copied,
}

/// What one stack has done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Figures {
    /// Its bytes and calls.
    pub counters: Counters,
    /// Its live bytes over time.
    pub timeline: Timeline,
    /// The sum of its live bytes' ticks of birth.
    pub(super) births: u128,
    /// The peak that `counters.peak` belongs to. If a later one has passed, it found this stack as it is now.
    pub(super) epoch: u64,
    /// Only a large stack has them, and it is never packed.
    pub(super) samples: Option<Box<Samples>>,
}

impl Figures {
    /// If the stack is large: its figures, each with the index of the first of the statement's `moments` that has them.
    /// It was still small before the first.
    pub fn samples(&self, moments: &[Moment]) -> impl Iterator<Item = (usize, Level)> {
        let all = self.samples.iter().flat_map(|it| it.by_moment(moments, (&self.counters).into()));
        all.map(|(moment, sample)| (moment, sample.level))
    }
}

#[derive(Clone)]
enum Kept {
    Unpacked(Box<Figures>),
    /// Every number of the figures, seven bits to a byte. Nothing is lost.
    Packed([u8; PACKED_SIZE]),
}

/// A stack, and what it has done.
#[derive(Clone)]
pub struct Account<S> {
    /// Whose account it is.
    pub stack: S,
    /// In the domains `mapped` and `resident`, a stack has an account for each backing.
    pub backing: Option<Backing>,
    kept: Kept,
}

impl<S> Account<S> {
    /// Its figures are packed.
    pub(super) fn new(stack: S, backing: Option<Backing>) -> Self {
        Self { stack, backing, kept: Kept::Packed([0; PACKED_SIZE]) }
    }

    /// Its bytes and calls.
    pub fn counters(&self) -> Counters {
        self.counters_and_epoch().0
    }

    pub(super) fn counters_and_epoch(&self) -> (Counters, u64) {
        match &self.kept {
            Kept::Unpacked(figures) => (figures.counters, figures.epoch),
            Kept::Packed(bytes) => Reader(bytes.iter()).counters_and_epoch(),
        }
    }

    /// All its figures. If they are packed, they are read into `spare`.
    pub fn figures<'a>(&'a self, spare: &'a mut Figures) -> &'a Figures {
        match &self.kept {
            Kept::Unpacked(figures) => figures,
            Kept::Packed(bytes) => {
                Reader(bytes.iter()).figures(spare);
                spare
            }
        }
    }

    #[inline]
    pub(super) fn is_packed(&self) -> bool {
        matches!(self.kept, Kept::Packed(_))
    }

    pub(super) fn has_samples(&self) -> bool {
        matches!(&self.kept, Kept::Unpacked(it) if it.samples.is_some())
    }

    /// Its figures, unless they are packed.
    #[inline(always)]
    pub(super) fn unpacked(&mut self) -> Option<&mut Figures> {
        if let Kept::Unpacked(figures) = &mut self.kept { Some(figures) } else { None }
    }

    /// Its figures, to be changed. If they are packed, they are unpacked into the `spare` if there is one.
    pub(super) fn unpack(&mut self, spare: &mut Option<Box<Figures>>) -> &mut Figures {
        if let Kept::Packed(bytes) = &self.kept {
            let mut figures = spare.take().unwrap_or_default();
            Reader(bytes.iter()).figures(&mut figures);
            self.kept = Kept::Unpacked(figures);
        }
        let Kept::Unpacked(figures) = &mut self.kept else { unreachable!("they were just unpacked") };
        figures
    }

    /// Packs its figures if they fit, and then returns the memory that they were in.
    pub(super) fn pack(&mut self) -> Option<Box<Figures>> {
        let Kept::Unpacked(figures) = &self.kept else { return None };
        let packed = Kept::Packed(pack(figures)?);
        if let Kept::Unpacked(figures) = std::mem::replace(&mut self.kept, packed) {
            Some(figures)
        } else {
            None
        }
    }

    /// About how much memory it takes.
    pub(crate) fn weight(&self) -> usize {
        match &self.kept {
            Kept::Unpacked(it) => {
                size_of::<Self>()
                    + size_of::<Figures>()
                    + size_of_val(it.timeline.points())
                    + 32
                    + it.samples.as_ref().map_or(0, |it| it.weight())
            }
            Kept::Packed(_) => size_of::<Self>(),
        }
    }
}

/// `None` if they don't fit.
fn pack(Figures { counters, timeline, births, epoch, samples }: &Figures) -> Option<[u8; PACKED_SIZE]> {
    if samples.is_some() {
        return None;
    }
    let mut packed = [0; PACKED_SIZE];
    let mut free = packed.iter_mut();
    let mut put = |mut number: u64| {
        while number >= 0x80 {
            *free.next()? = number as u8 | 0x80;
            number >>= 7;
        }
        free.next().map(|byte| *byte = number as u8)
    };
    let Counters { live, peak, allocated, temporary, failed } = *counters;
    for Amount { bytes, count } in [live, peak, allocated, temporary] {
        put(bytes)?;
        put(count)?;
    }
    put(failed)?;
    put(*epoch)?;
    put((*births).try_into().ok()?)?;
    put(timeline.doublings().into())?;
    put(timeline.points().len() as u64)?;
    let shift = timeline.interval().trailing_zeros();
    let mut last = 0;
    for point in timeline.points() {
        put((point.start - std::mem::replace(&mut last, point.start)) >> shift)?;
        put(point.max)?;
        put(point.end)?;
    }
    Some(packed)
}

struct Reader<'a>(std::slice::Iter<'a, u8>);

impl Reader<'_> {
    #[inline]
    fn number(&mut self) -> u64 {
        let mut number = 0;
        for (shift, byte) in (0..).step_by(7).zip(&mut self.0) {
            number |= u64::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                break;
            }
        }
        number
    }

    fn counters_and_epoch(&mut self) -> (Counters, u64) {
        let [live, peak, allocated, temporary] =
            [(); 4].map(|()| Amount { bytes: self.number(), count: self.number() });
        (Counters { live, peak, allocated, temporary, failed: self.number() }, self.number())
    }

    fn figures(mut self, figures: &mut Figures) {
        (figures.counters, figures.epoch) = self.counters_and_epoch();
        figures.births = self.number().into();
        figures.samples = None;
        figures.timeline.clear(self.number() as u32);
        let shift = figures.timeline.interval().trailing_zeros();
        let mut start = 0;
        for _ in 0..self.number() {
            start += self.number() << shift;
            figures.timeline.push(Point { start, max: self.number(), end: self.number() });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_come_back_as_they_were_packed_and_stay_unpacked_once_they_do_not_fit() {
        let mut account = Account::new((), None);
        let mut expected = Figures::default();
        let mut packed = Vec::new();
        for step in 1..=6 {
            for figures in [account.unpack(&mut None), &mut expected] {
                figures.counters.live = Amount { bytes: 100 * step, count: step };
                figures.counters.failed = step;
                figures.births = u128::from(step) << 14;
                figures.epoch = 5000 * step;
                figures.timeline.record((1 << 45) + (step << 22), 100 * step, 32);
            }
            packed.push(account.pack().is_some());
            assert_eq!(*account.figures(&mut Figures::default()), expected);
            assert_eq!(account.counters(), expected.counters);
        }
        assert_eq!(packed, [true, true, true, true, false, false]);
    }
}
