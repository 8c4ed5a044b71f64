//! What timelines say for certain about each instant, whatever the widths of their intervals.

use memtrace_proto::Timeline;

use super::timeline::TimeSpan;

/// One interval of a timeline.
#[derive(Clone, Copy)]
pub struct Interval {
    /// Its first nanosecond, and its last. The last has the value `end`.
    pub span: TimeSpan,
    /// What was live before it.
    pub before: u64,
    /// The most after a change in it.
    pub max: u64,
    pub end: u64,
}

fn interval(timeline: &Timeline, at: usize) -> Interval {
    let from_ns = timeline.start_ns[at];
    // The first may have been clipped to the start of the trace.
    let next = timeline.start_ns.get(at + 1).copied().unwrap_or(u64::MAX);
    let to_ns = next.min(from_ns.saturating_add(timeline.interval_ns)).saturating_sub(1).max(from_ns);
    let before = at.checked_sub(1).map_or(0, |at| timeline.end_bytes[at]);
    Interval {
        span: TimeSpan { from_ns, to_ns },
        before,
        max: timeline.max_bytes[at],
        end: timeline.end_bytes[at],
    }
}

pub fn intervals(timeline: Option<&Timeline>) -> impl Iterator<Item = Interval> + Clone {
    timeline.into_iter().flat_map(|it| (0..it.start_ns.len()).map(|at| interval(it, at)))
}

/// What to take for the bytes inside an interval, where a timeline doesn't know them.
#[derive(Clone, Copy)]
pub enum Reading {
    AtMost,
    /// Nothing: that is all that is certain.
    AtLeast,
    /// What there was at both of its ends.
    Likely,
}

impl Reading {
    fn inside(self, it: Interval) -> u64 {
        match self {
            Self::AtMost => it.max.max(it.before),
            Self::AtLeast => 0,
            Self::Likely => it.before.min(it.end),
        }
    }

    pub fn at(self, timeline: Option<&Timeline>, time_ns: u64) -> u64 {
        let Some(timeline) = timeline else { return 0 };
        let begun = timeline.start_ns.partition_point(|&start| start <= time_ns);
        let last = begun.checked_sub(1).map(|at| interval(timeline, at));
        last.map_or(0, |it| if time_ns < it.span.to_ns { self.inside(it) } else { it.end })
    }
}

/// Bytes over time: each value with the time from which it holds. Before the first there are none.
pub struct Steps(Vec<(u64, u64)>);

impl Steps {
    /// The sum of the timelines.
    pub fn of<'a>(timelines: impl IntoIterator<Item = Option<&'a Timeline>>, reading: Reading) -> Self {
        let values = |it: Interval| [(it.span.from_ns, reading.inside(it)), (it.span.to_ns, it.end)];
        Self::sum(timelines.into_iter().map(|timeline| intervals(timeline).flat_map(values)))
    }

    /// The sum of parts that each have values in order of time.
    pub fn sum(parts: impl Iterator<Item = impl Iterator<Item = (u64, u64)>>) -> Self {
        let mut changes = Vec::new();
        for part in parts {
            let mut last = 0;
            for (time, value) in part {
                // They wrap on the way, and come out right.
                changes.extend((value != last).then_some((time, value.wrapping_sub(last))));
                last = value;
            }
        }
        changes.sort_unstable_by_key(|&(time, _)| time);
        let mut sum = 0u64;
        let step = |at_once: &[(u64, u64)]| {
            sum = at_once.iter().fold(sum, |sum, it| sum.wrapping_add(it.1));
            (at_once[0].0, sum)
        };
        Self(changes.chunk_by(|a, b| a.0 == b.0).map(step).collect())
    }

    pub fn at(&self, time_ns: u64) -> u64 {
        self.0.partition_point(|it| it.0 <= time_ns).checked_sub(1).map_or(0, |at| self.0[at].1)
    }

    /// Each value in the span, with the time from which it holds.
    pub fn within(&self, span: TimeSpan) -> impl Iterator<Item = (u64, u64)> {
        let later = &self.0[self.0.partition_point(|it| it.0 <= span.from_ns)..];
        let first = (span.from_ns, self.at(span.from_ns));
        [first].into_iter().chain(later.iter().copied().take_while(move |it| it.0 <= span.to_ns))
    }

    /// The highest value in the span, with the time from which it first holds.
    pub fn highest(&self, span: TimeSpan) -> (u64, u64) {
        self.within(span).reduce(|best, it| if it.1 > best.1 { it } else { best }).unwrap_or_default()
    }
}
