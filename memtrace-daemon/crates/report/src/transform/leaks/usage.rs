//! The trend of a usage, or of a sum of usages, over the time for which its domain was traced.

use memtrace_proto::{Domain, Process, Snapshot, Timeline, Usage};

use super::trend::{Ending, Shape, Trend};
use crate::model::{
    domain::{domain_of, is_of_pages},
    process::{has_exited, traced_span},
    timeline::TimeSpan,
};

/// A process that was traced for less than this is not judged, because its start-up would look like a leak.
pub const MIN_TRACED_NS: u64 = 2_000_000_000;
/// Shorter growth is no finding, since it is too often a start-up. So a shorter trace can't clear a program.
pub const MIN_GROWTH_NS: u64 = 4_000_000_000;
/// A domain that doesn't change for this long has paused.
const PAUSE_NS: u64 = 1_000_000_000;

/// When a domain was traced. That can be shorter than its process's span, since the heap can be turned on and off.
pub fn domain_span(snapshot: &Snapshot, process: &Process, domain: &Domain) -> TimeSpan {
    let whole = traced_span(snapshot, process);
    let from_ns = domain.started_ns.unwrap_or(0).max(whole.from_ns);
    TimeSpan { from_ns, to_ns: domain.stopped_ns.unwrap_or(whole.to_ns).max(from_ns) }
}

pub fn usage_span(snapshot: &Snapshot, usage: &Usage) -> TimeSpan {
    domain_span(snapshot, &snapshot.processes[usage.process as usize], domain_of(snapshot, usage))
}

/// What there is to judge a usage by. `None` if it was traced too briefly.
fn history<'a>(snapshot: &Snapshot, usage: &'a Usage) -> Option<(&'a Timeline, TimeSpan, Ending)> {
    let span = Some(usage_span(snapshot, usage)).filter(|span| span.duration_ns() >= MIN_TRACED_NS)?;
    let saw_exit = has_exited(&snapshot.processes[usage.process as usize])
        && domain_of(snapshot, usage).stopped_ns.is_none();
    Some((usage.timeline.as_ref()?, span, if saw_exit { Ending::Exit } else { Ending::StillRunning }))
}

/// How a usage grows. `None` if it doesn't keep growing, or was traced too briefly to tell.
///
/// It can be a sum of usages of one process and domain.
pub fn trend(snapshot: &Snapshot, usage: &Usage) -> Option<Trend> {
    let (timeline, span, ending) = history(snapshot, usage)?;
    Trend::of(timeline, span, ending).or_else(|| {
        // A server stops leaking when its load stops, so try again with the time for which it was busy.
        let busy = busiest(activity(snapshot, usage)?, span)?;
        if busy.to_ns >= span.to_ns || busy.duration_ns() < MIN_TRACED_NS {
            return None;
        }
        // What has been freed since, but for a teardown, was no leak.
        let ended = timeline.start_ns.partition_point(|&start| start < busy.to_ns);
        let reached = *timeline.end_bytes[..ended].last()?;
        let teardown_ns = if ending == Ending::Exit { span.duration_ns() / 10 } else { 0 };
        let kept = timeline.start_ns.partition_point(|&start| start < span.to_ns - teardown_ns);
        if timeline.end_bytes[ended..kept.max(ended)].iter().any(|&live| live < reached - reached / 4) {
            return None;
        }
        let timeline = &Timeline {
            interval_ns: timeline.interval_ns,
            start_ns: timeline.start_ns[..ended].into(),
            max_bytes: timeline.max_bytes[..ended].into(),
            end_bytes: timeline.end_bytes[..ended].into(),
        };
        let trend = Trend::of(timeline, busy, Ending::StillRunning)?;
        (trend.shape == Shape::Steady).then_some(Trend { shape: Shape::Idle, ..trend })
    })
}

/// The lasting step that a usage has taken, if any.
pub fn step(snapshot: &Snapshot, usage: &Usage) -> Option<Trend> {
    let (timeline, span, ending) = history(snapshot, usage)?;
    Trend::step(timeline, span, ending)
}

/// The timeline that best shows when a usage's process was busy. Its pages stand still as soon as malloc has enough.
pub fn activity<'a>(snapshot: &'a Snapshot, usage: &Usage) -> Option<&'a Timeline> {
    let domain = domain_of(snapshot, usage);
    let mut domains = snapshot.processes[usage.process as usize].domains.iter();
    let heap = domains.find(|it| it.name == "heap" && it.started_ns.is_none() && it.stopped_ns.is_none());
    heap.filter(|_| is_of_pages(&domain.name)).unwrap_or(domain).timeline.as_ref()
}

/// The stretches in which a domain changed with no pause of `pause_ns`.
fn bursts(activity: &Timeline, pause_ns: u64) -> impl Iterator<Item = TimeSpan> {
    let end = |start: u64| start.saturating_add(activity.interval_ns);
    let runs = activity.start_ns.chunk_by(move |&a, &b| b.saturating_sub(end(a)) < pause_ns);
    runs.map(move |run| TimeSpan { from_ns: run[0], to_ns: end(run[run.len() - 1]) })
}

/// The last long stretch in which a domain was changing. A short one after it is a health check or an exit.
fn busiest(activity: &Timeline, traced: TimeSpan) -> Option<TimeSpan> {
    let tenth = traced.duration_ns() / 10;
    let all = Vec::from_iter(bursts(activity, PAUSE_NS.max(tenth)));
    let longest = all.iter().map(|it| it.duration_ns()).max()?;
    all.into_iter().rfind(|it| it.duration_ns() >= longest / 4)
}

/// Whether a domain had stood still for a while before that time, as a server's does until its load comes.
pub fn has_waited(activity: &Timeline, traced: TimeSpan, until_ns: u64) -> bool {
    let mut resumed = bursts(activity, PAUSE_NS).map(|it| it.from_ns);
    resumed.any(|time| {
        time.saturating_sub(traced.from_ns) >= PAUSE_NS && time <= until_ns.saturating_add(PAUSE_NS)
    })
}

/// By how much a timeline is higher at the end of a span than at its start. It compares the lowest values of the first
/// and the last third, which a sawtooth leaves alike, and scales that to the whole. It stops short of a teardown.
pub fn rise(timeline: Option<&Timeline>, span: TimeSpan) -> f64 {
    let Some(timeline) = timeline else { return 0.0 };
    let third = span.duration_ns() / 3;
    let lowest = |from_ns: u64| {
        let ended_by =
            |time| timeline.start_ns.partition_point(|it| it.saturating_add(timeline.interval_ns) <= time);
        let first = ended_by(from_ns);
        let at_start = first.checked_sub(1).map_or(0, |at| timeline.end_bytes[at]);
        let within = timeline.end_bytes.get(first..ended_by(from_ns + third - third / 4)).unwrap_or_default();
        within.iter().copied().fold(at_start, u64::min) as f64
    };
    1.5 * (lowest(span.from_ns + 2 * third) - lowest(span.from_ns))
}
