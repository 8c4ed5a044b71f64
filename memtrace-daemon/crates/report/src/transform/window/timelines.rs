//! The part of a timeline that lies in a window.

use memtrace_proto::{Counters, Domain, Timeline, Usage};

use crate::model::{
    past::{at_moment, has_moments, until},
    steps::{Reading, Steps, intervals},
    timeline::{TimeSpan, sum},
};

/// As many as the daemon keeps for a stack, and as the search for leaks expects.
const STACK_POINTS: usize = 32;

fn push(timeline: &mut Timeline, start_ns: u64, max_bytes: u64, end_bytes: u64) {
    timeline.start_ns.push(start_ns);
    timeline.max_bytes.push(max_bytes);
    timeline.end_bytes.push(end_bytes);
}

/// Keeps the intervals that reach into the span. What was live before it is its first point.
pub fn clip(timeline: &mut Timeline, span: TimeSpan) {
    let mut part = Timeline { interval_ns: timeline.interval_ns, ..Timeline::default() };
    let all = intervals(Some(timeline));
    let mut inside =
        all.filter(|it| it.span.to_ns > span.from_ns && it.span.from_ns <= span.to_ns).peekable();
    if inside.peek().is_none_or(|first| first.span.from_ns > span.from_ns)
        && let carried @ 1.. = Reading::AtMost.at(Some(timeline), span.from_ns)
    {
        push(&mut part, span.from_ns, carried, carried);
    }
    inside.for_each(|it| push(&mut part, it.span.from_ns.max(span.from_ns), it.max, it.end));
    *timeline = part;
}

/// Makes a clipped timeline end with what the window's counters say is live, and reach their peak. Its last interval can
/// reach beyond the window, and the counters can be those of a moment just outside it.
pub fn agree(timeline: &mut Timeline, counters: Counters, span: TimeSpan) {
    if timeline.start_ns.is_empty() && counters.peak_bytes.max(counters.live_bytes) > 0 {
        push(timeline, span.to_ns, 0, 0);
    }
    if let Some((max, end)) = timeline.max_bytes.last_mut().zip(timeline.end_bytes.last_mut()) {
        (*max, *end) = (counters.live_bytes.max(*max), counters.live_bytes);
    }
    if let Some(highest) = timeline.max_bytes.iter_mut().max() {
        *highest = counters.peak_bytes.max(*highest);
    }
}

/// Clips a stack's timeline, or makes it anew from its samples if those are finer. The usage has the window's counters.
pub fn narrow(usage: &mut Usage, domain: &Domain, span: TimeSpan) {
    let is_finer = |timeline: &Timeline| {
        has_moments(domain) && !usage.samples.is_empty() && domain.moment_interval_ns < timeline.interval_ns
    };
    let is_few = |timeline: &Timeline| span.duration_ns() / timeline.interval_ns < STACK_POINTS as u64 / 2;
    if usage.timeline.as_ref().is_some_and(|it| is_finer(it) && is_few(it)) {
        let empty = Timeline { interval_ns: domain.moment_interval_ns, ..Timeline::default() };
        usage.timeline = Some(from_samples(usage, domain, span).unwrap_or(empty));
    } else if let Some(timeline) = &mut usage.timeline {
        clip(timeline, span);
    }
    if let Some(timeline) = &mut usage.timeline {
        agree(timeline, usage.counters.unwrap_or_default(), span);
    }
}

/// Its maxima are upper bounds, like those of the timeline that it replaces. Between two moments, the stack has held no
/// more than at the first and what it then allocated.
fn from_samples(usage: &Usage, domain: &Domain, span: TimeSpan) -> Option<Timeline> {
    let moments = &domain.moments;
    let mut timeline = Timeline { interval_ns: domain.moment_interval_ns, ..Timeline::default() };
    let first = moments.partition_point(|it| it.from_ns <= span.from_ns).saturating_sub(1);
    let coarse = Steps::of([usage.timeline.as_ref()], Reading::AtMost);
    let mut last = Counters::default();
    let mut since_ns = span.from_ns;
    for (at, moment) in moments.iter().enumerate().skip(first) {
        let now = at_moment(usage, moments, Some(at));
        let gained = if moment.from_ns <= span.from_ns {
            0
        } else {
            now.allocated_bytes.saturating_sub(last.allocated_bytes)
        };
        let between = TimeSpan { from_ns: since_ns, to_ns: moment.from_ns.clamp(since_ns, span.to_ns) };
        let most =
            last.live_bytes.saturating_add(gained).min(moment.high_bytes).min(coarse.highest(between).1);
        let end = if moment.from_ns <= span.to_ns { now.live_bytes } else { last.live_bytes };
        if gained > 0 || end != last.live_bytes {
            let since = between.to_ns - span.from_ns;
            push(&mut timeline, span.from_ns + since - since % domain.moment_interval_ns, most.max(end), end);
        }
        last = now;
        since_ns = until(moment).max(since_ns);
        if since_ns > span.to_ns {
            break;
        }
    }
    let mut timeline = sum(&[&timeline], STACK_POINTS)?;
    timeline.start_ns.iter_mut().for_each(|start| *start = span.from_ns.max(*start));
    Some(timeline)
}
