//! `status`: the daemon's own state.

use std::io::{self, Write};

use memtrace_proto::{Status, Tree};
use memtrace_report::{
    json::write_value,
    printable, table,
    units::{bytes, count, duration, number, percentage},
};
use serde_json::{Value, json};

use crate::{
    args::{Address, Listing},
    client::Client,
    destination::print,
};

/// What the tree with no root is called. It has the processes that these options select.
const SELECTED: &str = "--all or --follow-cgroup";

pub fn run(daemon: &Address, format: Listing) -> anyhow::Result<()> {
    let status = Client::connect(daemon)?.status()?;
    print(|out| match format {
        Listing::Text => write_text(&status, out),
        Listing::Json => write_value(&to_json(&status), out),
    })
}

fn root_pid(tree: &Tree) -> Option<u32> {
    (tree.pid != 0).then_some(tree.pid)
}

fn to_json(status: &Status) -> Value {
    let tree = |tree: &Tree| {
        json!({
            "pid": root_pid(tree),
            "processes": tree.processes,
            "heap_mode": tree.heap_mode,
            "overhead_percent": tree.overhead_percent,
            "remaining_ns": tree.remaining_ns,
        })
    };
    json!({
        "version": status.version,
        "pid": status.pid,
        "uptime_ns": status.uptime_ns,
        "heap_mode": status.heap_mode,
        "followed_pids": status.followed_pids,
        "running_processes": status.running_processes,
        "ended_processes": status.ended_processes,
        "events": status.events,
        "lost_events": status.lost_events,
        "copied_stacks": status.copied_stacks,
        "stacks": status.stacks,
        "live_blocks": status.live_blocks,
        "ring_bytes": status.ring_bytes,
        "memory_bytes": status.memory_bytes,
        "max_memory_bytes": status.max_memory_bytes,
        "times_detail_dropped": status.times_detail_dropped,
        "folded_processes": status.folded_processes,
        "trees": Vec::from_iter(status.trees.iter().map(tree)),
    })
}

fn tree_row(tree: &Tree) -> Vec<String> {
    vec![
        root_pid(tree).map_or(SELECTED.into(), |pid| format!("pid {pid}")),
        number(tree.processes.into()),
        printable(&tree.heap_mode).into(),
        tree.overhead_percent.map_or("-".into(), percentage),
        tree.remaining_ns.map_or("-".into(), duration),
    ]
}

fn write_text(status: &Status, out: &mut dyn Write) -> io::Result<()> {
    let mut roots: Vec<_> = status.followed_pids.iter().map(|pid| format!("pid {pid}")).collect();
    roots.dedup();
    roots.extend(status.trees.iter().find(|tree| root_pid(tree).is_none()).map(|_| SELECTED.into()));
    let limit = match status.times_detail_dropped {
        0 => bytes(status.max_memory_bytes),
        times => format!(
            "{}; detail was given up {}",
            bytes(status.max_memory_bytes),
            count(times, "time", "times")
        ),
    };
    let rows = [
        (
            "daemon",
            format!("memtraced {}, pid {}, up {}", status.version, status.pid, duration(status.uptime_ns)),
        ),
        ("heap", status.heap_mode.clone()),
        ("following", if roots.is_empty() { "nothing".into() } else { roots.join(", ") }),
        (
            "processes",
            format!("{} running, {} ended", number(status.running_processes), number(status.ended_processes)),
        ),
        ("events", format!("{}, {} lost", number(status.events), number(status.lost_events))),
        (
            "stacks",
            format!("{} kept, {} unwound from copies", number(status.stacks), number(status.copied_stacks)),
        ),
        ("live blocks", number(status.live_blocks)),
        ("memory", format!("{}, and {} of rings", bytes(status.memory_bytes), bytes(status.ring_bytes))),
        ("memory limit", limit),
    ];
    table::write(out, 0, "<<", &rows.map(|(name, value)| vec![name.into(), printable(&value).into_owned()]))?;
    if status.trees.is_empty() {
        return Ok(());
    }
    let heading = ["TREE", "PROCESSES", "HEAP", "OVERHEAD", "TIME LEFT"].map(String::from).to_vec();
    writeln!(out)?;
    table::write(
        out,
        0,
        "<><>>",
        &Vec::from_iter([heading].into_iter().chain(status.trees.iter().map(tree_row))),
    )
}
