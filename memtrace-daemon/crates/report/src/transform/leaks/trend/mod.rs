//! Whether a stack's live bytes keep growing, and how fast.
//!
//! Only memory that is never given back counts. So the test is on the timeline's *floor*: at each time, the least
//! that was live from then on. The floor is a ramp for a leak, and a single step for a cache. For a sawtooth, where
//! memory builds up and is freed in cycles, it is flat apart from the last cycle.

mod jumps;
mod teeth;

use memtrace_proto::Timeline;

use crate::model::timeline::TimeSpan;

/// The shapes of growth, the most suspect first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Shape {
    /// It has grown for most of the time, and keeps its rate.
    Steady,
    /// It began lately: a leak, or a cache that is not yet full.
    Recent,
    /// It still grows, at under half its usual rate.
    Slowing,
    /// It grew steadily until its whole process fell idle.
    Idle,
    /// It rose at once, and has stayed. Only [`Trend::step`] finds it.
    Step,
}

impl Shape {
    /// Its name in the JSON report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Steady => "steady",
            Self::Recent => "recent",
            Self::Slowing => "slowing",
            Self::Idle => "idle",
            Self::Step => "step",
        }
    }
}

/// What happened at the end of a timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The process went on.
    StillRunning,
    /// The process exited or exec'd, and may have freed even its leaks just before.
    Exit,
}

/// Growth that lasts.
#[derive(Clone, Copy, Debug)]
pub struct Trend {
    /// How it grows.
    pub shape: Shape,
    /// Whether it is a table that doubles. Its rate is then the mean, since it gains nothing between two doublings.
    pub doubles: bool,
    /// How fast it grows. A step has no rate.
    pub bytes_per_minute: f64,
    /// What the growth has added.
    pub grown_bytes: u64,
    /// From when the growth began until it was last seen.
    pub span: TimeSpan,
}

/// Growth that has lasted for less than this is a moment, and has no rate.
const MIN_GROWING_NS: f64 = 1.5e9;
/// A floor that rises fewer times than this has steps, not growth.
const MIN_RISES: usize = 4;
/// The share of the traced time that steady growth must cover. A sawtooth's last cycle covers under half.
pub(super) const STEADY_SHARE: f64 = 0.6;
/// If bursts above the floor take more than this share of the time since the first rise, they are the cycles of a sawtooth.
const SAWTOOTH_SHARE: f64 = 0.3;
/// The share of the traced time, at its end, in which an exiting process may be freeing its memory.
const TEARDOWN_SHARE: f64 = 0.15;
/// The rate is taken from at most this many rises, since that compares every pair of them.
const MAX_RISES: usize = 64;

/// One interval of a timeline.
#[derive(Clone, Copy)]
struct Point {
    /// When the interval ends.
    time: f64,
    /// The most that was live in it.
    max: f64,
    /// What was live at its end.
    end: f64,
}

/// A step up of the floor.
struct Rise {
    time: f64,
    /// The floor after it.
    floor: f64,
}

/// Drops the points in which an exiting process freed its memory: those after the last maximum near the end. Returns
/// the time at which the points now end.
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
    let before_it = before(at);
    points.truncate(at + 1);
    // A table that has just doubled held its old half too, for a moment. Any other maximum is what there was to free.
    if points[at].end < 1.4 * before_it {
        points[at].end = points[at].max;
    }
    points[at].time
}

