//! The figures of the large stacks at each of their domain's [moments](super::moments).
//!
//! A stack saves its figures as it changes, and only if a moment has passed since its last change. So a moment costs
//! nothing for the stacks that are quiet.

use super::moments::{Level, Moment};

/// What a stack's list of samples takes by itself, counted in samples.
pub(super) const LIST_COST: usize = 4;

/// A stack's figures from one change until its next sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sample {
    pub(super) serial: u64,
    pub(super) level: Level,
}

/// The past of one large stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Samples {
    pub(super) earlier: Vec<Sample>,
    /// That of its last change.
    pub(super) serial: u64,
}

impl Samples {
    /// Each sample that some moment has, with the index of the first such moment.
    pub(super) fn by_moment(
        &self,
        moments: &[Moment],
        present: Level,
    ) -> impl Iterator<Item = (usize, Sample)> {
        let all = self.earlier.iter().copied().chain([Sample { serial: self.serial, level: present }]);
        let mut all = all.map(|it| (moments.partition_point(|at| at.serial < it.serial), it)).peekable();
        std::iter::from_fn(move || {
            let mut last = all.next()?;
            while let Some(later) = all.next_if(|it| it.0 == last.0) {
                last = later;
            }
            Some(last)
        })
    }

    pub fn weight(&self) -> usize {
        (self.earlier.len() + LIST_COST) * size_of::<Sample>()
    }
}
