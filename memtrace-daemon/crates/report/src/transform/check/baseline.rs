//! `--max-increase`: comparing with a baseline, as a whole and function by function.

use std::cmp::Reverse;

use hashbrown::HashMap;
use memtrace_proto::{LimitResult, LineShare, limits::MaxIncrease, verdict::Outcome};

use super::{
    doubts::Question,
    measure::Figure,
    ruling::{MAX_LINES, TOO_COARSE, conclude, describe, doubts_of_excess, question, result, size, untraced},
    subject::{Function, Measured, Subject, function_of},
};
use crate::{
    display::{table::shorten, units::bytes},
    model::{symbol::without_return_type, view::View},
};

const LIMIT: &str = "max_increase";
/// A function that nobody has asked about may always gain this much, since small figures vary between runs.
const LEAST_INCREASE: u64 = 1 << 20;
const MAX_FUNCTIONS: usize = 5;

pub struct Comparison<'a, 'b> {
    pub new: &'b Subject<'a>,
    pub old: &'b Subject<'a>,
    pub increase: MaxIncrease,
    pub view: View,
}

fn name((function, file): Function) -> String {
    let function = shorten(without_return_type(function), 80);
    file.map_or(function.clone(), |file| format!("{function} ({file})"))
}

impl<'a> Comparison<'a, '_> {
    /// The most that a figure may be, if the baseline's was this.
    fn limit(&self, baseline: u64) -> u64 {
        baseline.saturating_add(match self.increase {
            MaxIncrease::MaxIncreasePercent(percent) => (baseline as f64 * percent / 100.0) as u64,
            MaxIncrease::MaxIncreaseBytes(bytes) => bytes,
        })
    }

    fn compare(&self, new: &Measured, old: &Measured, function: Option<Function>) -> LimitResult {
        let floor = if function.is_some() { LEAST_INCREASE } else { 0 };
        let limit = |baseline: u64| self.limit(baseline).max(baseline.saturating_add(floor));
        let limit_bytes = limit(old.figure.bytes);
        let allowed = match self.increase {
            MaxIncrease::MaxIncreasePercent(percent) => format!("{percent}%"),
            MaxIncrease::MaxIncreaseBytes(size) => bytes(size),
        };
        let described = describe(self.new, new, self.view, function.map(name).as_deref());
        let mut result = LimitResult {
            text: format!(
                "{described}, against {} in the baseline. With {allowed} more, the limit is {}.",
                size(old.figure),
                bytes(limit_bytes)
            ),
            baseline_bytes: Some(old.figure.bytes),
            function: function.map(|it| it.0.into()),
            ..result(LIMIT, limit_bytes, self.new, new)
        };
        let question =
            Question { needs_frames: self.new.has_pattern() || function.is_some(), ..question(self.new) };
        if new.figure.bytes > limit(old.figure.at_most) {
            result.lines = self.lines(new, old);
            let too_low = question.doubts(self.old.snapshot, Some(old.figure.bytes));
            if !too_low.is_empty() {
                result.text += " The baseline may be too low.";
            }
            let doubts = Vec::from_iter(too_low.into_iter().chain(doubts_of_excess(self.new, new)));
            return conclude(result, Outcome::Failed, &doubts);
        }
        // Bounds are compared with their like, so that two runs that are the same pass however coarse they are. That
        // takes two bounds that say something.
        let is_open = new.figure.bytes == 0 || new.figure.at_most == u64::MAX;
        if new.figure.at_most > limit_bytes
            && (is_open || new.figure.bytes > limit_bytes || new.figure.at_most > limit(old.figure.at_most))
        {
            result.lines = self.lines(new, old);
            result.text += TOO_COARSE;
            return conclude(result, Outcome::Unknown, &[]);
        }
        let too_high = doubts_of_excess(self.old, old);
        if !too_high.is_empty() {
            result.text += " The baseline may be too high.";
        }
        conclude(
            result,
            Outcome::Passed,
            &Vec::from_iter(
                too_high.into_iter().chain(question.doubts(self.new.snapshot, Some(limit_bytes))),
            ),
        )
    }

    /// The largest line of each function that has grown the most. An edit moves lines, so those are not compared.
    fn lines(&self, new: &Measured, old: &Measured) -> Vec<LineShare> {
        let [new_lines, old_lines] = [self.new.lines(new), self.old.lines(old)];
        let mut functions = HashMap::<_, [u64; 2]>::new();
        for (side, lines) in [&new_lines, &old_lines].into_iter().enumerate() {
            for (frame, bytes) in lines {
                let sum = &mut functions.entry(frame.as_ref().and_then(function_of)).or_default()[side];
                *sum = sum.saturating_add(*bytes);
            }
        }
        let grown = new_lines.iter().filter_map(|(frame, _)| {
            let [bytes, before] = functions.remove(&frame.as_ref().and_then(function_of))?;
            let matters =
                bytes > before.saturating_add(new.figure.bytes.saturating_sub(old.figure.bytes) / 100);
            matters.then(|| LineShare { frame: frame.clone(), bytes, baseline_bytes: Some(before) })
        });
        let mut grown = Vec::from_iter(grown);
        grown.sort_by_key(|it| Reverse(it.bytes - it.baseline_bytes()));
        grown.truncate(MAX_LINES);
        grown
    }

    /// The result for the whole, and then one for each function that has grown too much at its own peak.
    pub fn results(&self, notes: &mut Vec<String>) -> Vec<LimitResult> {
        let Some(new) = self.new.measure(self.view) else { return vec![untraced(LIMIT, self.new)] };
        let Some(old) = self.old.measure(self.view) else {
            let result = untraced(LIMIT, self.old);
            return vec![LimitResult { text: format!("in the baseline, {}", result.text), ..result }];
        };
        let mut results = vec![self.compare(&new, &old, None)];
        if !self.new.has_pattern() {
            let grown = self.grown_functions(notes);
            if grown.is_empty() && results[0].outcome() == Outcome::Passed {
                let question = Question { needs_frames: true, ..question(self.new) };
                let doubts = question.doubts(self.new.snapshot, Some(LEAST_INCREASE.max(new.figure.bytes)));
                results[0].text += " None of your functions has grown by more.";
                results[0] = conclude(results[0].clone(), Outcome::Passed, &doubts);
            }
            results.extend(grown);
        }
        results
    }

    /// A lower bound varies from run to run. So where the bounds overlap, both must have risen, or that one must have doubled.
    fn may_have_grown(&self, new: Figure, old: Figure) -> bool {
        let limit = |baseline: u64| self.limit(baseline).max(baseline.saturating_add(LEAST_INCREASE));
        new.bytes > limit(old.bytes) && (new.at_most > limit(old.at_most) || new.bytes / 2 > old.bytes)
    }

    fn grown_functions(&self, notes: &mut Vec<String>) -> Vec<LimitResult> {
        let earlier = self.old.functions();
        let mut grown = Vec::new();
        let mut unknown = Vec::new();
        for (function, calls) in
            self.new.functions().into_iter().filter(|(_, it)| it.ceiling(self.view) > LEAST_INCREASE)
        {
            let Some(new) = self.new.measure_calls(&calls, self.view) else { continue };
            match earlier.get(&function).and_then(|it| self.old.measure_calls(it, self.view)) {
                Some(old) if self.may_have_grown(new.figure, old.figure) => {
                    grown.push((
                        calls.depth,
                        new.figure.bytes - old.figure.bytes,
                        (new.books, new.figure.when),
                        self.compare(&new, &old, Some(function)),
                    ));
                }
                None if new.figure.bytes > LEAST_INCREASE => {
                    unknown.push((Reverse(new.figure.bytes), calls.depth, function))
                }
                _ => {}
            }
        }
        // A test and the functions that it calls have grown at one time, on one line. The outermost stands for them.
        grown.sort_by_key(|it| it.0);
        let mut distinct = Vec::<(u64, _, LimitResult)>::new();
        for (_, gain, time, result) in grown {
            let line = |it: &LimitResult| it.lines.first().map(|line| line.frame.clone());
            let is_told = |(other_gain, other_time, other): &(u64, _, LimitResult)| {
                *other_time == time
                    && line(other) == line(&result)
                    && gain <= other_gain.saturating_add(other_gain / 10)
            };
            if !distinct.iter().any(is_told) {
                distinct.push((gain, time, result));
            }
        }
        distinct.sort_by_key(|it| Reverse((it.2.outcome, it.0)));
        if let more @ 1.. = distinct.len().saturating_sub(MAX_FUNCTIONS) {
            notes.push(format!("Functions that have grown too much, besides those above: {more}."));
        }
        if !unknown.is_empty() {
            unknown.sort();
            let names = unknown
                .iter()
                .take(3)
                .map(|&(Reverse(size), _, function)| format!("{} with {}", name(function), bytes(size)));
            let more =
                if unknown.len() > 3 { format!(", and {} more", unknown.len() - 3) } else { String::new() };
            notes.push(format!(
                "Not in the baseline, and so judged only through their callers: {}{more}.",
                Vec::from_iter(names).join(", ")
            ));
        }
        distinct.into_iter().take(MAX_FUNCTIONS).map(|it| it.2).collect()
    }
}