/// For each point, the least `value` from there on.
fn floor(points: &[Point], value: fn(&Point) -> f64) -> Vec<f64> {
    let mut floor: Vec<_> = points.iter().map(value).collect();
    (1..floor.len()).rev().for_each(|at| floor[at - 1] = floor[at - 1].min(floor[at]));
    floor
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

/// The median of the slopes between any two rises (the Theil-Sen estimator), which one large step doesn't move.
fn median_rate(rises: &[Rise]) -> f64 {
    let rises: Vec<_> = rises.iter().step_by(rises.len().div_ceil(MAX_RISES)).collect();
    let pairs = rises.iter().enumerate().flat_map(|(at, a)| rises[at + 1..].iter().map(move |b| (a, b)));
    median(
        pairs
            .filter(|(a, b)| b.time > a.time)
            .map(|(a, b)| (b.floor - a.floor) / (b.time - a.time))
            .collect(),
    )
}

/// How many of the first rises are only the troughs of a sawtooth, and so no part of the growth in its last cycle.
/// `risen` has the indexes of the points at which the floor rises.
fn sawtooth_troughs(points: &[Point], floor: &[f64], risen: &[usize], to: f64) -> usize {
    let mut time_in_bursts = 0.0;
    let mut troughs = 0;
    for (number, pair) in (1..).zip(risen.windows(2)) {
        let between = &points[pair[0]..pair[1]];
        let halfway = floor[pair[0]].midpoint(floor[floor.len() - 1]);
        if between.iter().any(|point| point.max > halfway) {
            time_in_bursts += points[pair[1]].time - between[0].time;
            troughs = number;
        }
    }
    let rising = risen.first().map_or(0.0, |&at| to - points[at].time);
    if time_in_bursts > rising * SAWTOOTH_SHARE { troughs } else { 0 }
}

/// A timeline without its process's teardown.
struct Curve {
    points: Vec<Point>,
    interval: f64,
    from: f64,
    to: f64,
    /// From when the process may have been exiting. Infinite if it has not exited.
    teardown_from: f64,
}

impl Trend {
    /// The trend of a timeline that was recorded over `traced`. `None` if there is no growth that lasts to the end.
    pub fn of(timeline: &Timeline, traced: TimeSpan, ending: Ending) -> Option<Self> {
        let curve = Curve::new(timeline, traced, ending);
        curve.doubling().unwrap_or_else(|| curve.ramp().or_else(|| curve.rising_teeth()))
    }

    /// The largest step that the timeline took after its start-up, and has kept.
    pub fn step(timeline: &Timeline, traced: TimeSpan, ending: Ending) -> Option<Self> {
        Curve::new(timeline, traced, ending).step()
    }
}

impl Curve {
    fn new(timeline: &Timeline, traced: TimeSpan, ending: Ending) -> Self {
        let interval = timeline.interval_ns as f64;
        let from = traced.from_ns as f64;
        let mut to = traced.to_ns as f64;
        let mut points: Vec<_> = (timeline.start_ns.iter().zip(&timeline.max_bytes).zip(&timeline.end_bytes))
            .map(|((&start, &max), &end)| Point {
                time: to.min(start as f64 + interval),
                max: max as f64,
                end: end as f64,
            })
            .collect();
        let mut teardown_from = f64::INFINITY;
        if ending == Ending::Exit {
            teardown_from = to - (to - from) * TEARDOWN_SHARE;
            to = cut_teardown(&mut points, interval, from, to);
        }
        Self { points, interval, from, to, teardown_from }
    }

    fn span_from(&self, began: f64) -> TimeSpan {
        TimeSpan { from_ns: began.max(self.from) as u64, to_ns: self.to as u64 }
    }

    /// Whether growth that began then covers enough of the trace to be steady.
    fn is_long(&self, began: f64) -> bool {
        self.to - began >= (self.to - self.from) * STEADY_SHARE
    }

    /// Growth in many small rises.
    fn ramp(&self) -> Option<Trend> {
        let &Self { ref points, interval, to, teardown_from, .. } = self;
        // Take the floor of the maxima. The values at the ends of intervals can alias with a fast sawtooth, and look
        // like a ramp.
        let highs = floor(points, |point| point.max);
        let mut risen: Vec<_> = (1..points.len()).filter(|&at| highs[at] > highs[at - 1]).collect();
        risen.drain(..sawtooth_troughs(points, &highs, &risen, to));
        let [first, .., second_last, last] = risen[..] else { return None };
        // A process can take a while to exit, in which nothing grows.
        let is_exiting = points[last].time >= teardown_from && to - points[last].time > interval;
        let to = if is_exiting { points[last].time } else { to };
        let growth = highs[last] - highs[first - 1];
        let began = points[first].time - interval;
        let jitter =
            median(points.iter().zip(&highs).skip(first - 1).map(|(point, high)| point.max - high).collect());
        // A buffer that is larger each time, but is always freed, raises only the maxima. A leak raises the ends too.
        let ends = floor(points, |point| point.end);
        let is_kept = |twelfths: usize| {
            let at = first + (last - first) * twelfths / 12;
            ends[at] - ends[0] >= (highs[at] - highs[first - 1]) / 4.0
        };
        let is_moment = points[last].time - points[first].time < MIN_GROWING_NS;
        // Under a fast sawtooth the ends can stand still for a while, so the early look has two chances.
        let is_kept = (is_kept(4) || is_kept(6)) && is_kept(9);
        if risen.len() < MIN_RISES || is_moment || growth < 4.0 * jitter || !is_kept {
            return None;
        }

        // Growth has stopped if the rate from some rise up to the end is far below the usual one. The latest rises
        // don't count here, since the next one may just be due.
        let rises: Vec<_> =
            risen.iter().map(|&at| Rise { time: points[at].time, floor: highs[at] }).collect();
        let lately = ((to - began) / 5.0)
            .max(2.2 * (points[last].time - points[second_last].time).min((to - began) / 4.0));
        let earlier = rises.iter().filter(|rise| rise.time <= to - lately);
        let lowest =
            earlier.map(|rise| (highs[last] - rise.floor) / (to - rise.time)).min_by(f64::total_cmp)?;
        let usual = median_rate(&rises);
        if lowest <= usual / 20.0 {
            return None;
        }
        // A short climb back to an earlier level is one more cycle of a sawtooth.
        let was_as_high = points[..first]
            .iter()
            .any(|point| point.max * 1.25 >= highs[last] && point.max - highs[first - 1] > growth / 2.0);
        let (shape, rate) = match (self.is_long(began), lowest >= usual / 2.0) {
            (false, _) if was_as_high => return None,
            (_, false) => (Shape::Slowing, lowest),
            (true, true) => (Shape::Steady, usual),
            (false, true) => (Shape::Recent, usual),
        };
        // A step on the way, or the last tooth of a sawtooth, is no part of the growth.
        let by_rate = usual * (to - began);
        (rate > 0.0).then_some(Trend {
            shape,
            doubles: false,
            bytes_per_minute: rate * 60e9,
            grown_bytes: if growth > 1.15 * by_rate { by_rate } else { growth } as u64,
            span: TimeSpan { to_ns: to as u64, ..self.span_from(began) },
        })
    }
}
