//! What the page knows about the trace as a whole, and about each process.

use memtrace_proto::{Domain, Process, Snapshot};
use serde_json::{Value, json};

use super::{
    domains::Domains,
    escape::page_text,
    findings,
    footprint::footprint,
    gaps::Gaps,
    moments::moments,
    rows::figures,
    series::{Series, microseconds},
};
use crate::{
    format::text::describe_window,
    model::{
        gpu::out_of_memory_errors,
        noise::{describe_minor, is_marked, minor_processes},
        process::{command_line, is_fork_before_exec, parent_indexes, peak_rss, program, size, state_name},
        view::View,
    },
    transform::{fold::Frames, selection::Selection},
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
    let minor = minor(snapshot);
    let processes = snapshot.processes.iter().zip(parent_indexes(&snapshot.processes)).zip(&minor);
    let processes = processes.map(|((it, parent), &is_minor)| process(it, parent, is_minor, domains, limit));
    let info = snapshot.info.clone().unwrap_or_default();
    let names =
        domains.0.iter().map(|key| json!({"name": page_text(key.name), "device": key.device.map(page_text)}));
    json!({
        "version": page_text(&info.version),
        "host": page_text(&info.host),
        "startedUnixMs": info.started_unix_ns / 1_000_000,
        "taken": microseconds(info.taken_ns),
        "began": microseconds(info.window.unwrap_or_default().from_ns()),
        "window": describe_window(&info, &snapshot.processes).map(|text| page_text(&text)),
        "findings": findings::findings(snapshot, domains, selection),
        "allClear": findings::all_clear(snapshot),
        "remarks": Gaps::of(&info, &snapshot.processes),
        "hasAllFrames": selection.frames == Frames::All,
        "view": View::ALL.iter().position(|&view| view == selection.opening_view(&snapshot.processes)),
        "domains": Value::from_iter(names),
        "processes": Value::from_iter(processes),
        "minorLine": minor_line(&snapshot.processes, &minor),
        "folded": {
            "processes": info.folded_processes,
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

/// For each process, whether the tree folds it into one line. It never folds one that has something to show.
fn minor(snapshot: &Snapshot) -> Vec<bool> {
    let mut minor = minor_processes(&snapshot.processes);
    for (minor, process) in minor.iter_mut().zip(&snapshot.processes) {
        *minor &= !findings::is_named(snapshot, process.id);
    }
    out_of_memory_errors(snapshot).for_each(|it| minor[it.request.process as usize] = false);
    minor
}

/// That line, if there is one.
fn minor_line(processes: &[Process], minor: &[bool]) -> Option<String> {
    let listed = processes.iter().zip(minor).filter(|(it, minor)| **minor && !is_fork_before_exec(it));
    let listed = Vec::from_iter(listed.map(|(process, _)| process));
    (!listed.is_empty()).then(|| page_text(&describe_minor(&listed)))
}

fn process(it: &Process, parent: Option<usize>, is_minor: bool, domains: &Domains, limit: usize) -> Value {
    let notes =
        it.notes.iter().map(|it| json!({"kind": page_text(&it.kind), "detail": page_text(&it.detail)}));
    let labels = [
        ("host", it.host.clone()),
        ("uid", it.uid.map(|uid| uid.to_string()).unwrap_or_default()),
        ("unit", it.unit.clone()),
        ("job", it.job.clone()),
        ("pod", crate::model::process::pod(it)),
        (
            "container",
            if it.container.is_empty() {
                it.container_id.chars().take(12).collect()
            } else {
                it.container.clone()
            },
        ),
        ("cgroup", if it.cgroup == "/" { String::new() } else { it.cgroup.clone() }),
    ];
    let labels =
        labels.iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| json!([name, page_text(text)]));
    json!({
        "pid": it.pid,
        "parent": parent,
        "program": page_text(program(it)),
        "name": page_text(&command_line(it)),
        "command": page_text(&it.command.join(" ")),
        "state": state_name(it),
        "exitCode": it.exit_code,
        "exitSignal": it.exit_signal,
        "oomKilled": it.oom_killed,
        "started": microseconds(it.started_ns),
        "ended": it.ended_ns.map(microseconds),
        "isPrelude": is_fork_before_exec(it),
        "isMinor": is_minor,
        "size": size(it, View::Peak),
        "copies": it.copies.max(1),
        "labels": Value::from_iter(labels),
        "hasGaps": is_marked(it),
        "notes": Value::from_iter(notes),
        "peakRss": peak_rss(it),
        "rss": Series::of(it.rss.as_ref(), limit),
        "footprint": it.footprint.as_ref().map(footprint),
        "totals": Value::from_iter(it.domains.iter().map(|domain| total(domain, domains, limit))),
    })
}

fn total(it: &Domain, domains: &Domains, limit: usize) -> Value {
    json!({
        "domain": domains.index(it),
        "estimated": it.estimated,
        "marks": View::ALL.map(|view| view.mark(false, it.resolution, String::new())),
        "figures": figures(it.counters),
        "failed": it.counters.unwrap_or_default().failed_count,
        "reserved": it.reserved_bytes,
        "kinds": Value::from_iter(it.kinds.iter().map(|kind| json!([page_text(&kind.kind), kind.live_bytes]))),
        "timeline": Series::of(it.timeline.as_ref(), limit),
        "peakTime": microseconds(it.peak_ns),
        "moments": moments(it),
    })
}
