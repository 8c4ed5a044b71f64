//! Stacks that keep growing, the likeliest leak first.

mod formats;
mod trend;

use hashbrown::HashMap;
use memtrace_proto::{Domain, Process, Snapshot, Usage, process::State};

pub use self::trend::{Shape, Trend, judge};
use super::{
    fold,
    select::{DomainKey, domain_key, domain_keys, domain_of},
};

/// In a shorter life, starting up looks like a leak.
const MIN_WATCHED_NS: u64 = 2_000_000_000;

pub struct Leaks<'a> {
    snapshot: &'a Snapshot,
    domains: Vec<(DomainKey<'a>, Vec<Suspect<'a>>)>,
}

/// One stack, and all the processes in which it grows in one way.
struct Suspect<'a> {
    /// Their usages, summed.
    usage: Usage,
    /// With the sum of their rates.
    trend: Trend,
    processes: Vec<&'a Process>,
    /// From when until when its domain was traced.
    span: (u64, u64),
    estimated: bool,
    /// The bytes that its pace accounts for, discounted if its blocks are young.
    score: f64,
}

/// From when to when.
pub fn watched(snapshot: &Snapshot, process: &Process) -> (u64, u64) {
    let end = process.ended_ns.or(snapshot.info.as_ref().map(|info| info.taken_ns)).unwrap_or(0);
    (process.started_ns, end.max(process.started_ns))
}

/// The same for one of its domains: a closer look has the heap for only a part of that.
fn watched_in(snapshot: &Snapshot, process: &Process, domain: &Domain) -> (u64, u64) {
    let (from, to) = watched(snapshot, process);
    let from = domain.started_ns.unwrap_or(from);
    (from, domain.stopped_ns.unwrap_or(to).max(from))
}

fn span_of(snapshot: &Snapshot, usage: &Usage) -> (u64, u64) {
    watched_in(snapshot, &snapshot.processes[usage.process as usize], domain_of(snapshot, usage))
}

fn is_brief(snapshot: &Snapshot, process: &Process) -> bool {
    let spans = process.domains.iter().map(|domain| watched_in(snapshot, process, domain));
    let (from, to) = spans.max_by_key(|(from, to)| to - from).unwrap_or(watched(snapshot, process));
    to - from < MIN_WATCHED_NS
}

/// `None` if the usage doesn't keep growing.
pub fn trend(snapshot: &Snapshot, usage: &Usage) -> Option<Trend> {
    let (from, to) = Some(span_of(snapshot, usage)).filter(|(from, to)| to - from >= MIN_WATCHED_NS)?;
    let has_ended =
        matches!(snapshot.processes[usage.process as usize].state(), State::Exited | State::Execed);
    let timeline = usage.timeline.as_ref()?;
    let ended = has_ended && domain_of(snapshot, usage).stopped_ns.is_none();
    judge(timeline, from, to, ended).or_else(|| {
        // A server stops leaking when its load stops.
        let activity = domain_of(snapshot, usage).timeline.as_ref()?;
        let idle = activity.start_ns.last()?.saturating_add(activity.interval_ns);
        let had_time = idle < to && idle.saturating_sub(from) >= MIN_WATCHED_NS;
        let trend = had_time.then(|| judge(timeline, from, idle, false))??;
        (trend.shape == Shape::Steady).then_some(Trend { shape: Shape::Idle, ..trend })
    })
}

/// Blocks that leak at a steady pace are half as old, on average, as the leak. Younger ones are being replaced, as
/// those of a queue are.
fn score(snapshot: &Snapshot, usage: &Usage, trend: &Trend) -> f64 {
    let span = trend.to_ns.saturating_sub(trend.from_ns).max(1) as f64;
    // What a teardown left says nothing about what it freed.
    let is_whole = trend.to_ns.saturating_add(1000) >= span_of(snapshot, usage).1;
    let weight =
        usage.live_age_ns.filter(|_| is_whole).map_or(1.0, |age| (2.0 * age as f64 / span).clamp(0.25, 1.0));
    trend.bytes_per_minute * span / 60e9 * weight
}

