//! One domain's figures for a window, and how accurate they are.

use memtrace_proto::{Counters, Domain, Moment, Usage, resolution::Accuracy};

use super::Part;
use crate::model::{
    past::{at_moment, by_timeline, has_moments, until},
    steps::{Reading, Steps, intervals},
    sum::add_counters,
    timeline::TimeSpan,
};

/// Whether an error is too small to mark. A figure can have two: one of its time, and one of its small stacks.
pub fn is_slight(error: u64, total: u64) -> bool {
    error <= (total / 200).max(64 << 10)
}

/// Where figures are taken from.
#[derive(Clone, Copy)]
pub enum Source {
    /// The counters as they are.
    End,
    /// Their share of the domain's peak.
    Peak,
    /// One of the domain's moments, or the time before the first.
    Moment(Option<usize>),
    /// The timelines at that time.
    Timelines(u64, Reading),
}

/// The answer to one question about the past.
#[derive(Clone, Copy)]
pub struct Answer {
    pub source: Source,
    pub accuracy: Accuracy,
    /// The time that it is of.
    pub time_ns: u64,
    /// How far that can be from the time that was asked for.
    pub distance_ns: u64,
}

impl Answer {
    fn exact(source: Source, time_ns: u64) -> Self {
        Self { source, accuracy: Accuracy::Unspecified, time_ns, distance_ns: 0 }
    }

    fn unless_slight(self, accuracy: Accuracy, error: u64, total: u64) -> Self {
        if is_slight(error, total) || self.accuracy != Accuracy::Unspecified {
            self
        } else {
            Self { accuracy, ..self }
        }
    }
}

/// One domain with its stacks.
pub struct Books<'a> {
    pub domain: &'a Domain,
    pub usages: &'a [Usage],
    pub has_every_stack: bool,
}

fn peak_as_live(counters: Option<Counters>) -> Counters {
    let it = counters.unwrap_or_default();
    Counters { live_bytes: it.peak_bytes, live_count: it.peak_count, ..it }
}

fn live_at(moment: &Moment) -> u64 {
    moment.counters.unwrap_or_default().live_bytes
}

