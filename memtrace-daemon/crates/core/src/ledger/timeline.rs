//! Live bytes over time, in a fixed amount of memory.

/// The narrowest interval is 2^20 ns, about a millisecond.
const FINEST: u32 = 20;

/// An interval in which the value changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Point {
    /// When it began.
    pub start: u64,
    /// The highest value that was set in it.
    pub max: u64,
    /// The value at its end.
    pub end: u64,
}

/// A value over time. Its intervals double in length whenever they become too many.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Timeline {
    /// How often the intervals have doubled.
    doublings: u32,
    points: Vec<Point>,
}

impl Timeline {
    /// The length of each interval, in nanoseconds.
    pub fn interval(&self) -> u64 {
        1 << (FINEST + self.doublings)
    }

    /// The intervals in which the value changed, oldest first.
    pub fn points(&self) -> &[Point] {
        &self.points
    }

    /// How often the intervals have doubled.
    pub(super) fn doublings(&self) -> u32 {
        self.doublings
    }

    /// Empties it, to be filled with the points of one whose intervals have doubled so often.
    pub(super) fn clear(&mut self, doublings: u32) {
        self.doublings = doublings;
        self.points.clear();
    }

    /// Adds a point that such a timeline had.
    pub(super) fn push(&mut self, point: Point) {
        self.points.push(point);
    }

    /// Notes a new value, and widens the intervals if that takes more than `limit` points.
    #[inline]
    pub fn record(&mut self, time: u64, value: u64, limit: usize) {
        match self.points.last() {
            Some(last) if time.saturating_sub(last.start) < self.interval() => {}
            _ => self.open_interval(time, limit),
        }
        if let Some(last) = self.points.last_mut() {
            last.max = last.max.max(value);
            last.end = value;
        }
    }

    /// Adds another timeline. The maxima of the sum are upper bounds, since those of the two need not coincide.
    pub(crate) fn add(&mut self, mut other: Self, limit: usize) {
        while self.doublings != other.doublings {
            if self.doublings < other.doublings { self.widen() } else { other.widen() }
        }
        let mut sides =
            [std::mem::take(&mut self.points), other.points].map(|points| (points.into_iter().peekable(), 0));
        while let Some(start) = sides.iter_mut().filter_map(|(points, _)| Some(points.peek()?.start)).min() {
            let mut sum = Point { start, max: 0, end: 0 };
            for (points, value) in &mut sides {
                let point = points.next_if(|it| it.start == start).unwrap_or(Point {
                    start,
                    max: *value,
                    end: *value,
                });
                *value = point.end;
                sum.max = sum.max.saturating_add(point.max);
                sum.end = sum.end.saturating_add(point.end);
            }
            self.points.push(sum);
        }
        while self.points.len() > limit {
            self.widen();
        }
    }

    #[cold]
    fn open_interval(&mut self, time: u64, limit: usize) {
        while self.points.len() >= limit {
            self.widen();
        }
        let start = time & !(self.interval() - 1);
        if self.points.last().is_none_or(|last| last.start < start) {
            self.points.push(Point { start, max: 0, end: 0 });
        }
    }

    fn widen(&mut self) {
        self.doublings += 1;
        let mask = !(self.interval() - 1);
        for point in &mut self.points {
            point.start &= mask;
        }
        self.points.dedup_by(|later, earlier| {
            let same = later.start == earlier.start;
            if same {
                earlier.max = earlier.max.max(later.max);
                earlier.end = later.end;
            }
            same
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widening_keeps_each_intervals_maximum_and_end() {
        let changes: Vec<(u64, u64)> = (0..10_000).map(|n| (n * n * 700, n * 7919 % 1013)).collect();
        let mut timeline = Timeline::default();
        for &(time, value) in &changes {
            timeline.record(time, value, 32);
        }
        let interval = timeline.interval();
        let expected: Vec<Point> = changes
            .chunk_by(|a, b| a.0 / interval == b.0 / interval)
            .map(|chunk| Point {
                start: chunk[0].0 / interval * interval,
                max: chunk.iter().map(|change| change.1).max().unwrap(),
                end: chunk.last().unwrap().1,
            })
            .collect();
        assert_eq!(timeline.points(), expected);
        assert!((16..=32).contains(&expected.len()));
    }

    #[test]
    fn a_sum_carries_each_value_through_the_others_changes() {
        let [mut first, second] = [[(1, 10), (5, 4)], [(3, 7), (5, 1)]].map(|changes| {
            let mut timeline = Timeline::default();
            changes.into_iter().for_each(|(time, value)| timeline.record(time << FINEST, value, 32));
            timeline
        });
        first.add(second, 32);
        let found: Vec<_> = first.points().iter().map(|it| (it.start >> FINEST, it.max, it.end)).collect();
        assert_eq!(found, [(1, 10, 10), (3, 17, 17), (5, 5, 5)]);
    }

    #[test]
    fn a_late_event_joins_the_last_interval() {
        let mut timeline = Timeline::default();
        timeline.record(5 << FINEST, 10, 32);
        timeline.record(1 << FINEST, 4, 32);
        assert_eq!(timeline.points(), [Point { start: 5 << FINEST, max: 10, end: 4 }]);
    }
}
