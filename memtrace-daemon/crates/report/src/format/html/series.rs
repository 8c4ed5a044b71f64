//! Timelines as the page reads them.

use memtrace_proto::Timeline;
use serde::Serialize;

/// A [`Timeline`] in microseconds, which JavaScript's numbers hold exactly.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Series {
    width: u64,
    start: Vec<u64>,
    max: Vec<u64>,
    end: Vec<u64>,
}

/// One interval of a timeline.
pub struct Point {
    pub start_ns: u64,
    /// The most that was live in it.
    pub max: u64,
    /// What was live at its end.
    pub end: u64,
}

pub fn microseconds(nanoseconds: u64) -> u64 {
    nanoseconds / 1000
}

impl Series {
    /// `None` if there is nothing to draw.
    pub fn of(timeline: Option<&Timeline>, limit: usize) -> Option<Self> {
        let it = timeline?;
        let points = it.start_ns.iter().zip(&it.max_bytes).zip(&it.end_bytes);
        Self::new(it.interval_ns, points.map(|((&start_ns, &max), &end)| Point { start_ns, max, end }), limit)
    }

    /// Intervals widen until there are at most `limit`.
    pub fn new(interval_ns: u64, points: impl Iterator<Item = Point>, limit: usize) -> Option<Self> {
        let mut points = Vec::from_iter(points);
        let mut width = interval_ns.max(1);
        while points.len() > limit && width < u64::MAX {
            width = width.saturating_mul(2);
            points.iter_mut().for_each(|point| point.start_ns -= point.start_ns % width);
            points.dedup_by(|later, earlier| {
                let same = later.start_ns <= earlier.start_ns;
                if same {
                    earlier.max = earlier.max.max(later.max);
                    earlier.end = later.end;
                }
                same
            });
        }
        (!points.is_empty()).then(|| Self {
            width: microseconds(width),
            start: points.iter().map(|point| microseconds(point.start_ns)).collect(),
            max: points.iter().map(|point| point.max).collect(),
            end: points.iter().map(|point| point.end).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widening_keeps_the_peak_and_the_last_value() {
        let points = || {
            [[0, 5, 1], [1000, 90, 2], [2000, 4, 4], [7000, 8, 3]].map(|[start_ns, max, end]| Point {
                start_ns,
                max,
                end,
            })
        };
        let expected = Series { width: 4, start: vec![0, 4], max: vec![90, 8], end: vec![4, 3] };
        assert_eq!(Series::new(1000, points().into_iter(), 2), Some(expected));
        assert_eq!(Series::new(1000, points().into_iter(), 4).unwrap().max, [5, 90, 4, 8]);
    }
}
