//! Adding up and resampling timelines of live bytes.

use std::collections::BTreeMap;

use memtrace_proto::Timeline;

/// A stretch of time, in nanoseconds since the trace began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeSpan {
    /// Its start.
    pub from_ns: u64,
    /// Its end.
    pub to_ns: u64,
}

impl TimeSpan {
    /// How long it lasts.
    pub fn duration_ns(self) -> u64 {
        self.to_ns.saturating_sub(self.from_ns)
    }

    /// The shortest span that covers both.
    pub fn union(self, other: Self) -> Self {
        Self { from_ns: self.from_ns.min(other.from_ns), to_ns: self.to_ns.max(other.to_ns) }
    }
}

/// What happens to a sum of timelines in one interval.
#[derive(Default)]
struct Step {
    /// How far its last value is from that of the interval before.
    change: i128,
    /// How far its maximum lies above its last value.
    overshoot: i128,
}

/// The sum, in intervals as wide as the widest part's, or wider if it would have more than `limit` points.
/// Its maxima are upper bounds, since those of the parts need not coincide.
pub(crate) fn sum(parts: &[&Timeline], limit: usize) -> Option<Timeline> {
    let widest = parts.iter().max_by_key(|part| part.interval_ns)?;
    // Align the intervals with the widest part's last one. Its first may have been clipped to the start of the trace.
    let origin = i128::from(widest.start_ns.last().copied().unwrap_or(0));
    let mut interval = widest.interval_ns.max(1);
    loop {
        let start_of =
            |time: u64| time.saturating_sub((i128::from(time) - origin).rem_euclid(interval.into()) as u64);
        let mut steps = BTreeMap::<u64, Step>::new();
        for part in parts {
            let mut before = 0;
            let mut at = 0;
            for run in part.start_ns.chunk_by(|&a, &b| start_of(a) == start_of(b)) {
                let max = part.max_bytes[at..at + run.len()].iter().copied().max().unwrap_or(0);
                at += run.len();
                let end = part.end_bytes[at - 1];
                let step = steps.entry(start_of(run[0])).or_default();
                step.change += i128::from(end) - i128::from(before);
                step.overshoot += i128::from(max.saturating_sub(end));
                before = end;
            }
        }
        if steps.len() > limit && interval <= u64::MAX / 2 {
            interval *= 2;
            continue;
        }
        let mut sum = Timeline { interval_ns: interval, ..Timeline::default() };
        let mut end = 0;
        for (start, Step { change, overshoot }) in steps {
            end += change;
            sum.start_ns.push(start);
            sum.max_bytes.push((end + overshoot).clamp(0, u64::MAX.into()) as u64);
            sum.end_bytes.push(end.clamp(0, u64::MAX.into()) as u64);
        }
        return Some(sum);
    }
}

/// The most that was live in each of `slices` equal parts of the span.
pub fn resample(timeline: &Timeline, span: TimeSpan, slices: usize) -> Vec<u64> {
    let edge = |slice: usize| {
        span.from_ns + (u128::from(span.duration_ns()) * slice as u128 / slices as u128) as u64
    };
    let most = |slice: usize| {
        let first = timeline
            .start_ns
            .partition_point(|start| start.saturating_add(timeline.interval_ns) <= edge(slice));
        let after = timeline.start_ns.partition_point(|&start| start < edge(slice + 1));
        let within = timeline.max_bytes.get(first..after).and_then(|maxima| maxima.iter().copied().max());
        within.or(first.checked_sub(1).map(|last| timeline.end_bytes[last])).unwrap_or(0)
    };
    (0..slices).map(most).collect()
}

/// When the most bytes were held at once, and how many, if each is held throughout its span.
pub(crate) fn most_at_once(held: impl IntoIterator<Item = (TimeSpan, u64)>) -> (u64, u64) {
    let changes = |(span, bytes): (TimeSpan, u64)| {
        [(span.from_ns, -i128::from(bytes)), (span.to_ns, i128::from(bytes))]
    };
    // At one time, what begins comes before what ends.
    let mut releases = Vec::from_iter(held.into_iter().flat_map(changes));
    releases.sort_unstable();
    let sums = releases.into_iter().scan(0, |sum, (time_ns, released)| {
        *sum -= released;
        Some((*sum, time_ns))
    });
    sums.max().map_or((0, 0), |(sum, time_ns)| (time_ns, sum.try_into().unwrap_or(u64::MAX)))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn timeline(interval_ns: u64, points: &[(u64, u64, u64)]) -> Timeline {
        Timeline {
            interval_ns,
            start_ns: points.iter().map(|it| it.0).collect(),
            max_bytes: points.iter().map(|it| it.1).collect(),
            end_bytes: points.iter().map(|it| it.2).collect(),
        }
    }

    #[test]
    fn a_sum_takes_the_widest_intervals_and_carries_values_on() {
        let wide = timeline(4, &[(1, 10, 10), (9, 30, 20)]);
        let narrow = timeline(1, &[(2, 5, 1), (4, 2, 2), (6, 3, 3)]);
        assert_eq!(sum(&[&narrow, &wide], 9), Some(timeline(4, &[(1, 15, 12), (5, 13, 13), (9, 33, 23)])));
        assert_eq!(sum(&[&narrow, &wide], 2), Some(timeline(8, &[(1, 15, 13), (9, 33, 23)])));
    }

    #[test]
    fn a_value_lasts_until_the_next_change() {
        assert_eq!(
            resample(&timeline(10, &[(10, 9, 4), (40, 7, 0)]), TimeSpan { from_ns: 0, to_ns: 60 }, 6),
            [0, 9, 4, 4, 7, 0]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn each_interval_of_a_sum_ends_at_the_sum_of_its_parts(
            parts in vec((0..6u32, vec((1..9u64, 0..1000u64), 1..20)), 1..6),
            limit in 2..40usize,
        ) {
            let build = |(doublings, steps): &(u32, Vec<(u64, u64)>)| {
                let starts = steps.iter().scan(0, |start, &(wait, end)| {
                    *start += wait << doublings;
                    Some((*start, end, end))
                });
                timeline(1 << doublings, &Vec::from_iter(starts))
            };
            let parts: Vec<_> = parts.iter().map(build).collect();
            let sum = sum(&Vec::from_iter(&parts), limit).unwrap();
            prop_assert!(sum.start_ns.len() <= limit);
            // The first interval may have been clipped to start at 0.
            for (start, end) in sum.start_ns.iter().zip(&sum.end_bytes).filter(|(start, _)| **start > 0) {
                let last = |part: &Timeline| part.start_ns.iter().rposition(|&it| it < start + sum.interval_ns);
                prop_assert_eq!(*end, parts.iter().filter_map(|part| Some(part.end_bytes[last(part)?])).sum::<u64>());
            }
        }
    }
}
