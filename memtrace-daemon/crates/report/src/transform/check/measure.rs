//! The figure of some stacks by themselves: above all their own peak, which need not be at their process's.

use std::{cell::OnceCell, cmp::Reverse};

use memtrace_proto::{Domain, Process, Usage, resolution::Accuracy};

use crate::model::{
    past::{at_moment, has_moments},
    steps::{Reading, Steps, intervals},
    timeline::TimeSpan,
    view::View,
};

const ALWAYS: TimeSpan = TimeSpan { from_ns: 0, to_ns: u64::MAX };
/// How many of the highest intervals are tried as the time of the peak.
const TRIED_INTERVALS: usize = 64;

/// When a figure was reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// As the counters of that view have it.
    Counted(View),
    /// At one of the domain's moments.
    Moment(usize),
    /// At that time, by the timelines.
    Time(u64),
}

/// A figure that is known to lie between two bounds.
#[derive(Clone, Copy, Debug)]
pub struct Figure {
    pub bytes: u64,
    pub at_most: u64,
    pub when: When,
}

/// One domain of one process.
pub struct Books<'a> {
    pub process: &'a Process,
    pub domain: &'a Domain,
    pub usages: Vec<&'a Usage>,
    /// The most that the domain can have held, and what its quiet stacks are known to have held.
    bounds: OnceCell<[Steps; 2]>,
}

fn steps(usages: &[&Usage], reading: Reading) -> Steps {
    Steps::of(usages.iter().map(|it| it.timeline.as_ref()), reading)
}

/// The sum of the stacks' samples, with the indexes of moments for times.
fn by_moment(usages: &[&Usage], view: View) -> Steps {
    Steps::sum(
        usages.iter().map(|it| it.samples.iter().map(|it| (it.moment.into(), view.of(it.counters).bytes))),
    )
}

impl<'a> Books<'a> {
    pub fn new(process: &'a Process, domain: &'a Domain) -> Self {
        Self { process, domain, usages: Vec::new(), bounds: OnceCell::new() }
    }

    /// The whole domain's figure.
    pub fn total(&self, view: View) -> Figure {
        let figure = self.counted(view, view.of(self.domain.counters).bytes);
        match self.domain.resolution.filter(|it| view == View::Peak && it.peak() != Accuracy::Unspecified) {
            Some(resolution) => Figure { at_most: resolution.peak_at_most_bytes, ..figure },
            None => figure,
        }
    }

    /// Allows for the counters of a window, which may be bounds.
    fn counted(&self, view: View, bytes: u64) -> Figure {
        let (bytes, at_most) = match view.accuracy(self.domain.resolution) {
            Accuracy::Unspecified => (bytes, bytes),
            Accuracy::AtMost => (0, bytes),
            Accuracy::AtLeast => (bytes, u64::MAX),
            Accuracy::Estimate if view == View::Live || view == View::Peak => {
                (0, self.domain.resolution.unwrap_or_default().peak_at_most_bytes)
            }
            Accuracy::Estimate => (0, u64::MAX),
        };
        Figure { bytes, at_most, when: When::Counted(view) }
    }

    /// The figure of some of the usages.
    pub fn of(&self, some: &[&Usage], view: View) -> Figure {
        let counted =
            self.counted(view, some.iter().fold(0, |sum, it| view.of(it.counters).bytes.saturating_add(sum)));
        if view != View::Peak {
            return counted;
        }
        let quiet = steps(some, Reading::AtLeast);
        let (time_ns, settled) = quiet.highest(ALWAYS);
        let known = [
            self.highest_burst(some, &quiet),
            Some((settled, When::Time(time_ns))),
            self.highest_moment(some),
            Some((counted.bytes, counted.when)),
        ];
        let (bytes, when) = known.into_iter().flatten().max_by_key(|it| it.0).unwrap_or((0, counted.when));
        let has_timelines = some.iter().all(|it| it.timeline.is_some()) && self.domain.timeline.is_some();
        let at_most = if has_timelines { self.upper_bound(some, &quiet) } else { u64::MAX };
        let at_most = at_most.min(self.bound_by_moments(some).unwrap_or(u64::MAX));
        Figure { bytes, at_most: at_most.min(self.total(view).at_most).max(bytes), when }
    }

