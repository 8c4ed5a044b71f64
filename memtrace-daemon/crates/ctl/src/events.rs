//! `events`: printing what happens to the followed processes.

use std::io::{self, Write};

use memtrace_proto::Event;
use memtrace_report::{
    event::{describe, kind_name, time},
    json::write_value,
    printable,
};
use serde_json::{Value, json};

use crate::{
    args::{Address, EventKind, Listing},
    client::Client,
    destination::print,
};

/// Returns only with an error, such as that the daemon has exited.
pub fn run(daemon: &Address, kinds: &[EventKind], format: Listing) -> anyhow::Result<()> {
    let mut client = Client::connect(daemon)?;
    let mut next_event = client.events(kinds.iter().map(|&kind| kind as i32).collect())?;
    let _ = writeln!(io::stderr(), "memtracectl: waiting for events");
    loop {
        let event = next_event()?;
        print(|out| match format {
            Listing::Text => write_text(&event, out),
            Listing::Json => write_value(&to_json(&event), out),
        })?;
    }
}

pub fn to_json(event: &Event) -> Value {
    let unless_empty = |text: &String| (!text.is_empty()).then(|| text.clone());
    let process = event.process.as_ref().map(|it| {
        json!({
            "id": it.id,
            "pid": it.pid,
            "parent_pid": it.parent_pid,
            "command": it.command,
            "label": unless_empty(&it.label),
            "uid": it.uid,
            "cgroup": unless_empty(&it.cgroup),
            "container_id": unless_empty(&it.container_id),
            "unit": unless_empty(&it.unit),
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
        "saved_snapshot": unless_empty(&event.saved_snapshot),
    })
}

fn write_text(event: &Event, out: &mut dyn Write) -> io::Result<()> {
    // An event with no process is a notice about the stream itself, and has no time.
    if event.process.is_some() {
        write!(out, "{}  ", time(event))?;
    }
    write!(out, "{:7}  {}", kind_name(event.kind()), describe(event))?;
    match &*event.saved_snapshot {
        "" => writeln!(out),
        name => writeln!(out, "; saved as {}", printable(name)),
    }
}
