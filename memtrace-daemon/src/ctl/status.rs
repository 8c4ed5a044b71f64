//! The output of `status` and `doctor`.

use std::io::{self, Write};

use memtrace_proto::{Check, Diagnosis, Status, check::Result as Outcome};
use serde_json::json;

use super::args::Listing;
use crate::report::{
    printable, table,
    units::{bytes, duration, number},
    write_json,
};

pub fn write_status(status: &Status, format: Listing, out: &mut dyn Write) -> io::Result<()> {
    if let Listing::Json = format {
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
        });
        return write_json(&json, out);
    }
    let roots: Vec<_> = status.followed_pids.iter().map(u32::to_string).collect();
    let rows = [
        (
            "daemon",
            format!("memtraced {}, pid {}, up {}", status.version, status.pid, duration(status.uptime_ns)),
        ),
        ("heap", status.heap_mode.clone()),
        ("following", if roots.is_empty() { "nothing".into() } else { format!("pid {}", roots.join(", ")) }),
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
    ];
    table::write(out, 0, "<<", &rows.map(|(name, value)| vec![name.into(), printable(&value).into_owned()]))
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
