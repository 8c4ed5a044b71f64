//! The growth of one line in one domain of one process, and how much of it is at stake.

use memtrace_proto::{Snapshot, Usage};

use super::{
    lines::{LineId, Lines},
    trend::{Shape, Trend},
    usage::{activity, has_waited, rise, step, trend, usage_span},
};
use crate::{
    model::{domain::domain_of, sum::sum_usages, timeline::TimeSpan},
    transform::digest::highest,
};

/// Less than this in one process is not looked at.
const LEAST_BYTES: u64 = 32 << 10;

/// The growth, or the step, of some stacks in one domain of one process.
#[derive(Clone)]
pub struct Growth {
    /// The sum of their usages, under the stack that has grown the most.
    pub usage: Usage,
    pub trend: Trend,
    /// How many stacks those are.
    pub stacks: usize,
    /// The part of the time that it covers, since the process's imports.
    pub share: f64,
    /// Their line. `None` for pages whose holder is not known.
    pub(super) line: Option<Option<LineId>>,
}

/// How far a usage has risen over a span, for a choice among siblings.
pub fn gain(usage: &Usage, span: TimeSpan) -> u64 {
    let Some(timeline) = &usage.timeline else { return 0 };
    let level = |time| {
        let ended = timeline.start_ns.partition_point(|it| it.saturating_add(timeline.interval_ns) <= time);
        ended.checked_sub(1).map_or(0, |at| timeline.end_bytes[at])
    };
    // Not the very end, by which an exiting process may have freed all.
    level(span.to_ns - span.duration_ns() / 10).saturating_sub(level(span.from_ns))
}

impl Growth {
    pub(super) fn new(lines: &Lines, usages: &[&Usage], sum: Usage, trend: Trend) -> Self {
        let largest = usages.iter().rev().max_by_key(|it| (gain(it, trend.span), highest(it)));
        let stack = largest.map_or(sum.stack, |it| it.stack);
        Self {
            usage: Usage { stack, ..sum },
            trend,
            stacks: usages.len(),
            share: 0.0,
            line: Some(lines.id(stack)),
        }
    }

    /// The growth of the usages' sum.
    pub(super) fn of_sum(lines: &Lines, usages: &[&Usage]) -> Option<Self> {
        let sum = sum_of(usages)?;
        let trend = trend(lines.snapshot, &sum)?;
        Some(Self::new(lines, usages, sum, trend))
    }

    /// The growth or else the step of one line's usages.
    pub(super) fn of_line(lines: &Lines, usages: &[&Usage]) -> Option<Self> {
        let sum = sum_of(usages)?;
        let whole = trend(lines.snapshot, &sum);
        let apart = Self::of_growing_stacks(lines, usages);
        let worth = |trend: &Trend| trend.grown_bytes as f64 * shape_weight(trend.shape);
        match (whole, apart) {
            (Some(whole), Some(apart)) if worth(&apart.trend) > 1.25 * worth(&whole) => Some(apart),
            (None, Some(apart)) => Some(apart),
            (whole, _) => {
                let trend = whole.or_else(|| step(lines.snapshot, &sum))?;
                Some(Self::new(lines, usages, sum, trend))
            }
        }
    }

    /// The growth of those of a line's stacks that grow by themselves, which a sawtooth in another can hide in the sum.
    fn of_growing_stacks(lines: &Lines, usages: &[&Usage]) -> Option<Self> {
        if usages.len() < 2 {
            return None;
        }
        let grows = |it: &&Usage| highest(it) >= LEAST_BYTES && trend(lines.snapshot, it).is_some();
        let (growing, others): (Vec<_>, Vec<_>) = usages.iter().copied().partition(grows);
        let growth = Self::of_sum(lines, &growing)?;
        // A cache that is refilled by another path moves from one stack to another, and doesn't grow.
        let others_rise = rise(sum_usages(&others).timeline.as_ref(), growth.trend.span);
        (others_rise > growth.trend.grown_bytes as f64 / -2.0).then_some(growth)
    }

    /// Whether it names the stacks that hold the memory.
    pub fn has_holder(&self) -> bool {
        self.line.is_some()
    }

    /// What it has added, discounted by each reason to doubt that it is a leak.
    pub fn stake(&self, snapshot: &Snapshot) -> f64 {
        let is_address_space =
            domain_of(snapshot, &self.usage).name == "mapped" && !self.is_resident(snapshot);
        let weight = if is_address_space { 0.1 } else { 1.0 };
        self.trend.grown_bytes as f64 * shape_weight(self.trend.shape) * self.age_weight(snapshot) * weight
    }

    /// Blocks that leak at a steady rate are on average half as old as the leak. Younger ones are being freed and
    /// replaced, as those of a queue are.
    fn age_weight(&self, snapshot: &Snapshot) -> f64 {
        let span = self.trend.span;
        // If the trend was cut off before the process freed its memory at exit, the age is only that of what remained.
        let lasts_to_end = span.to_ns.saturating_add(1000) >= usage_span(snapshot, &self.usage).to_ns;
        let has_age = lasts_to_end && !self.trend.doubles && self.trend.shape != Shape::Step;
        let age = self.usage.live_age_ns.filter(|_| has_age);
        age.map_or(1.0, |age| (2.0 * age as f64 / span.duration_ns().max(1) as f64).clamp(0.25, 1.0))
    }

    /// Whether the process's resident pages have risen with it. Mapped ranges may never be touched.
    pub fn is_resident(&self, snapshot: &Snapshot) -> bool {
        let process = &snapshot.processes[self.usage.process as usize];
        let resident =
            process.domains.iter().find(|it| it.name == "resident").and_then(|it| it.timeline.as_ref());
        let pages = resident.filter(|_| self.usage.kind != "file").or(process.rss.as_ref());
        pages.is_none() || rise(pages, self.trend.span) >= self.trend.grown_bytes as f64 / 4.0
    }

    /// Whether the total of another of the process's domains has risen with it.
    pub fn rises_in(&self, snapshot: &Snapshot, name: &str) -> bool {
        let domains = &snapshot.processes[self.usage.process as usize].domains;
        let total = domains.iter().find(|it| it.name == name).and_then(|it| it.timeline.as_ref());
        // From a while after its start, by which a program has made its reservations.
        let span = self.trend.span;
        let late = TimeSpan { from_ns: span.from_ns + span.duration_ns() / 3, ..span };
        rise(total, late) >= self.trend.grown_bytes as f64 / 4.0
    }

    /// Whether it may be the loading that a program does at its start. It is not if the program was running before the
    /// trace, or had been waiting.
    pub fn may_be_start_up(&self, snapshot: &Snapshot) -> bool {
        let process = &snapshot.processes[self.usage.process as usize];
        let activity = activity(snapshot, &self.usage);
        let traced = usage_span(snapshot, &self.usage);
        let has_waited = activity.is_some_and(|it| has_waited(it, traced, self.trend.span.from_ns));
        !has_waited && process.gaps.iter().all(|gap| gap.kind != "attached_late")
    }
}

fn shape_weight(shape: Shape) -> f64 {
    match shape {
        Shape::Steady | Shape::Step => 1.0,
        Shape::Recent | Shape::Idle => 0.5,
        Shape::Slowing => 0.125,
    }
}

/// `None` if it is too small to look at.
pub fn sum_of(usages: &[&Usage]) -> Option<Usage> {
    let most = usages.iter().map(|it| highest(it)).fold(0, u64::saturating_add);
    (most >= LEAST_BYTES).then(|| sum_usages(usages))
}
