//! The output of `events` and `saved`.

use std::io::{self, Write};

use memtrace_proto::{Event, SavedSnapshot};
use serde_json::{Value, json};

use super::args::Listing;
use memtrace_report::{
    event::{describe, kind_name, time},
    printable, table,
    units::bytes,
    write_json,
};

fn to_json(event: &Event) -> Value {
    let some = |text: &String| (!text.is_empty()).then(|| text.clone());
    let process = event.process.as_ref().map(|it| {
        json!({
            "id": it.id,
            "pid": it.pid,
            "parent_pid": it.parent_pid,
            "command": it.command,
            "label": some(&it.label),
            "uid": it.uid,
            "cgroup": some(&it.cgroup),
            "container_id": some(&it.container_id),
            "unit": some(&it.unit),
            "exit_code": it.exit_code,
            "exit_signal": it.exit_signal,
        })
    });
    json!({
        "kind": kind_name(event.kind()),
        "time_unix_ns": process.is_some().then_some(event.time_unix_ns),
        "process": process,
        "detail": event.detail,
        "rss_bytes": event.rss_bytes,
        "saved_snapshot": some(&event.saved_snapshot),
    })
}

pub fn write_event(event: &Event, format: Listing, out: &mut dyn Write) -> io::Result<()> {
    if let Listing::Json = format {
        return write_json(&to_json(event), out);
    }
    if event.process.is_some() {
        write!(out, "{}  ", time(event))?;
    }
    write!(out, "{:7}  {}", kind_name(event.kind()), describe(event))?;
    match &*event.saved_snapshot {
        "" => writeln!(out),
        name => writeln!(out, "; saved as {}", printable(name)),
    }
}

pub fn write_saved(saved: &[SavedSnapshot], format: Listing, out: &mut dyn Write) -> io::Result<()> {
    if let Listing::Json = format {
        let one = |it: &SavedSnapshot| json!({"name": it.name, "size_bytes": it.size_bytes, "events": Vec::from_iter(it.events.iter().map(to_json))});
        return write_json(&json!({"snapshots": Vec::from_iter(saved.iter().map(one))}), out);
    }
    if saved.is_empty() {
        return writeln!(out, "No snapshot has been saved.");
    }
    let mut rows = vec![["NAME", "SIZE", "WHY"].map(String::from).to_vec()];
    for it in saved {
        let mut reasons = it.events.iter().map(describe);
        rows.push(vec![printable(&it.name).into(), bytes(it.size_bytes), reasons.next().unwrap_or_default()]);
        rows.extend(reasons.map(|reason| vec![String::new(), String::new(), reason]));
    }
    table::write(out, 0, "<><", &rows)
}
