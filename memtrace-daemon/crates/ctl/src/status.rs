//! The output of `status` and `doctor`.

use std::io::{self, Write};

use memtrace_proto::{Check, Diagnosis, Status, Tree, check::Result as Outcome};
use serde_json::json;

use super::args::Listing;
use memtrace_report::{
    printable, table,
    units::{bytes, count, duration, number, percentage},
    write_json,
};

const CHOSEN: &str = "--all or --follow-cgroup";

fn tree_row(tree: &Tree) -> Vec<String> {
    vec![
        if tree.pid == 0 { CHOSEN.into() } else { format!("pid {}", tree.pid) },
        number(tree.processes.into()),
        printable(&tree.heap_mode).into(),
        tree.overhead_percent.map_or("-".into(), percentage),
        tree.remaining_ns.map_or("-".into(), duration),
    ]
}

pub fn write_status(status: &Status, format: Listing, out: &mut dyn Write) -> io::Result<()> {
    if let Listing::Json = format {
        let tree = |tree: &Tree| {
            json!({
                "pid": (tree.pid != 0).then_some(tree.pid),
                "processes": tree.processes,
                "heap_mode": tree.heap_mode,
                "overhead_percent": tree.overhead_percent,
                "remaining_ns": tree.remaining_ns,
            })
        };
        let json = json!({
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
        });
        return write_json(&json, out);
    }
    let mut roots: Vec<_> = status.followed_pids.iter().map(|pid| format!("pid {pid}")).collect();
    roots.dedup();
    roots.extend(status.trees.iter().find(|tree| tree.pid == 0).map(|_| CHOSEN.into()));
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

pub fn write_diagnosis(
    diagnosis: &Diagnosis,
    daemon: &anyhow::Result<Status>,
    format: Listing,
    out: &mut dyn Write,
) -> io::Result<()> {
    let outcome = |check: &Check| match check.result() {
        Outcome::Ok => "ok",
        Outcome::Limited => "limited",
        Outcome::Failed | Outcome::Unspecified => "failed",
    };
    let daemon = match daemon {
        Ok(status) => [
            "ok".into(),
            "daemon".into(),
            format!("memtraced {} is running as pid {}", status.version, status.pid),
        ],
        Err(error) => ["note".into(), "daemon".into(), error.to_string()],
    };
    let checks = diagnosis
        .checks
        .iter()
        .map(|check| [outcome(check).into(), check.name.clone(), check.detail.clone()]);
    let rows = checks.chain([daemon]);
    match format {
        Listing::Text => {
            let rows: Vec<_> =
                rows.map(|row| row.map(|cell: String| printable(&cell).into_owned()).to_vec()).collect();
            table::write(out, 0, "<<<", &rows)
        }
        Listing::Json => {
            let checks =
                rows.map(|[result, name, detail]| json!({"name": name, "result": result, "detail": detail}));
            write_json(&json!({"checks": checks.collect::<Vec<_>>()}), out)
        }
    }
}
