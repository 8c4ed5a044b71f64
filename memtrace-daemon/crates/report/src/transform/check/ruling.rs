//! Judging one figure by its limit, and saying why.

use memtrace_proto::{LimitResult, LineShare, ProcessRef, verdict::Outcome};

use super::{
    doubts::{Doubt, Question, may_be_too_high},
    measure::Figure,
    subject::{Measured, Subject},
};
use crate::{
    display::units::{bytes, mark_estimate},
    model::{
        domain::DomainKey,
        process::{pid_label, program},
        view::View,
    },
};

/// How many lines a result names. They have at least a hundredth of its figure.
pub const MAX_LINES: usize = 5;

pub fn question<'a>(subject: &Subject<'a>) -> Question<'a> {
    Question { domain: subject.domain, needs_frames: subject.has_pattern(), is_of_growth: false }
}

/// Such as `38.1 MiB`, or `between 38.1 MiB and 76.2 MiB` if the bounds are over 2% apart.
pub fn size(figure: Figure) -> String {
    match figure {
        _ if figure.at_most - figure.bytes <= figure.bytes / 50 => bytes(figure.bytes),
        Figure { at_most: u64::MAX, .. } => format!("at least {}", bytes(figure.bytes)),
        Figure { bytes: 0, .. } => format!("at most {}", bytes(figure.at_most)),
        _ => format!("between {} and {}", bytes(figure.bytes), bytes(figure.at_most)),
    }
}

/// Such as `the heap of test_load in pid 7 (pytest) peaks at 153 MiB`.
pub fn describe(subject: &Subject, measured: &Measured, view: View, function: Option<&str>) -> String {
    let books = &subject.books[measured.books];
    let memory = match DomainKey::of(books.domain).title() {
        title if title == "heap" => title,
        title => format!("{title} memory"),
    };
    let of = function
        .or(subject.has_pattern().then_some("the chosen stacks"))
        .map(|it| format!(" of {it}"))
        .unwrap_or_default();
    let size = mark_estimate(books.domain.estimated, size(measured.figure));
    let verb = match view {
        View::Peak => format!("peaks at {size}"),
        View::Live => format!("has {size} live at the end"),
        View::Allocated | View::Temporary => format!("has {size} of {} blocks in all", view.name()),
    };
    format!("the {memory}{of} in pid {} ({}) {verb}", pid_label(books.process), program(books.process))
}

/// A result with its figures and process.
pub fn result(limit: &str, limit_bytes: u64, subject: &Subject, measured: &Measured) -> LimitResult {
    let process = subject.books[measured.books].process;
    LimitResult {
        limit: limit.into(),
        limit_bytes: Some(limit_bytes),
        bytes: Some(measured.figure.bytes),
        at_most_bytes: Some(measured.figure.at_most).filter(|&it| it < u64::MAX),
        process: Some(ProcessRef { id: process.id, pid: process.pid, program: program(process).into() }),
        ..LimitResult::default()
    }
}

/// Gives a result its outcome, unless there are doubts about it.
pub fn conclude(mut result: LimitResult, outcome: Outcome, doubts: &[Doubt]) -> LimitResult {
    result.set_outcome(if doubts.is_empty() { outcome } else { Outcome::Unknown });
    if let Some(first) = doubts.first() {
        result.text += &format!(" But {}.", first.describe().trim_end_matches('.'));
    }
    result.gaps = doubts.iter().map(|it| it.gap.kind.clone()).collect();
    result.gaps.sort();
    result.gaps.dedup();
    result
}

/// The gaps that may have made a figure too high.
pub fn doubts_of_excess<'a>(subject: &Subject<'a>, measured: &Measured) -> Vec<Doubt<'a>> {
    let process = subject.books[measured.books].process;
    process
        .gaps
        .iter()
        .filter(|gap| may_be_too_high(gap))
        .map(|gap| Doubt { process: Some(process), gap })
        .collect()
}

/// The result where no process has the domain.
pub fn untraced(limit: &str, subject: &Subject) -> LimitResult {
    let text = format!(
        "no process has a traced {}. --domain chooses other memory, such as resident.",
        subject.domain
    );
    conclude(
        LimitResult { limit: limit.into(), text, ..LimitResult::default() },
        Outcome::Unknown,
        &question(subject).doubts(subject.snapshot, None),
    )
}

pub const TOO_COARSE: &str = " The trace is too coarse at that time to tell.";

/// `--max-peak` or `--max-live`.
pub fn of_size(limit: &str, limit_bytes: u64, subject: &Subject, view: View) -> LimitResult {
    let Some(measured) = subject.measure(view) else { return untraced(limit, subject) };
    let figure = measured.figure;
    let mut result = result(limit, limit_bytes, subject, &measured);
    result.text =
        format!("{}. The limit is {}.", describe(subject, &measured, view, None), bytes(limit_bytes));
    if figure.at_most <= limit_bytes {
        return conclude(
            result,
            Outcome::Passed,
            &question(subject).doubts(subject.snapshot, Some(limit_bytes)),
        );
    }
    let lines = subject.lines(&measured).into_iter().take(MAX_LINES).filter(|it| it.1 >= figure.bytes / 100);
    result.lines = lines.map(|(frame, bytes)| LineShare { frame, bytes, baseline_bytes: None }).collect();
    if figure.bytes <= limit_bytes {
        result.text += &match subject.most_of_unlisted(view) {
            most if most > limit_bytes => {
                format!(" An ended process that is no longer listed may have had {}.", bytes(most))
            }
            _ => TOO_COARSE.into(),
        };
        return conclude(result, Outcome::Unknown, &[]);
    }
    conclude(result, Outcome::Failed, &doubts_of_excess(subject, &measured))
}
