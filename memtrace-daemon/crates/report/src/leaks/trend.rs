//! Whether a stack's live bytes keep growing, and how fast.
//!
//! Only what is never given back counts: at each time, the least that was live from then on. That floor is a ramp
//! for a leak, one step for a cache, and flat for a sawtooth, apart from its last tooth.

use memtrace_proto::Timeline;

/// The shapes of growth, the most suspect first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shape {
    /// It has grown for most of the time, and keeps its pace.
    Steady,
    /// It began lately: a leak, or a cache that is not yet full.
    Recent,
    /// It still grows, at under half its usual pace.
    Slowing,
    /// It grew steadily until its whole process fell idle.
    Idle,
}

#[derive(Clone, Copy, Debug)]
pub struct Trend {
    pub shape: Shape,
    pub bytes_per_minute: f64,
    /// When the growth began, and when it was last seen.
    pub from_ns: u64,
    pub to_ns: u64,
}

/// Fewer rises than this are steps, not growth.
const MIN_RISES: usize = 4;
/// The share of a process's life that steady growth covers. A sawtooth's last tooth covers under half.
const STEADY_SHARE: f64 = 0.6;
/// The share of its life for which bursts can hide the floor, and not be taken for teeth.
const TOOTH_SHARE: f64 = 0.3;
/// The share of its life in which an ending process may be freeing its memory.
const TEARDOWN_SHARE: f64 = 0.15;
/// The pace is taken from at most this many rises.
const MAX_RISES: usize = 64;

#[derive(Clone, Copy)]
struct Point {
    /// The end of the interval.
    time: f64,
    max: f64,
    end: f64,
}

/// Ends the points at the last high before the process's end, and returns the time of that.
fn cut_teardown(points: &mut Vec<Point>, interval: f64, from: f64, to: f64) -> f64 {
    let first = points.partition_point(|point| point.time < to - (to - from) * TEARDOWN_SHARE);
    let before = |at: usize| at.checked_sub(1).map_or(0.0, |at| points[at].end);
    let high = |at: usize| points[at].max.max(before(at));
    let Some(at) = (first..points.len()).rev().max_by(|&a, &b| high(a).total_cmp(&high(b))) else {
        return to;
    };
    if high(at) <= before(points.len()) {
        return to;
    }
    if points[at].max <= before(at) {
        let time = (points[at].time - interval).max(at.checked_sub(1).map_or(from, |at| points[at].time));
        points.truncate(at);
        return time;
    }
    points.truncate(at + 1);
    points[at].end = points[at].max;
    points[at].time
}

/// For each point, the least value from there on.
fn floor(points: &[Point], value: fn(&Point) -> f64) -> Vec<f64> {
    let mut floor: Vec<_> = points.iter().map(value).collect();
    (1..floor.len()).rev().for_each(|at| floor[at - 1] = floor[at - 1].min(floor[at]));
    floor
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

/// The median of the slopes between any two rises, which one large step doesn't move.
fn usual_pace(rises: &[(f64, f64)]) -> f64 {
    let rises: Vec<_> = rises.iter().step_by(rises.len().div_ceil(MAX_RISES)).collect();
    let pairs = rises.iter().enumerate().flat_map(|(at, a)| rises[at + 1..].iter().map(move |b| (a, b)));
    median(pairs.filter(|(a, b)| b.0 > a.0).map(|(a, b)| (b.1 - a.1) / (b.0 - a.0)).collect())
}

/// How many of the rises are only the troughs of a sawtooth, and no part of its last tooth's growth.
fn teeth(points: &[Point], floor: &[f64], risen: &[usize], life: f64) -> usize {
    let mut hidden = 0.0;
    let mut troughs = 0;
    for (place, pair) in (1..).zip(risen.windows(2)) {
        let above = &points[pair[0]..pair[1]];
        let halfway = floor[pair[0]].midpoint(floor[floor.len() - 1]);
        if above.iter().any(|point| point.max > halfway) {
            (hidden, troughs) = (hidden + points[pair[1]].time - above[0].time, place);
        }
    }
    if hidden > life * TOOTH_SHARE { troughs } else { 0 }
}

/// The process was watched from `from_ns` to `to_ns`, and then `ended` or not. `None` if there is no growth that
/// lasts to the end.
pub fn judge(timeline: &Timeline, from_ns: u64, to_ns: u64, ended: bool) -> Option<Trend> {
    let interval = timeline.interval_ns as f64;
    let from = from_ns as f64;
    let mut to = to_ns as f64;
    let mut points: Vec<_> = (timeline.start_ns.iter().zip(&timeline.max_bytes).zip(&timeline.end_bytes))
        .map(|((&start, &max), &end)| Point {
            time: to.min(start as f64 + interval),
            max: max as f64,
            end: end as f64,
        })
        .collect();
    if ended {
        to = cut_teardown(&mut points, interval, from, to);
    }
    // The maxima, because the ends of intervals can beat with a fast sawtooth and look like a ramp.
    let highs = floor(&points, |point| point.max);
    let mut risen: Vec<_> = (1..points.len()).filter(|&at| highs[at] > highs[at - 1]).collect();
    risen.drain(..teeth(&points, &highs, &risen, to - from));
    let [first, .., second_last, last] = risen[..] else { return None };
    let growth = highs[last] - highs[first - 1];
    let began = points[first].time - interval;
    let jitter =
        median(points.iter().zip(&highs).skip(first - 1).map(|(point, high)| point.max - high).collect());
    // A buffer that is larger each time, and is freed each time, raises only the maxima.
    let ends = floor(&points, |point| point.end);
    let kept = ends[(first + (last - first) * 3 / 4).min(last)] - ends[0];
    if risen.len() < MIN_RISES || growth < 4.0 * jitter || kept < growth / 8.0 {
        return None;
    }

    // The lowest pace from any rise up to the end. The last few don't count, as the next may just be due.
    let rises: Vec<_> = risen.iter().map(|&at| (points[at].time, highs[at])).collect();
    let lately = ((to - began) / 5.0)
        .max(2.2 * (points[last].time - points[second_last].time).min((to - began) / 4.0));
    let earlier = rises.iter().filter(|(time, _)| *time <= to - lately);
    let lowest = earlier.map(|(time, high)| (highs[last] - high) / (to - time)).min_by(f64::total_cmp)?;
    let usual = usual_pace(&rises);
    if lowest <= usual / 20.0 {
        return None;
    }
    let is_long = to - began >= (to - from) * STEADY_SHARE;
    let was_as_high = points[..first]
        .iter()
        .any(|point| point.max * 1.25 >= highs[last] && point.max - highs[first - 1] > growth / 2.0);
    let (shape, pace) = match (is_long, lowest >= usual / 2.0) {
        (false, _) if was_as_high => return None,
        (_, false) => (Shape::Slowing, lowest),
        (true, true) => (Shape::Steady, usual),
        (false, true) => (Shape::Recent, usual),
    };
    (pace > 0.0).then_some(Trend {
        shape,
        bytes_per_minute: pace * 60e9,
        from_ns: began.max(from) as u64,
        to_ns: to as u64,
    })
}
