//! `saved`: listing the snapshots that the daemon has saved by itself.

use std::io::{self, Write};

use memtrace_proto::SavedSnapshot;
use memtrace_report::{event::describe, json::write_value, printable, table, units::bytes};
use serde_json::{Value, json};

use crate::{
    args::{Address, Listing},
    client::Client,
    destination::print,
    events,
};

pub fn run(daemon: &Address, format: Listing) -> anyhow::Result<()> {
    let saved = Client::connect(daemon)?.saved_snapshots()?;
    print(|out| match format {
        Listing::Text => write_text(&saved, out),
        Listing::Json => write_value(&json!({"snapshots": Vec::from_iter(saved.iter().map(to_json))}), out),
    })
}

fn to_json(saved: &SavedSnapshot) -> Value {
    let events: Vec<_> = saved.events.iter().map(events::to_json).collect();
    json!({"name": saved.name, "size_bytes": saved.size_bytes, "events": events})
}

fn write_text(saved: &[SavedSnapshot], out: &mut dyn Write) -> io::Result<()> {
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
