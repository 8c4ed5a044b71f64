//! A diff: both sides' processes, and each stack that changed.

use std::io::{self, Write};

use serde::Serialize;

use super::{
    escape::write_value,
    snapshot::Report,
    stacks::{CallStack, Counters, ProcessRef},
};
use crate::transform::diff::{BeforeAfter, Diff, Growth};

#[derive(Serialize)]
struct Document<'a> {
    view: &'static str,
    before: Report<'a>,
    after: Report<'a>,
    domains: Vec<Domain<'a>>,
}

#[derive(Serialize)]
struct Figures {
    change_bytes: i64,
    change_count: i64,
    #[serde(with = "Counters")]
    before: memtrace_proto::Counters,
    #[serde(with = "Counters")]
    after: memtrace_proto::Counters,
}

#[derive(Serialize)]
struct Domain<'a> {
    domain: &'a str,
    device: Option<&'a str>,
    estimated: bool,
    #[serde(flatten)]
    figures: Figures,
    stacks: Vec<Stack<'a>>,
}

#[derive(Serialize)]
struct Stack<'a> {
    #[serde(flatten)]
    figures: Figures,
    processes: Vec<ProcessRef<'a>>,
    #[serde(flatten)]
    call_stack: CallStack<'a>,
}

pub fn write_diff(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    let figures = |it: &BeforeAfter| {
        let growth = it.growth(diff.view);
        Figures { change_bytes: growth.bytes, change_count: growth.count, before: it.before, after: it.after }
    };
    let domains = diff.domains.iter().map(|domain| Domain {
        domain: &domain.name,
        device: domain.device.as_deref(),
        estimated: domain.estimated,
        figures: figures(&domain.totals),
        stacks: (domain.changes.iter())
            .filter(|change| change.figures.growth(diff.view) != Growth::default())
            .map(|change| Stack {
                figures: figures(&change.figures),
                processes: diff.processes_of(change).into_iter().map(ProcessRef::new).collect(),
                call_stack: CallStack::new(&diff.snapshot, change.stack, &change.kind),
            })
            .collect(),
    });

    let [before, after] = [diff.before(), diff.after()].map(|side| Report::new(side.info, side.processes));
    write_value(&Document { view: diff.view.name(), before, after, domains: domains.collect() }, out)
}
