//! What the page knows about the trace as a whole, and about each process.

use memtrace_proto::{Domain, Footprint, Gap, Process, Snapshot};
use serde_json::{Value, json};

use super::{
    domains::Domains,
    escape::page_text,
    rows::figures,
    series::{Series, microseconds},
};
use crate::{
    model::{
        process::{command_line, is_fork_before_exec, parent_indexes, state_name},
        view::View,
    },
    transform::selection::Selection,
};

/// The most points in all processes' timelines together.
const MAX_POINTS: usize = 250_000;

/// Everything but the stacks and the GPUs. If it has to thin the timelines, it adds a sentence to `notices`.
pub fn overview(
    snapshot: &Snapshot,
    domains: &Domains,
    selection: &Selection,
    notices: &mut Vec<String>,
) -> Value {
    let limit = points_per_timeline(snapshot);
    if let Some(limit) = limit {
        notices.push(format!("Timelines have wider intervals, up to {limit} each. They keep their peaks."));
    }
    let limit = limit.unwrap_or(usize::MAX);
    let processes = snapshot.processes.iter().zip(parent_indexes(&snapshot.processes));
    let processes: Vec<_> = processes.map(|(it, parent)| process(it, parent, domains, limit)).collect();
    let info = snapshot.info.clone().unwrap_or_default();
    let names =
        domains.0.iter().map(|key| json!({"name": page_text(key.name), "device": key.device.map(page_text)}));
    json!({
        "version": page_text(&info.version),
        "host": page_text(&info.host),
        "startedUnixMs": info.started_unix_ns / 1_000_000,
        "taken": microseconds(info.taken_ns),
        "lostEvents": info.lost_events,
        "view": View::ALL.iter().position(|&view| view == selection.opening_view(&snapshot.processes)),
        "domains": Value::from_iter(names),
        "processes": processes,
        "folded": {
            "processes": info.folded_processes,
            "gaps": gaps(&info.folded_gaps),
            "totals": Value::from_iter(info.folded_domains.iter().map(|it| total(it, domains, 1))),
        },
        "comparison": null,
    })
}

/// The most points that one timeline may have. `None` if they all fit as they are.
fn points_per_timeline(snapshot: &Snapshot) -> Option<usize> {
    let timelines = snapshot.processes.iter().flat_map(|process| {
        process.domains.iter().filter_map(|domain| domain.timeline.as_ref()).chain(&process.rss)
    });
    let fits =
        |limit: usize| timelines.clone().map(|it| it.start_ns.len().min(limit)).sum::<usize>() <= MAX_POINTS;
    (!fits(usize::MAX)).then(|| [256, 128, 64, 32, 16, 8].into_iter().find(|&limit| fits(limit)).unwrap_or(4))
}

/// A gap or a note.
pub fn remark(kind: &str, detail: &str) -> Value {
    json!({"kind": page_text(kind), "detail": page_text(detail)})
}

fn gaps(gaps: &[Gap]) -> Value {
    gaps.iter().map(|gap| remark(&gap.kind, &gap.detail)).collect()
}

fn process(it: &Process, parent: Option<usize>, domains: &Domains, limit: usize) -> Value {
    let labels = [
        ("host", it.host.clone()),
        ("uid", it.uid.map(|uid| uid.to_string()).unwrap_or_default()),
        ("unit", it.unit.clone()),
        ("container", it.container_id.chars().take(12).collect()),
        ("cgroup", if it.cgroup == "/" { String::new() } else { it.cgroup.clone() }),
    ];
    let labels =
        labels.iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| json!([name, page_text(text)]));
    json!({
        "pid": it.pid,
        "parent": parent,
        "name": page_text(&command_line(it)),
        "command": page_text(&it.command.join(" ")),
        "state": state_name(it),
        "exitCode": it.exit_code,
        "exitSignal": it.exit_signal,
        "oomKilled": it.oom_killed,
        "started": microseconds(it.started_ns),
        "ended": it.ended_ns.map(microseconds),
        "isPrelude": is_fork_before_exec(it),
        "copies": it.copies.max(1),
        "labels": Value::from_iter(labels),
        "gaps": gaps(&it.gaps),
        "notes": Value::from_iter(it.notes.iter().map(|note| remark(&note.kind, &note.detail))),
        "rss": Series::of(it.rss.as_ref(), limit),
        "footprint": it.footprint.as_ref().map(footprint),
        "totals": Value::from_iter(it.domains.iter().map(|domain| total(domain, domains, limit))),
    })
}

fn total(it: &Domain, domains: &Domains, limit: usize) -> Value {
    json!({
        "domain": domains.index(it),
        "estimated": it.estimated,
        "figures": figures(it.counters),
        "failed": it.counters.unwrap_or_default().failed_count,
        "reserved": it.reserved_bytes,
        "kinds": Value::from_iter(it.kinds.iter().map(|kind| json!([page_text(&kind.kind), kind.live_bytes]))),
        "timeline": Series::of(it.timeline.as_ref(), limit),
    })
}

fn footprint(it: &Footprint) -> Value {
    json!({
        "rss": it.rss_bytes,
        "pss": it.pss_bytes,
        "heapLive": it.heap_live_bytes,
        "heapUntouched": it.heap_untouched_bytes,
        "allocatorUnused": it.allocator_unused_bytes,
        "otherPrivate": it.other_private_bytes,
        "shared": it.shared_bytes,
        "file": it.file_bytes,
        "unexplained": it.unexplained_bytes,
        "swapped": it.swapped_bytes,
    })
}
