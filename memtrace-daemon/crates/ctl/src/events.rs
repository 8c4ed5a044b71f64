//! `events`: printing what happens to the followed processes.

use std::io::{self, Write};

use hashbrown::HashSet;
use memtrace_proto::{Event, ListEventsRequest};
use memtrace_report::{
    event::{describe, kind_name, time},
    json::write_value,
    printable,
};
use serde_json::{Value, json};

use crate::{
    args::{Address, Events, Listing},
    client::Client,
    destination::print,
};

/// Without `--to`, it returns only with an error, such as that the daemon has exited.
pub fn run(daemon: &Address, args: &Events) -> anyhow::Result<()> {
    let kinds = Vec::from_iter(args.kind.iter().map(|&kind| kind as i32));
    let write = |event: &Event, out: &mut dyn Write| match args.format {
        Listing::Text => write_text(event, out),
        Listing::Json => write_value(&to_json(event), out),
    };
    // Subscribe first, so that no event falls between the stored ones and the new.
    let mut client = Client::connect(daemon)?;
    let next_event = args.to.is_none().then(|| client.events(kinds.clone())).transpose()?;
    let mut stored = Vec::new();
    if args.from.or(args.to).is_some() {
        let request = ListEventsRequest { kinds, from_unix_ns: args.from.unwrap_or(0), to_unix_ns: args.to };
        stored = Client::connect(daemon)?.stored_events(request)?;
        print(|out| stored.iter().try_for_each(|event| write(event, out)))?;
    }
    let Some(mut next_event) = next_event else { return Ok(()) };
    let key = |event: &Event| (event.time_unix_ns, event.kind, event.process.as_ref().map(|it| it.id));
    let printed = HashSet::<_>::from_iter(stored.into_iter().map(|event| key(&event)));
    let _ = writeln!(io::stderr(), "memtracectl: waiting for events");
    loop {
        let event = next_event()?;
        if !printed.contains(&key(&event)) {
            print(|out| write(&event, out))?;
        }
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
            "namespace": unless_empty(&it.namespace),
            "pod": unless_empty(&it.pod),
            "container": unless_empty(&it.container),
            "job": unless_empty(&it.job),
            "exit_code": it.exit_code,
            "exit_signal": it.exit_signal,
        })
    });
    json!({
        "kind": kind_name(event.kind()),
        "time_unix_ns": (event.time_unix_ns != 0).then_some(event.time_unix_ns),
        "process": process,
        "detail": event.detail,
        "rss_bytes": event.rss_bytes,
        "saved_snapshot": unless_empty(&event.saved_snapshot),
    })
}

fn write_text(event: &Event, out: &mut dyn Write) -> io::Result<()> {
    // A notice about the stream itself has no time.
    if event.time_unix_ns != 0 {
        write!(out, "{}  ", time(event))?;
    }
    write!(out, "{:7}  {}", kind_name(event.kind()), describe(event))?;
    match &*event.saved_snapshot {
        "" => writeln!(out),
        name => writeln!(out, "; saved as {}", printable(name)),
    }
}