impl Books<'_> {
    pub fn of_stack(&self, usage: &Usage, source: Source) -> Counters {
        match source {
            Source::End => usage.counters.unwrap_or_default(),
            Source::Peak => peak_as_live(usage.counters),
            Source::Moment(moment) => at_moment(usage, &self.domain.moments, moment),
            Source::Timelines(time_ns, reading) => by_timeline(usage, time_ns, reading),
        }
    }

    fn of_stacks(&self, source: Source) -> Counters {
        let mut sum = Counters::default();
        self.usages.iter().for_each(|usage| add_counters(&mut sum, Some(self.of_stack(usage, source))));
        sum
    }

    pub fn total(&self, source: Source) -> Counters {
        match source {
            Source::End => self.domain.counters.unwrap_or_default(),
            Source::Peak => peak_as_live(self.domain.counters),
            Source::Moment(moment) => {
                moment.and_then(|at| self.domain.moments[at].counters).unwrap_or_default()
            }
            Source::Timelines(time_ns, _) => {
                let sum = self.of_stacks(source);
                let bound = Reading::AtMost.at(self.domain.timeline.as_ref(), time_ns);
                Counters {
                    live_bytes: if self.has_every_stack { bound.min(sum.live_bytes) } else { bound },
                    ..sum
                }
            }
        }
    }

    /// The last moment that had begun by then, and whether it still lasted.
    fn moment_by(&self, time_ns: u64) -> (Option<usize>, bool) {
        let moments = &self.domain.moments;
        let last = moments.partition_point(|it| it.from_ns <= time_ns).checked_sub(1);
        let first_change =
            || self.domain.timeline.as_ref().and_then(|it| it.start_ns.first().copied()).unwrap_or(0);
        (last, time_ns < last.map_or_else(first_change, |at| until(&moments[at])))
    }

    fn live_by_moments(&self, time_ns: u64) -> Answer {
        let moments = &self.domain.moments;
        let (before, holds) = self.moment_by(time_ns);
        let after = before.map_or(0, |at| at + 1);
        let Some(next) = moments.get(after).filter(|_| !holds) else {
            return Answer::exact(Source::Moment(before), time_ns);
        };
        let since = before.map_or(u64::MAX, |at| time_ns.saturating_sub(until(&moments[at])));
        let ahead = next.from_ns.saturating_sub(time_ns);
        let source = Source::Moment(if since <= ahead { before } else { Some(after) });
        let bytes = self.total(source).live_bytes;
        let error = next.high_bytes.abs_diff(bytes).max(next.low_bytes.abs_diff(bytes));
        let answer = Answer { distance_ns: since.min(ahead), ..Answer::exact(source, time_ns) };
        answer.unless_slight(Accuracy::Estimate, error, bytes)
    }

    /// The most that each stack can have held at that time.
    fn live_by_timelines(&self, time_ns: u64) -> Answer {
        let mut most = 0u64;
        let mut doubt = 0u64;
        let mut widest = (0, 0);
        for timeline in self.usages.iter().map(|it| it.timeline.as_ref()) {
            let bound = Reading::AtMost.at(timeline, time_ns);
            let unknown = bound - Reading::AtLeast.at(timeline, time_ns);
            most = most.saturating_add(bound);
            doubt = doubt.saturating_add(unknown);
            widest = widest.max((unknown, timeline.filter(|_| unknown > 0).map_or(0, |it| it.interval_ns)));
        }
        let answer = Answer {
            distance_ns: widest.1,
            ..Answer::exact(Source::Timelines(time_ns, Reading::AtMost), time_ns)
        };
        answer.unless_slight(Accuracy::AtMost, doubt, most)
    }

    pub fn live(&self, part: Part) -> Answer {
        match part.span.to_ns {
            end_ns if part.has_end => Answer::exact(Source::End, end_ns),
            time_ns if !has_moments(self.domain) => self.live_by_timelines(time_ns),
            time_ns => self.live_by_moments(time_ns),
        }
    }

    /// The highest moment in the window, and a bound on its true peak.
    pub fn peak(&self, part: Part, end: Answer) -> (Answer, u64) {
        let span = part.span;
        let peak_ns = self.domain.peak_ns;
        if (part.has_start || span.from_ns <= peak_ns) && (part.has_end || peak_ns <= span.to_ns) {
            return (Answer::exact(Source::Peak, peak_ns), self.total(Source::Peak).live_bytes);
        }
        let of_domain = Steps::of([self.domain.timeline.as_ref()], Reading::AtMost);
        if !has_moments(self.domain) {
            let of_stacks = Steps::of(self.usages.iter().map(|it| it.timeline.as_ref()), Reading::AtMost);
            let times = of_stacks.within(span).chain(of_domain.within(span)).map(|(time, _)| time);
            let time_ns = times
                .max_by_key(|&it| (of_domain.at(it).min(of_stacks.at(it)), of_stacks.at(it)))
                .unwrap_or(0);
            let answer = self.live_by_timelines(time_ns);
            return (answer, self.total(answer.source).live_bytes);
        }
        let moments = &self.domain.moments;
        let inside =
            moments.iter().enumerate().filter(|(_, it)| it.from_ns <= span.to_ns && span.from_ns < until(it));
        let highest = inside.max_by_key(|(_, it)| live_at(it));
        let answer = highest
            .map_or(end, |(at, it)| Answer::exact(Source::Moment(Some(at)), it.from_ns.max(span.from_ns)));
        let bytes = self.total(answer.source).live_bytes;
        let untils = [0].into_iter().chain(moments.iter().map(until));
        let between =
            untils.zip(moments).filter(|&(since, it)| since <= span.to_ns && span.from_ns < it.from_ns);
        let at_most =
            between.map(|(_, it)| it.high_bytes).max().unwrap_or(0).min(of_domain.highest(span).1).max(bytes);
        let accuracy = if highest.is_some() { Accuracy::AtLeast } else { Accuracy::Estimate };
        (answer.unless_slight(accuracy, at_most - bytes, bytes), at_most)
    }

    /// The figures before the window and after it. With moments, those are the nearest outside it.
    pub fn edges(&self, part: Part) -> [Answer; 2] {
        let TimeSpan { from_ns, to_ns } = part.span;
        let edge = |time_ns, is_end: bool| match (is_end, has_moments(self.domain)) {
            (true, _) if part.has_end => (Answer::exact(Source::End, time_ns), 0),
            (false, _) if part.has_start => (Answer::exact(Source::Moment(None), time_ns), 0),
            (_, true) => self.edge_by_moments(time_ns, is_end),
            (_, false) => {
                let is_cut = |usage: &&Usage| {
                    let mut spans = intervals(usage.timeline.as_ref()).map(|it| it.span);
                    spans.clone().any(|it| it.from_ns <= time_ns) && spans.any(|it| it.to_ns > time_ns)
                };
                let cut = self
                    .usages
                    .iter()
                    .filter(is_cut)
                    .map(|it| it.counters.unwrap_or_default().allocated_bytes);
                (
                    Answer::exact(Source::Timelines(time_ns, Reading::Likely), time_ns),
                    cut.fold(0, u64::saturating_add),
                )
            }
        };
        let edges = [edge(from_ns, false), edge(to_ns, true)];
        let [before, after] = edges.map(|(it, _)| self.total(it.source).allocated_bytes);
        let error = edges[0].1.saturating_add(edges[1].1);
        let accuracy = if has_moments(self.domain) { Accuracy::AtMost } else { Accuracy::Estimate };
        edges.map(|(it, _)| it.unless_slight(accuracy, error, after.saturating_sub(before)))
    }

    /// Also returns how much was allocated between the moments on both sides of the time.
    fn edge_by_moments(&self, time_ns: u64, is_end: bool) -> (Answer, u64) {
        let moments = &self.domain.moments;
        let (before, holds) = self.moment_by(time_ns);
        let after = before.map_or(0, |at| at + 1);
        if holds || after == moments.len() {
            return (Answer::exact(Source::Moment(before), time_ns), 0);
        }
        let allocated = |moment| self.total(Source::Moment(moment)).allocated_bytes;
        let (moment, taken_ns) = match before {
            _ if is_end => (Some(after), moments[after].from_ns),
            Some(at) => (before, until(&moments[at])),
            None => (None, time_ns),
        };
        let answer = Answer {
            distance_ns: taken_ns.abs_diff(time_ns),
            ..Answer::exact(Source::Moment(moment), time_ns)
        };
        (answer, allocated(Some(after)).saturating_sub(allocated(before)))
    }
}
