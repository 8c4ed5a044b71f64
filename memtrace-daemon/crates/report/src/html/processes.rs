//! What the page knows about the trace as a whole, and about each process.

use std::collections::BTreeSet;

use hashbrown::HashMap;
use memtrace_proto::{Domain, Footprint, Gap, Process, Snapshot, process::State};
use serde_json::{Value, json};

use super::{
    rows::{VIEWS, figures},
    series::{Series, microseconds},
    shown,
};
use crate::{
    Selection, frames,
    select::{DomainKey, domain_key, domain_order},
    tree,
};

/// The points that all processes' timelines share.
const POINTS: usize = 250_000;

/// Every domain and device that some process has, in the order in which they are shown.
pub struct Domains<'a>(pub Vec<DomainKey<'a>>);

impl<'a> Domains<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        let folded = snapshot.info.iter().flat_map(|info| &info.folded_domains);
        let all = snapshot.processes.iter().flat_map(|process| &process.domains).chain(folded);
        Self(
            BTreeSet::from_iter(all.map(domain_key).map(domain_order))
                .into_iter()
                .map(|(.., key)| key)
                .collect(),
        )
    }

    pub fn index(&self, domain: &Domain) -> usize {
        self.0.iter().position(|&key| key == domain_key(domain)).unwrap_or_default()
    }
}

pub fn describe(
    snapshot: &Snapshot,
    domains: &Domains,
    selection: &Selection,
    merged: &mut Vec<String>,
) -> Value {
    let limit = points_for_each(snapshot);
    if limit < usize::MAX {
        merged.push(format!("Timelines have wider intervals, up to {limit} each. They keep their peaks."));
    }
    // Parents come first. Insisting on that also keeps a damaged file from making a cycle.
    let mut index_of = HashMap::new();
    let mut processes = Vec::new();
    for (index, it) in snapshot.processes.iter().enumerate() {
        processes.push(process(it, index_of.get(&it.parent_id).copied(), domains, limit));
        index_of.insert(it.id, index);
    }
    let info = snapshot.info.clone().unwrap_or_default();
    let names =
        domains.0.iter().map(|&(name, device)| json!({"name": shown(name), "device": device.map(shown)}));
    json!({
        "version": shown(&info.version),
        "host": shown(&info.host),
        "startedUnixMs": info.started_unix_ns / 1_000_000,
        "taken": microseconds(info.taken_ns),
        "lostEvents": info.lost_events,
        "view": VIEWS.iter().position(|&view| view == selection.view),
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

/// The most points that one timeline may have.
fn points_for_each(snapshot: &Snapshot) -> usize {
    let timelines = snapshot.processes.iter().flat_map(|process| {
        process.domains.iter().filter_map(|domain| domain.timeline.as_ref()).chain(&process.rss)
    });
    let points = |limit: usize| timelines.clone().map(|it| it.start_ns.len().min(limit)).sum::<usize>();
    [usize::MAX, 256, 128, 64, 32, 16, 8].into_iter().find(|&limit| points(limit) <= POINTS).unwrap_or(4)
}

pub fn remark(kind: &str, detail: &str) -> Value {
    json!({"kind": shown(kind), "detail": shown(detail)})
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
        labels.iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| json!([name, shown(text)]));
    json!({
        "pid": it.pid,
        "parent": parent,
        "name": shown(&frames::command_line(it)),
        "command": shown(&it.command.join(" ")),
        "state": match it.state() {
            State::Exited => "exited",
            State::Execed => "execed",
            State::Unfollowed => "unfollowed",
            State::Running | State::Unspecified => "running",
        },
        "exitCode": it.exit_code,
        "exitSignal": it.exit_signal,
        "oomKilled": it.oom_killed,
        "started": microseconds(it.started_ns),
        "ended": it.ended_ns.map(microseconds),
        "isPrelude": tree::is_prelude(it),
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
        "kinds": Value::from_iter(it.kinds.iter().map(|kind| json!([shown(&kind.kind), kind.live_bytes]))),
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
