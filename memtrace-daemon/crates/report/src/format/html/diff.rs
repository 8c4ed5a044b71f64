//! What the page knows about two snapshots that are compared.

use std::collections::BTreeMap;

use memtrace_proto::{Counters, Info, Process, Snapshot};
use serde_json::{Value, json};

use super::{
    domains::Domains,
    escape::page_text,
    processes::{self, remark},
    rows::{Row, figures},
};
use crate::{
    display::units::count,
    transform::{
        diff::{BeforeAfter, Diff, DomainDiff, Side},
        selection::Selection,
    },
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
            "gaps": gaps(info, processes),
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

/// The first gap of each kind, with the number of processes that have one.
fn gaps(info: &Info, processes: &[Process]) -> Vec<Value> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for process in processes {
        process.gaps.iter().for_each(|gap| by_kind.entry(&gap.kind).or_default().push((process.id, gap)));
    }
    let listed = by_kind.into_iter().map(|(kind, mut all)| {
        all.dedup_by_key(|(process, _)| *process);
        remark(kind, &format!("{}: {}", count(all.len() as u64, "process", "processes"), all[0].1.detail))
    });
    let lost = format!("{} lost in all", count(info.lost_events, "event", "events"));
    let lost = (info.lost_events > 0).then(|| remark("lost_events", &lost));
    let folded = info.folded_gaps.iter().map(|gap| remark(&gap.kind, &gap.detail));
    lost.into_iter().chain(folded).chain(listed).collect()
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
        })
    });
    rows.collect()
}
