//! A trace for Perfetto: `[memory]` events as PyTorch's profiler writes them, and a counter for every domain.

use std::io::{self, Write};

use memtrace_proto::{Domain, Process, Snapshot, detail::Kind};
use serde_json::{Value, json};

use super::json::write_value;
use crate::model::{
    gpu,
    pool::PoolState,
    process::{command_line, pid_label},
};

/// The phases of the Trace Event Format that are used here.
const COUNTER: &str = "C";
const INSTANT: &str = "i";
const METADATA: &str = "M";

/// Numbered as PyTorch's `c10::DeviceType`.
enum DeviceType {
    Cpu = 0,
    Cuda = 1,
}

/// PyTorch's device index for memory that is on no GPU.
const NO_DEVICE: i32 = -1;

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1000.0
}

/// The number that the trace knows a process by. In a merged snapshot pids can collide, so that uses the id.
fn track(process: &Process) -> u64 {
    if process.host.is_empty() { process.pid.into() } else { process.id }
}

fn counter_events(process: &Process, domain: &Domain) -> Vec<Value> {
    let Some(timeline) = &domain.timeline else { return Vec::new() };
    let mut name = domain.name.clone();
    if let Some(device) = &domain.device {
        name += &format!(" {device}");
    }
    if domain.estimated {
        name += " (estimated)";
    }
    let pid = track(process);
    let event = |time_ns, bytes: u64| {
        let time = microseconds(time_ns);
        json!({"ph": COUNTER, "name": name, "pid": pid, "ts": time, "args": {"bytes": bytes}})
    };
    // A counter has one value at a time. So show each interval's maximum, and from halfway through its last value.
    let points = timeline.start_ns.iter().zip(&timeline.max_bytes).zip(&timeline.end_bytes);
    let halfway = |start: u64| start.saturating_add(timeline.interval_ns / 2);
    points.flat_map(|((&start, &max), &end)| [event(start, max), event(halfway(start), end)]).collect()
}

/// A counter for each GPU that has had private pools.
fn private_pool_events(snapshot: &Snapshot) -> impl Iterator<Item = Value> {
    let domains = snapshot.details.chunk_by(|a, b| (a.process, a.domain) == (b.process, b.domain));
    domains.flat_map(|details| {
        let events = Vec::from_iter(details.iter().filter(|it| gpu::action_name(it).is_some()));
        PoolState::at_end(details).private_free_after(&events).into_iter().map(|(event, bytes)| {
            let process = &snapshot.processes[event.process as usize];
            let device = process.domains[event.domain as usize].device();
            json!({
                "ph": COUNTER, "name": format!("torch {device} unused in private pools"),
                "pid": track(process), "ts": microseconds(event.time_ns), "args": {"bytes": bytes},
            })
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
        let gpu = gpu::index(&process.domains[event.domain as usize]);
        let device_type = if gpu.is_some() { DeviceType::Cuda } else { DeviceType::Cpu };
        let mut arguments = json!({
            "Bytes": bytes,
            "Total Allocated": event.total_allocated,
            "Total Reserved": event.total_reserved,
            "Device Type": device_type as u8,
            "Device Id": gpu.map_or(NO_DEVICE, i32::from),
        });
        if event.kind() != Kind::Oom {
            arguments["Addr"] = event.address.into();
        }
        if let Some(pool) = event.private_pool {
            arguments["Private Pool"] = format!("({}, {})", pool.first, pool.second).into();
        }
        Some(json!({
            "ph": INSTANT, "cat": "cpu_instant_event", "s": "t", "name": name,
            "pid": track(process), "tid": event.thread, "ts": microseconds(event.time_ns), "args": arguments,
        }))
    })
}

pub fn write(snapshot: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    let names = snapshot.processes.iter().map(|process| {
        let name = command_line(process);
        let name = if process.host.is_empty() { name } else { format!("{name} ({})", pid_label(process)) };
        json!({"ph": METADATA, "name": "process_name", "pid": track(process), "args": {"name": name}})
    });
    let counters = snapshot
        .processes
        .iter()
        .flat_map(|process| process.domains.iter().flat_map(|domain| counter_events(process, domain)));
    let started = snapshot.info.as_ref().map_or(0, |info| info.started_unix_ns);
    writeln!(out, r#"{{"baseTimeNanoseconds":{started},"traceEvents":["#)?;
    for (index, event) in
        names.chain(counters).chain(private_pool_events(snapshot)).chain(memory_events(snapshot)).enumerate()
    {
        out.write_all(if index == 0 { b"" } else { b"," })?;
        write_value(&event, out)?;
    }
    writeln!(out, "]}}")
}