impl<'a> Leaks<'a> {
    /// The snapshot's frames have been chosen.
    pub fn find(snapshot: &'a Snapshot) -> Self {
        let mut alike = HashMap::<_, Vec<_>>::new();
        for usage in &snapshot.usages {
            if let Some(trend) = trend(snapshot, usage) {
                let key =
                    (domain_key(domain_of(snapshot, usage)), usage.stack, &usage.kind, trend.shape as u8);
                alike.entry(key).or_default().push((usage, trend));
            }
        }
        let mut by_domain = HashMap::<_, Vec<_>>::new();
        for ((domain, ..), found) in alike {
            by_domain.entry(domain).or_default().push(Suspect::new(snapshot, &found));
        }
        let ranked = |key| {
            let mut suspects = by_domain.remove(&key).unwrap_or_default();
            suspects.sort_by(|a, b| {
                let by_rank = a.trend.shape.cmp(&b.trend.shape).then(b.score.total_cmp(&a.score));
                by_rank.then_with(|| (a.usage.stack, &a.usage.kind).cmp(&(b.usage.stack, &b.usage.kind)))
            });
            (key, suspects)
        };
        Self { snapshot, domains: domain_keys(&snapshot.processes).into_iter().map(ranked).collect() }
    }
}

impl<'a> Suspect<'a> {
    fn new(snapshot: &'a Snapshot, found: &[(&'a Usage, Trend)]) -> Self {
        let usages: Vec<_> = found.iter().map(|(usage, _)| *usage).collect();
        let mut trend = found[0].1;
        for (_, more) in &found[1..] {
            (trend.from_ns, trend.to_ns) = (trend.from_ns.min(more.from_ns), trend.to_ns.max(more.to_ns));
        }
        // Over the whole span, so that workers that ran one after another don't add up.
        let grown: f64 = found
            .iter()
            .map(|(_, it)| it.bytes_per_minute * it.to_ns.saturating_sub(it.from_ns) as f64)
            .sum();
        trend.bytes_per_minute = grown / trend.to_ns.saturating_sub(trend.from_ns).max(1) as f64;
        Self {
            usage: fold::sum(&usages),
            span: usages
                .iter()
                .map(|it| span_of(snapshot, it))
                .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
                .unwrap_or_default(),
            trend,
            processes: usages.iter().map(|usage| &snapshot.processes[usage.process as usize]).collect(),
            estimated: usages.iter().any(|usage| domain_of(snapshot, usage).estimated),
            score: found.iter().map(|(usage, trend)| score(snapshot, usage, trend)).sum(),
        }
    }
}

#[cfg(test)]
mod tests {
    use memtrace_proto::Timeline;

    use super::*;
    use crate::sample::sample;

    #[test]
    fn old_blocks_rank_above_young_ones_and_workers_add_up() {
        const STEP: u64 = 3_000_000_000;
        let mut snapshot = sample();
        let ramp = |process, stack, step: u64, age| {
            let bytes: Vec<_> = (1..=30).map(|n| n * step).collect();
            let start_ns = (0..30).map(|n| n * STEP).collect();
            let timeline =
                Timeline { interval_ns: STEP, start_ns, max_bytes: bytes.clone(), end_bytes: bytes };
            Usage { process, stack, timeline: Some(timeline), live_age_ns: age, ..Usage::default() }
        };
        snapshot.usages = vec![
            ramp(0, 0, 150, Some(STEP)),
            ramp(0, 1, 100, Some(15 * STEP)),
            ramp(0, 2, 60, None),
            ramp(1, 2, 60, None),
        ];
        let leaks = Leaks::find(&snapshot);
        let found = leaks.domains[0].1.iter().map(|it| (it.usage.stack, it.trend.bytes_per_minute.round()));
        assert_eq!(Vec::from_iter(found), [(2, 2400.0), (1, 2000.0), (0, 3000.0)]);

        // Much later, it matters whether anything else has happened since.
        snapshot.info.as_mut().unwrap().taken_ns *= 3;
        snapshot.processes[0].domains[0].timeline = snapshot.usages[0].timeline.clone();
        let shapes = snapshot.usages[2..].iter().map(|usage| trend(&snapshot, usage).map(|it| it.shape));
        assert_eq!(Vec::from_iter(shapes), [Some(Shape::Idle), None]);
    }
}
