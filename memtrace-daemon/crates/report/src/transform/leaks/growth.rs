//! What grows in one process: each line in each domain, and the allocators' pages that no line can be blamed for.

use std::{cmp::Reverse, collections::BTreeMap};

use memtrace_proto::{Snapshot, Usage};

use super::{
    evidence::Evidence,
    lines::{LineId, Lines},
    trend::{STEADY_SHARE, Shape, Trend},
    usage::{has_waited, rise, step, trend, usage_span},
};
use crate::{
    model::{
        domain::{domain_of, is_of_pages},
        sum::sum_usages,
        timeline::TimeSpan,
    },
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
fn gain(usage: &Usage, span: TimeSpan) -> u64 {
    let Some(timeline) = &usage.timeline else { return 0 };
    let level = |time| {
        let ended = timeline.start_ns.partition_point(|it| it.saturating_add(timeline.interval_ns) <= time);
        ended.checked_sub(1).map_or(0, |at| timeline.end_bytes[at])
    };
    // Not the very end, by which an exiting process may have freed all.
    level(span.to_ns - span.duration_ns() / 10).saturating_sub(level(span.from_ns))
}

impl Growth {
    fn new(lines: &Lines, usages: &[&Usage], sum: Usage, trend: Trend) -> Self {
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
    fn of_sum(lines: &Lines, usages: &[&Usage]) -> Option<Self> {
        let sum = sum_of(usages)?;
        let trend = trend(lines.snapshot, &sum)?;
        Some(Self::new(lines, usages, sum, trend))
    }

    /// The growth or else the step of one line's usages.
    fn of_line(lines: &Lines, usages: &[&Usage]) -> Option<Self> {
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
        let activity = domain_of(snapshot, &self.usage).timeline.as_ref();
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
fn sum_of(usages: &[&Usage]) -> Option<Usage> {
    let most = usages.iter().map(|it| highest(it)).fold(0, u64::saturating_add);
    (most >= LEAST_BYTES).then(|| sum_usages(usages))
}

/// The usages with each key, within one domain and kind.
fn grouped<'a, K: Ord>(usages: &[&'a Usage], key: impl Fn(&'a Usage) -> Option<K>) -> Vec<Vec<&'a Usage>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &usage in usages {
        if let Some(key) = key(usage) {
            groups.entry((usage.domain, &usage.kind, key)).or_default().push(usage);
        }
    }
    groups.into_values().collect()
}

fn by_line(lines: &Lines, usages: &[&Usage]) -> Vec<Growth> {
    let groups = grouped(usages, |it| Some(lines.id(it.stack)));
    groups.iter().filter_map(|usages| Growth::of_line(lines, usages)).collect()
}

/// When a JIT compiles or inlines a leaking function, one line stops growing and another takes over. This replaces
/// such lines with their sum, under the line that is most the user's own.
fn join_relays(lines: &Lines, usages: &[&Usage], found: &mut Vec<Growth>) {
    for relay in grouped(usages, |it| lines.under_generated_code(it.stack)) {
        let is_member = |it: &Growth| {
            relay.iter().any(|usage| {
                (usage.domain, &usage.kind, usage.stack) == (it.usage.domain, &it.usage.kind, it.usage.stack)
            })
        };
        let Some(mut whole) = Growth::of_sum(lines, &relay) else {
            // A cache that is refilled by the new code moves from one line to another, and doesn't grow.
            let sum = sum_usages(&relay).timeline;
            found.retain(|it| {
                !is_member(it) || rise(sum.as_ref(), it.trend.span) > it.trend.grown_bytes as f64 / 4.0
            });
            continue;
        };
        let span = whole.trend.span;
        let late = span.from_ns + span.duration_ns() / 8;
        let stands_alone = |it: &Growth| it.trend.shape <= whole.trend.shape && it.trend.span.from_ns <= late;
        if whole.trend.shape != Shape::Steady || found.iter().any(|it| is_member(it) && stands_alone(it)) {
            continue;
        }
        let growing = relay.iter().filter(|it| gain(it, span) >= whole.trend.grown_bytes / 10);
        if let Some(named) = growing.min_by_key(|it| Reverse((lines.rank(it.stack), gain(it, span)))) {
            whole.usage.stack = named.stack;
            whole.line = Some(lines.id(named.stack));
        }
        found.retain(|it| !is_member(it));
        found.push(whole);
    }
}

/// When Python had loaded nearly all that it has imported, by the pages that this touched. 0 if it has imported nothing.
fn end_of_imports(lines: &Lines, usages: &[&Usage]) -> u64 {
    let is_imports =
        |it: &&Usage| domain_of(lines.snapshot, it).name == "resident" && lines.is_import(it.stack);
    let pages =
        sum_usages(&Vec::from_iter(usages.iter().copied().filter(is_imports))).timeline.unwrap_or_default();
    let most = pages.max_bytes.iter().copied().max().unwrap_or(0);
    pages.max_bytes.iter().position(|&bytes| bytes >= most - most / 10).map_or(0, |at| pages.start_ns[at])
}

/// All that grows among the usages of one process.
pub fn in_process(lines: &Lines, usages: &[&Usage]) -> Vec<Growth> {
    let snapshot = lines.snapshot;
    let [mut held, mut touched, mut arenas] = [const { Vec::new() }; 3];
    for &usage in usages {
        match Evidence::of(snapshot, usage) {
            Evidence::Holder => held.push(usage),
            Evidence::Toucher => touched.push(usage),
            Evidence::Arena => arenas.push(usage),
            Evidence::PythonArena => {}
        }
    }
    let mut found = by_line(lines, &held);
    if lines.are_own() {
        join_relays(lines, &held, &mut found);
    }
    // A line that is known to hold more and more is the holder of the pages that it touches, too.
    let is_growing = |line| found.iter().any(|it| it.line == Some(line) && it.trend.shape != Shape::Step);
    let (of_holders, of_others): (Vec<_>, Vec<_>) =
        touched.iter().partition(|it| is_growing(lines.id(it.stack)));
    found.extend(by_line(lines, &of_holders));
    arenas.extend(of_others);
    for pages in grouped(&arenas, |_| Some(())) {
        let growth = Growth::of_sum(lines, &pages).map(|it| Growth { line: None, ..it });
        // An allocator's pages stop changing as soon as it has enough, however busy the process is.
        found.extend(growth.filter(|it| it.trend.shape != Shape::Idle));
    }
    // Most steps in mapped ranges are reservations, such as the stacks of threads.
    let is_touched = |step: &Growth| {
        let pages = touched.iter().filter(|it| Some(lines.id(it.stack)) == step.line);
        pages.map(|it| highest(it)).fold(0, u64::saturating_add) >= step.trend.grown_bytes / 2
    };
    found.retain(|it| match &*domain_of(snapshot, &it.usage).name {
        name if it.trend.shape == Shape::Step && is_of_pages(name) => name == "mapped" && is_touched(it),
        _ => true,
    });
    // A leak that began as soon as the program had loaded is not recent, however long that took.
    let loaded_ns = if found.is_empty() { 0 } else { end_of_imports(lines, usages) };
    for Growth { usage, trend, share, .. } in &mut found {
        let from_ns = loaded_ns.max(usage_span(snapshot, usage).from_ns).min(trend.span.from_ns);
        *share =
            trend.span.duration_ns() as f64 / TimeSpan { from_ns, ..trend.span }.duration_ns().max(1) as f64;
        if trend.shape == Shape::Recent && *share >= STEADY_SHARE {
            trend.shape = Shape::Steady;
        }
    }
    found
}
