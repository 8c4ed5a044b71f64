//! Growth that comes in jumps: a table that doubles, and a single step.

use super::{Curve, MIN_GROWING_NS, Shape, Trend, floor};

/// By how much hash tables and vectors multiply their size.
const DOUBLING_FACTORS: std::ops::RangeInclusive<f64> = 1.4..=4.5;
/// A table has stopped if the wait for its next doubling is this many times what its last ones foretell.
const OVERDUE: f64 = 1.3;
/// A step takes at most this long, or one interval.
const STEP_NS: f64 = 1e9;
/// Steps in the first tenth of a trace are start-up, within these bounds.
const START_UP_NS: (f64, f64) = (1e9, 60e9);

/// A rise of the floor by more than a tenth.
struct Jump {
    time: f64,
    factor: f64,
}

impl Curve {
    /// `None` unless the timeline is a table's that has doubled at least three times. Then its trend, if it still grows.
    pub(super) fn doubling(&self) -> Option<Option<Trend>> {
        // A table holds its old and its new block for a moment, so the maxima would overstate it.
        let sizes = floor(&self.points, |point| point.end);
        let before = |at: usize| at.checked_sub(1).map_or(0.0, |at| sizes[at]);
        let jumps = Vec::from_iter((0..sizes.len()).filter(|&at| sizes[at] > 1.1 * before(at)));
        let [.., first, second, last] = jumps[..] else { return None };
        let is_flat_between =
            sizes[last - 1] <= 1.1 * sizes[second] && sizes[sizes.len() - 1] <= 1.1 * sizes[last];
        let size = sizes[last];
        let [first, second, last] = [first, second, last]
            .map(|at| Jump { time: self.points[at].time, factor: sizes[at] / before(at) });
        let wait = last.time - second.time;
        let wait_before = second.time - first.time;
        let is_doubling = |jump: &Jump| DOUBLING_FACTORS.contains(&jump.factor);
        // After an attach, the first doubling starts from a block that was not seen. The others must then be regular.
        let is_regular = (last.factor / second.factor - 1.0).abs() < 0.1 && wait > 1.3 * wait_before;
        let starts_well = is_doubling(&first) || first.factor > *DOUBLING_FACTORS.end() && is_regular;
        if !(is_flat_between && starts_well && is_doubling(&second) && is_doubling(&last)) {
            return None;
        }
        let began = self.points[0].time - self.interval;
        // A table that is built anew in each cycle of a sawtooth has been as large before.
        let was_as_large = self.points.iter().any(|point| point.time < first.time && point.end >= size / 2.0);
        let is_overdue = self.to - last.time > OVERDUE * last.factor * (wait + self.interval / 2.0);
        if was_as_large || is_overdue || last.time - began < MIN_GROWING_NS || wait < wait_before / 2.0 {
            return Some(None);
        }
        // At a steady pace, each wait is longer than the last by the table's factor. That says when it was empty.
        let began = began.max(last.time - 1.25 * wait * last.factor / (last.factor - 1.0));
        let shape = if wait > 2.0 * second.factor * (wait_before + self.interval) {
            Shape::Slowing
        } else if self.is_long(began) {
            Shape::Steady
        } else {
            Shape::Recent
        };
        let span = self.span_from(began);
        let grown = size - sizes[0];
        let bytes_per_minute = grown * 60e9 / span.duration_ns() as f64;
        let trend = Trend { shape, doubles: true, bytes_per_minute, grown_bytes: grown as u64, span };
        Some((span.duration_ns() as f64 >= MIN_GROWING_NS).then_some(trend))
    }

    pub(super) fn step(&self) -> Option<Trend> {
        let points = &self.points;
        let levels = floor(points, |point| point.end);
        let level_before = |at: usize| at.checked_sub(1).map_or(0.0, |at| levels[at]);
        let start_up = ((self.to - self.from) / 10.0).clamp(START_UP_NS.0, START_UP_NS.1);
        let first = points.partition_point(|point| point.time - self.interval < self.from + start_up);
        let after = points.partition_point(|point| point.time <= self.to - MIN_GROWING_NS);
        let rise_from = |at: usize| {
            let end = points[..after].partition_point(|point| point.time <= points[at].time + STEP_NS);
            levels[end.max(at + 1) - 1] - level_before(at)
        };
        let rising = (first..after).filter(|&at| levels[at] > level_before(at));
        let at = rising.rev().max_by(|&a, &b| rise_from(a).total_cmp(&rise_from(b)))?;
        let size = rise_from(at);
        let began = points[at].time - self.interval;
        // One part of a climb is no step. Nor is a buffer that has been held as long before, and was freed.
        let shortly_before = points[..at].partition_point(|point| point.time < began - 2.0 * STEP_NS);
        let climb = levels[after - 1] - level_before(shortly_before);
        let halfway = level_before(at) + size / 2.0;
        let earlier = points[..=at].chunk_by(|point, next| {
            point.end >= halfway || point.max >= halfway && next.time - point.time <= 1.5 * self.interval
        });
        let longest_hold = earlier.map(|run| run[run.len() - 1].time - run[0].time).fold(0.0, f64::max);
        (size >= climb / 2.0 && longest_hold < (self.to - began) / 2.0).then(|| Trend {
            shape: Shape::Step,
            doubles: false,
            bytes_per_minute: 0.0,
            grown_bytes: size as u64,
            span: self.span_from(began),
        })
    }
}
