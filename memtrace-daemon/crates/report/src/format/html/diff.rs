//! What the page knows about two snapshots that are compared.

use memtrace_proto::{Counters, Snapshot};
use serde_json::{Value, json};

use super::{
    domains::Domains,
    escape::page_text,
    gaps::Gaps,
    processes,
    rows::{Row, figures},
};
use crate::transform::{
    diff::{BeforeAfter, Diff, DomainDiff, Side},
    selection::Selection,
};

/// They are in the same order as `diff.domains`, so one index serves for both.
pub fn domains(diff: &Diff) -> Domains<'_> {
    Domains(diff.domains.iter().map(DomainDiff::key).collect())
}

/// The stacks are summed over all processes, so the page lists none.
pub fn overview(diff: &Diff, domains: &Domains, selection: &Selection) -> Value {
    let side = |name: &str, Side { info, processes }, pick: fn(&BeforeAfter) -> Counters| {
        json!({
            "name": name,
            "host": page_text(&info.host),
            "takenUnixMs": info.started_unix_ns.saturating_add(info.taken_ns) / 1_000_000,
            "processes": processes.len(),
            "remarks": Gaps::of(info, processes),
            "totals": Value::from_iter(diff.domains.iter().map(|it| figures(Some(pick(&it.totals))))),
        })
    };
    let mut overview = processes::overview(&Snapshot::default(), domains, selection, &mut Vec::new());
    overview["comparison"] = json!({
        "sides": [
            side("before", diff.before(), |it| it.before),
            side("after", diff.after(), |it| it.after),
        ],
        "estimated": Value::from_iter(diff.domains.iter().map(|it| it.estimated)),
    });
    overview
}

pub fn rows(diff: &Diff) -> Vec<Row<'_>> {
    let rows = diff.domains.iter().enumerate().flat_map(|(domain, it)| {
        it.changes.iter().map(move |change| Row {
            // The page ignores it, since a change is a sum over processes.
            process: 0,
            domain,
            stack: change.stack,
            kind: &change.kind,
            figures: figures(Some(change.figures.after)),
            before: Some(figures(Some(change.figures.before))),
            timeline: None,
            samples: &[],
        })
    });
    rows.collect()
}
