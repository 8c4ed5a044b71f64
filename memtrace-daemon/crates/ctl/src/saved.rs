//! The snapshots that the daemon has saved by itself: listing them, and choosing one.

use std::{
    io::{self, Write},
    time::SystemTime,
};

use anyhow::{Context, ensure};
use memtrace_proto::SavedSnapshot;
use memtrace_report::{
    event::describe,
    json::write_value,
    printable,
    process::is_in_pod,
    table,
    units::{bytes, count, duration},
    when,
};
use serde_json::{Value, json};

use crate::{
    args::{Address, Listing, Saved},
    client::Client,
    destination::print,
    events,
};

fn is_incident_of(saved: &SavedSnapshot, pod: &str) -> bool {
    saved.events.iter().filter_map(|it| it.process.as_ref()).any(|it| is_in_pod(it, pod))
}

pub fn run(daemon: &Address, lists_history: bool, pod: Option<&str>, format: Listing) -> anyhow::Result<()> {
    let mut saved = Client::connect(daemon)?.saved_snapshots()?;
    saved.retain(|it| pod.is_none_or(|pod| is_incident_of(it, pod)));
    let (history, incidents): (Vec<_>, Vec<_>) = saved.iter().cloned().partition(|it| it.in_history);
    let list = |saved: &[SavedSnapshot]| Vec::from_iter(saved.iter().map(to_json));
    print(|out| match format {
        Listing::Text if lists_history || history.is_empty() => write_text(&saved, out),
        Listing::Text => {
            if !incidents.is_empty() {
                write_text(&incidents, out)?;
                writeln!(out)?;
            }
            let [from, to] =
                [&history[0], &history[history.len() - 1]].map(|it| when::describe(it.time_unix_ns));
            let snapshots = count(history.len() as u64, "snapshot", "snapshots");
            let size = bytes(history.iter().fold(0, |sum, it| it.size_bytes.saturating_add(sum)));
            writeln!(out, "The history has {snapshots} in {size}, from {from} to {to}. --history lists them.")
        }
        Listing::Json => write_value(&json!({"snapshots": list(&incidents), "history": list(&history)}), out),
    })
}

/// The name of the chosen snapshot and, if it was chosen by time, a remark on how near it is. With a `pod`, the
/// latest is that pod's latest incident.
pub fn resolve(
    client: &mut Client,
    choice: &Saved,
    pod: Option<&str>,
) -> anyhow::Result<(String, Option<String>)> {
    const NONE: &str = "the daemon has saved no snapshot";
    match *choice {
        Saved::Named(ref name) => Ok((name.clone(), None)),
        Saved::Latest => {
            // Scripts that run after a kill ask for this, and must not get a later snapshot of the history.
            let latest = client
                .saved_snapshots()?
                .into_iter()
                .max_by_key(|it| (pod.is_some_and(|pod| is_incident_of(it, pod)), !it.in_history));
            Ok((latest.context(NONE)?.name, None))
        }
        Saved::At(time_ns) => {
            let saved = client.saved_snapshots()?;
            ensure!(!saved.is_empty(), "{NONE}. --snapshot-every makes it keep a history");
            let now_ns = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64;
            let nearest = nearest(&saved, time_ns, now_ns)?;
            let side = if nearest.time_unix_ns < time_ns { "before" } else { "after" };
            let distance = duration(nearest.time_unix_ns.abs_diff(time_ns));
            let remark =
                format!("using {}, from {distance} {side} {}", nearest.name, when::describe(time_ns));
            Ok((nearest.name.clone(), Some(remark)))
        }
    }
}

/// Refuses one that is so far off, for how long ago the time is, that it would answer another question.
fn nearest(saved: &[SavedSnapshot], time_ns: u64, now_ns: u64) -> anyhow::Result<&SavedSnapshot> {
    const ALWAYS_NEAR_NS: u64 = 15 * 60 * 1_000_000_000;
    let distance = |it: &&SavedSnapshot| it.time_unix_ns.abs_diff(time_ns);
    let nearest = saved.iter().min_by_key(distance).context("the daemon has saved no snapshot")?;
    ensure!(
        distance(&nearest) <= ALWAYS_NEAR_NS.max(now_ns.saturating_sub(time_ns) / 2),
        "no snapshot was saved near {}. The nearest is {}, from {}",
        when::describe(time_ns),
        nearest.name,
        when::describe(nearest.time_unix_ns)
    );
    Ok(nearest)
}

fn to_json(saved: &SavedSnapshot) -> Value {
    let events: Vec<_> = saved.events.iter().map(events::to_json).collect();
    json!({"name": saved.name, "size_bytes": saved.size_bytes, "time_unix_ns": saved.time_unix_ns, "events": events})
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_nearest_snapshot_unless_it_is_far_off() {
        const HOUR: u64 = 3_600_000_000_000;
        let saved =
            [90, 93, 99].map(|hour| SavedSnapshot { time_unix_ns: hour * HOUR, ..SavedSnapshot::default() });
        let found = |hour| nearest(&saved, hour * HOUR, 100 * HOUR).ok().map(|it| it.time_unix_ns / HOUR);
        assert_eq!([50, 88, 91, 92, 97, 99].map(found), [None, Some(90), Some(90), Some(93), None, Some(99)]);
    }
}
