//! A trace for Perfetto: `[memory]` events as PyTorch's profiler writes them, and a counter for every domain.

use std::io::{self, Write};

use memtrace_proto::{Process, Snapshot, detail::Kind};
use serde_json::{Value, json};

use super::{devices, frames, json::write_value};

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1000.0
}

/// The pids of merged snapshots can collide, and their ids can't.
fn track(process: &Process) -> u64 {
    if process.host.is_empty() { process.pid.into() } else { process.id }
}

fn counters(snapshot: &Snapshot) -> impl Iterator<Item = Value> {
    let domains = snapshot
        .processes
        .iter()
        .flat_map(|process| process.domains.iter().map(move |domain| (process, domain)));
    domains.filter_map(|(process, domain)| Some((process, domain, domain.timeline.as_ref()?))).flat_map(|(process, domain, timeline)| {
        let name = domain.device.as_ref().map_or(domain.name.clone(), |device| format!("{} {device}", domain.name));
        let name = if domain.estimated { name + " (estimated)" } else { name };
        // Each interval's highest value, and halfway through it the one that stays.
        let points = timeline.start_ns.iter().zip(timeline.max_bytes.iter().zip(&timeline.end_bytes));
        let values = points.flat_map(|(&at, (&max, &end))| [(at, max), (at.saturating_add(timeline.interval_ns / 2), end)]);
        values.map(move |(at, bytes)| {
            json!({"ph": "C", "name": name, "pid": track(process), "ts": microseconds(at), "args": {"bytes": bytes}})
        })
    })
}

fn memory_events(snapshot: &Snapshot) -> impl Iterator<Item = Value> {
    snapshot.details.iter().filter_map(|event| {
        let process = &snapshot.processes[event.process as usize];
        let (name, bytes) = match event.kind() {
            Kind::Alloc => ("[memory]", event.size as i64),
            Kind::FreeRequested => ("[memory]", (event.size as i64).wrapping_neg()),
            Kind::Oom => ("[OutOfMemory]", event.size as i64),
            _ => return None,
        };
        let gpu = devices::gpu_index(&process.domains[event.domain as usize]);
        let mut arguments = json!({
            "Bytes": bytes,
            "Total Allocated": event.total_allocated,
            "Total Reserved": event.total_reserved,
            "Device Type": u8::from(gpu.is_some()),
            "Device Id": gpu.map_or(-1, i32::from),
        });
        if event.kind() != Kind::Oom {
            arguments["Addr"] = event.address.into();
        }
        Some(json!({
            "ph": "i", "cat": "cpu_instant_event", "s": "t", "name": name,
            "pid": track(process), "tid": event.thread, "ts": microseconds(event.time_ns), "args": arguments,
        }))
    })
}

pub fn write(snapshot: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    let names = snapshot.processes.iter().map(|process| {
        let name = frames::command_line(process);
        let name = if process.host.is_empty() { name } else { format!("{name} ({})", frames::pid(process)) };
        json!({"ph": "M", "name": "process_name", "pid": track(process), "args": {"name": name}})
    });
    let started = snapshot.info.as_ref().map_or(0, |info| info.started_unix_ns);
    writeln!(out, r#"{{"baseTimeNanoseconds":{started},"traceEvents":["#)?;
    for (index, event) in names.chain(counters(snapshot)).chain(memory_events(snapshot)).enumerate() {
        out.write_all(if index == 0 { b"" } else { b"," })?;
        write_value(&event, out)?;
    }
    writeln!(out, "]}}")
}