    fn highest_moment(&self, some: &[&Usage]) -> Option<(u64, When)> {
        let moments = Some(&self.domain.moments).filter(|_| has_moments(self.domain))?;
        let (large, small): (Vec<&Usage>, _) = some.iter().partition(|it| !it.samples.is_empty());
        let large = by_moment(&large, View::Live);
        let small = steps(&small, Reading::Likely);
        let sum = |at: usize| large.at(at as u64).saturating_add(small.at(moments[at].from_ns));
        let total = |at: usize| moments[at].counters.unwrap_or_default().live_bytes;
        (0..moments.len()).map(|at| (sum(at).min(total(at)), When::Moment(at))).max_by_key(|it| it.0)
    }

    /// One stack's maximum in an interval, on top of what the others held throughout it.
    fn highest_burst(&self, some: &[&Usage], quiet: &Steps) -> Option<(u64, When)> {
        // The maxima of a sum, or of an interval that a window cuts, may never have been reached.
        if self.domain.resolution.is_some()
            || self.process.copies > 0
            || self.process.gaps.iter().any(|it| it.kind == "memory_limit")
        {
            return None;
        }
        let mut all = Vec::from_iter(some.iter().flat_map(|it| intervals(it.timeline.as_ref())));
        if all.len() > TRIED_INTERVALS {
            all.select_nth_unstable_by_key(TRIED_INTERVALS, |it| Reverse(it.max));
        }
        let bursts = all.iter().take(TRIED_INTERVALS).filter(|it| it.span.duration_ns() > 0).map(|it| {
            let inside = TimeSpan { to_ns: it.span.to_ns - 1, ..it.span };
            let (time_ns, others) = quiet.within(inside).min_by_key(|it| it.1).unwrap_or_default();
            (it.max.saturating_add(others), When::Time(time_ns))
        });
        bursts.max_by_key(|it| it.0)
    }

    /// At any time, the stacks held no more than the sum of their maxima, and no more than the domain less its other quiet stacks.
    fn upper_bound(&self, some: &[&Usage], quiet: &Steps) -> u64 {
        let [most, all_quiet] = self.bounds.get_or_init(|| {
            [
                Steps::of([self.domain.timeline.as_ref()], Reading::AtMost),
                steps(&self.usages, Reading::AtLeast),
            ]
        });
        let own = steps(some, Reading::AtMost);
        let bound = |time: u64| {
            own.at(time).min(most.at(time).saturating_sub(all_quiet.at(time).saturating_sub(quiet.at(time))))
        };
        // The bound is at most `own`, so its highest steps are tried until none can raise it.
        let mut changes = Vec::from_iter(own.within(ALWAYS));
        changes.push((u64::MAX, 0));
        let mut stretches =
            Vec::from_iter(changes.windows(2).map(|it| (it[0].1, it[0].0, it[1].0.saturating_sub(1))));
        stretches.sort_unstable_by_key(|it| Reverse(it.0));
        let mut highest = 0;
        for (bytes, from_ns, to_ns) in stretches {
            if bytes <= highest {
                break;
            }
            let times =
                [most, all_quiet, quiet].into_iter().flat_map(|it| it.within(TimeSpan { from_ns, to_ns }));
            highest = times.map(|(time, _)| bound(time)).fold(highest, u64::max);
        }
        highest
    }

    /// Between two moments, the large stacks held no more than at the first and what they then allocated.
    fn bound_by_moments(&self, some: &[&Usage]) -> Option<u64> {
        let moments = Some(&self.domain.moments).filter(|_| has_moments(self.domain))?;
        let (large, small): (Vec<&Usage>, _) = some.iter().partition(|it| !it.samples.is_empty());
        let [live, allocated] = [View::Live, View::Allocated].map(|view| by_moment(&large, view));
        let small = steps(&small, Reading::AtMost);
        let bound = |at: usize| {
            let [held, earlier] =
                [&live, &allocated].map(|it| at.checked_sub(1).map_or(0, |before| it.at(before as u64)));
            let from_ns = at.checked_sub(1).map_or(0, |before| moments[before].from_ns);
            let of_small = small.highest(TimeSpan { from_ns, to_ns: moments[at].from_ns }).1;
            let gained = allocated.at(at as u64).saturating_sub(earlier);
            held.saturating_add(gained).saturating_add(of_small).min(moments[at].high_bytes)
        };
        (0..moments.len()).map(bound).max()
    }

    /// One usage's part of a figure.
    pub fn share(&self, usage: &Usage, when: When) -> u64 {
        match when {
            When::Counted(view) => view.of(usage.counters).bytes,
            When::Moment(at) => at_moment(usage, &self.domain.moments, Some(at)).live_bytes,
            When::Time(time_ns) => Reading::AtMost.at(usage.timeline.as_ref(), time_ns),
        }
    }
}
