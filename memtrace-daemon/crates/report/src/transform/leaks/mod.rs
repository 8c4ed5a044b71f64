//! Finding the stacks that keep growing.

mod trend;

use hashbrown::HashMap;
use memtrace_proto::{Domain, Process, Snapshot, Usage};

pub use self::trend::{Ending, Shape, Trend};
use super::{error::Error, needs::Needs, selection::Selection};
use crate::model::{
    domain::{DomainKey, domain_keys, domain_of},
    process::{has_exited, traced_span},
    sum::sum_usages,
    timeline::TimeSpan,
};

/// A process that was traced for less than this is not judged, because its start-up would look like a leak.
pub(crate) const MIN_TRACED_NS: u64 = 2_000_000_000;

/// The stacks of a snapshot that keep growing. [`text::write_leaks`](crate::text::write_leaks) and
/// [`json::write_leaks`](crate::json::write_leaks) show them.
pub struct Leaks<'a> {
    pub(crate) snapshot: &'a Snapshot,
    /// Each domain with its suspects, the likeliest leak first.
    pub(crate) domains: Vec<(DomainKey<'a>, Vec<Suspect<'a>>)>,
}

/// One stack, and all the processes in which its growth has the same shape.
pub(crate) struct Suspect<'a> {
    /// The sum of their usages.
    pub usage: Usage,
    /// Their combined growth.
    pub trend: Trend,
    pub processes: Vec<&'a Process>,
    /// When the stack's domain was traced in any of them.
    pub traced: TimeSpan,
    pub estimated: bool,
    /// What ranks the suspects of one shape: the sum of each usage's [`score`].
    score: f64,
}

/// When a domain was traced. That can be shorter than its process's span, since the heap can be turned on and off.
fn domain_span(snapshot: &Snapshot, process: &Process, domain: &Domain) -> TimeSpan {
    let whole = traced_span(snapshot, process);
    let from_ns = domain.started_ns.unwrap_or(whole.from_ns);
    TimeSpan { from_ns, to_ns: domain.stopped_ns.unwrap_or(whole.to_ns).max(from_ns) }
}

fn usage_span(snapshot: &Snapshot, usage: &Usage) -> TimeSpan {
    domain_span(snapshot, &snapshot.processes[usage.process as usize], domain_of(snapshot, usage))
}

/// How a usage grows. `None` if it doesn't keep growing, or was traced too briefly to tell.
pub fn trend(snapshot: &Snapshot, usage: &Usage) -> Option<Trend> {
    let span = Some(usage_span(snapshot, usage)).filter(|span| span.duration_ns() >= MIN_TRACED_NS)?;
    let timeline = usage.timeline.as_ref()?;
    let domain = domain_of(snapshot, usage);
    let saw_exit = has_exited(&snapshot.processes[usage.process as usize]) && domain.stopped_ns.is_none();
    let ending = if saw_exit { Ending::Exit } else { Ending::StillRunning };
    Trend::of(timeline, span, ending).or_else(|| {
        // A server stops leaking when its load stops, so try again with the time up to the domain's last change.
        let activity = domain.timeline.as_ref()?;
        let idle_from_ns = activity.start_ns.last()?.saturating_add(activity.interval_ns);
        let busy = TimeSpan { to_ns: idle_from_ns, ..span };
        if idle_from_ns >= span.to_ns || busy.duration_ns() < MIN_TRACED_NS {
            return None;
        }
        let trend = Trend::of(timeline, busy, Ending::StillRunning)?;
        (trend.shape == Shape::Steady).then_some(Trend { shape: Shape::Idle, ..trend })
    })
}

/// The bytes that the trend has added, discounted if the usage's blocks are young.
///
/// Blocks that leak at a steady rate are on average half as old as the leak. Younger ones are being freed and
/// replaced, as those of a queue are.
fn score(snapshot: &Snapshot, usage: &Usage, trend: &Trend) -> f64 {
    let duration = trend.span.duration_ns().max(1) as f64;
    // If the trend was cut off before the process freed its memory at exit, the age is only that of what remained.
    let lasts_to_end = trend.span.to_ns.saturating_add(1000) >= usage_span(snapshot, usage).to_ns;
    let age = usage.live_age_ns.filter(|_| lasts_to_end);
    let weight = age.map_or(1.0, |age| (2.0 * age as f64 / duration).clamp(0.25, 1.0));
    trend.bytes_per_minute * duration / 60e9 * weight
}

impl<'a> Leaks<'a> {
    /// Narrows the snapshot to the `selection`, and ranks the stacks that keep growing.
    pub fn find(snapshot: &'a mut Snapshot, selection: &Selection) -> Result<Self, Error> {
        selection.filter(snapshot, Needs { findings: true, ..Needs::NONE })?;
        selection.fold_and_group(snapshot);
        Ok(Self::rank(snapshot))
    }

    /// Whether none of the process's domains was traced for long enough to be judged.
    pub(crate) fn is_too_brief(&self, process: &Process) -> bool {
        let durations =
            process.domains.iter().map(|it| domain_span(self.snapshot, process, it).duration_ns());
        durations.max().unwrap_or(traced_span(self.snapshot, process).duration_ns()) < MIN_TRACED_NS
    }

    fn rank(snapshot: &'a Snapshot) -> Self {
        let mut alike = HashMap::<_, Vec<_>>::new();
        for usage in &snapshot.usages {
            if let Some(trend) = trend(snapshot, usage) {
                let key = (DomainKey::of_usage(snapshot, usage), usage.stack, &usage.kind, trend.shape);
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
        let (_, first) = found[0];
        let span = found.iter().map(|(_, trend)| trend.span).fold(first.span, TimeSpan::union);
        // The rate is taken over the whole span, so that the rates of workers that ran one after another don't add up.
        let grown: f64 = found.iter().map(|(_, it)| it.bytes_per_minute * it.span.duration_ns() as f64).sum();
        let bytes_per_minute = grown / span.duration_ns().max(1) as f64;
        Self {
            usage: sum_usages(&usages),
            trend: Trend { shape: first.shape, bytes_per_minute, span },
            traced: usages
                .iter()
                .map(|it| usage_span(snapshot, it))
                .reduce(TimeSpan::union)
                .unwrap_or_default(),
            processes: usages.iter().map(|usage| &snapshot.processes[usage.process as usize]).collect(),
            estimated: usages.iter().any(|usage| domain_of(snapshot, usage).estimated),
            score: found.iter().map(|(usage, trend)| score(snapshot, usage, trend)).sum(),
        }
    }
}

#[cfg(test)]
mod tests {
    use memtrace_proto::{Timeline, sample::sample};

    use super::*;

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
        let leaks = Leaks::rank(&snapshot);
        let found = leaks.domains[0].1.iter().map(|it| (it.usage.stack, it.trend.bytes_per_minute.round()));
        assert_eq!(Vec::from_iter(found), [(2, 2400.0), (1, 2000.0), (0, 3000.0)]);

        // Much later, it matters whether anything else has happened since.
        snapshot.info.as_mut().unwrap().taken_ns *= 3;
        snapshot.processes[0].domains[0].timeline = snapshot.usages[0].timeline.clone();
        let shapes = snapshot.usages[2..].iter().map(|usage| trend(&snapshot, usage).map(|it| it.shape));
        assert_eq!(Vec::from_iter(shapes), [Some(Shape::Idle), None]);
    }
}
