//! A snapshot: its header, and its processes with their domains.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use memtrace_proto::{self as proto, Snapshot};
use serde::Serialize;

use super::{
    escape::write_value,
    findings::Finding,
    footprint::Footprint,
    gpu::{Gpu, Pool},
    stacks::{Counters, Frames, Stack, Timeline, stack, timeline, unless_empty},
    window::{Resolution, Window},
};
use crate::model::{
    gpu,
    process::{has_exited, peak_rss, state_name},
};

#[derive(Serialize)]
pub struct Report<'a> {
    version: &'a str,
    host: &'a str,
    started_unix_ms: u64,
    taken_ns: u64,
    window: Option<Window>,
    lost_events: u64,
    findings: Option<Vec<Finding<'a>>>,
    folded: Folded<'a>,
    processes: Vec<Process<'a>>,
}

/// The sums of the ended processes that the daemon no longer lists.
#[derive(Serialize)]
struct Folded<'a> {
    processes: u64,
    gaps: Vec<Remark<'a>>,
    domains: Vec<Domain<'a>>,
}

#[derive(Serialize)]
struct Process<'a> {
    id: u64,
    parent_id: Option<u64>,
    pid: u32,
    parent_pid: u32,
    command: &'a [String],
    label: Option<&'a str>,
    state: &'static str,
    exited: bool,
    exit_code: Option<u32>,
    exit_signal: Option<u32>,
    started_ns: u64,
    ended_ns: Option<u64>,
    lost_events: u64,
    gaps: Vec<Remark<'a>>,
    notes: Vec<Remark<'a>>,
    host: Option<&'a str>,
    copies: Option<u32>,
    uid: Option<u32>,
    cgroup: Option<&'a str>,
    container_id: Option<&'a str>,
    unit: Option<&'a str>,
    namespace: Option<&'a str>,
    pod: Option<&'a str>,
    container: Option<&'a str>,
    job: Option<&'a str>,
    oom_killed: bool,
    heap_source: Option<&'a str>,
    rss: Option<Timeline<'a>>,
    peak_rss_bytes: Option<u64>,
    footprint: Option<Footprint>,
    gpus: Vec<Gpu<'a>>,
    domains: Vec<Domain<'a>>,
}

/// A gap or a note.
#[derive(Serialize)]
struct Remark<'a> {
    kind: &'a str,
    detail: &'a str,
}

#[derive(Serialize)]
struct Domain<'a> {
    domain: &'a str,
    device: Option<&'a str>,
    estimated: bool,
    #[serde(flatten, with = "Counters")]
    counters: proto::Counters,
    reserved_bytes: Option<u64>,
    unknown_frees: u64,
    peak_ns: u64,
    resolution: Option<Resolution>,
    kinds: BTreeMap<&'a str, u64>,
    timeline: Option<Timeline<'a>>,
    stacks: Vec<Stack<'a>>,
    #[serde(flatten)]
    pool: Option<Pool>,
    out_of_memory: Vec<OutOfMemory<'a>>,
    pins: Vec<Pin<'a>>,
}

#[derive(Serialize)]
struct OutOfMemory<'a> {
    time_ns: u64,
    requested_bytes: u64,
    live_bytes: u64,
    reserved_bytes: u64,
    private_pool_bytes: Option<u64>,
    frames: Frames<'a>,
    stacks: Vec<LiveStack<'a>>,
}

#[derive(Serialize)]
struct LiveStack<'a> {
    live_bytes: u64,
    live_count: u64,
    frames: Frames<'a>,
}

/// A stack whose live blocks keep free pages in the heap.
#[derive(Serialize)]
struct Pin<'a> {
    pinned_bytes: u64,
    /// Set if it is from before the process's end.
    time_ns: Option<u64>,
    live_bytes: u64,
    live_count: u64,
    frames: Frames<'a>,
}

fn gaps(gaps: &[proto::Gap]) -> Vec<Remark<'_>> {
    gaps.iter().map(|gap| Remark { kind: &gap.kind, detail: &gap.detail }).collect()
}

fn domain(domain: &proto::Domain) -> Domain<'_> {
    Domain {
        domain: &domain.name,
        device: domain.device.as_deref(),
        estimated: domain.estimated,
        counters: domain.counters.unwrap_or_default(),
        reserved_bytes: domain.reserved_bytes,
        unknown_frees: domain.unknown_frees,
        peak_ns: domain.peak_ns,
        resolution: domain.resolution.map(Resolution::from),
        kinds: domain.kinds.iter().map(|it| (&*it.kind, it.live_bytes)).collect(),
        timeline: timeline(domain.timeline.as_ref()),
        stacks: Vec::new(),
        pool: domain.pool.map(Pool::from),
        out_of_memory: Vec::new(),
        pins: Vec::new(),
    }
}

fn process<'a>(info: &'a proto::Info, process: &'a proto::Process) -> Process<'a> {
    Process {
        id: process.id,
        parent_id: Some(process.parent_id).filter(|&id| id != 0),
        pid: process.pid,
        parent_pid: process.parent_pid,
        command: &process.command,
        label: unless_empty(&process.label),
        state: state_name(process),
        exited: has_exited(process),
        exit_code: process.exit_code,
        exit_signal: process.exit_signal,
        started_ns: process.started_ns,
        ended_ns: process.ended_ns,
        lost_events: process.lost_events,
        gaps: gaps(&process.gaps),
        notes: process.notes.iter().map(|note| Remark { kind: &note.kind, detail: &note.detail }).collect(),
        host: unless_empty(&process.host).or(unless_empty(&info.host)),
        copies: Some(process.copies).filter(|&copies| copies > 0),
        uid: process.uid,
        cgroup: unless_empty(&process.cgroup),
        container_id: unless_empty(&process.container_id),
        unit: unless_empty(&process.unit),
        namespace: unless_empty(&process.namespace),
        pod: unless_empty(&process.pod),
        container: unless_empty(&process.container),
        job: unless_empty(&process.job),
        oom_killed: process.oom_killed,
        heap_source: unless_empty(&process.heap_source),
        rss: timeline(process.rss.as_ref()),
        peak_rss_bytes: peak_rss(process),
        footprint: process.footprint.map(Footprint::from),
        gpus: process.gpus.iter().map(Gpu::from).collect(),
        domains: process.domains.iter().map(domain).collect(),
    }
}

impl<'a> Report<'a> {
    /// The header and the processes, with no stacks.
    pub fn new(info: &'a proto::Info, processes: &'a [proto::Process]) -> Self {
        Self {
            version: &info.version,
            host: &info.host,
            started_unix_ms: info.started_unix_ns / 1_000_000,
            taken_ns: info.taken_ns,
            window: info.window.map(Window::from),
            lost_events: info.lost_events,
            findings: info.findings.as_ref().map(|it| it.findings.iter().map(Finding::new).collect()),
            folded: Folded {
                processes: info.folded_processes,
                gaps: gaps(&info.folded_gaps),
                domains: info.folded_domains.iter().map(domain).collect(),
            },
            processes: processes.iter().map(|it| process(info, it)).collect(),
        }
    }
}

pub fn write(snapshot: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    let info = snapshot.info.clone().unwrap_or_default();
    let mut report = Report::new(&info, &snapshot.processes);
    let processes = &mut report.processes;
    for usage in &snapshot.usages {
        processes[usage.process as usize].domains[usage.domain as usize].stacks.push(stack(snapshot, usage));
    }
    let frames = |detail: &proto::Detail| Frames::new(snapshot, detail.stack);
    for gpu::OutOfMemory { request, holders } in gpu::out_of_memory_errors(snapshot) {
        processes[request.process as usize].domains[request.domain as usize].out_of_memory.push(
            OutOfMemory {
                time_ns: request.time_ns,
                requested_bytes: request.size,
                live_bytes: request.total_allocated,
                reserved_bytes: request.total_reserved,
                private_pool_bytes: request.private_pool_bytes,
                frames: frames(request),
                stacks: holders
                    .iter()
                    .map(|it| LiveStack { live_bytes: it.size, live_count: it.count, frames: frames(it) })
                    .collect(),
            },
        );
    }
    for pin in snapshot.details.iter().filter(|it| it.kind() == proto::detail::Kind::Pin) {
        processes[pin.process as usize].domains[pin.domain as usize].pins.push(Pin {
            pinned_bytes: pin.size,
            time_ns: Some(pin.time_ns).filter(|&time| time != 0),
            live_bytes: pin.requested_size,
            live_count: pin.count,
            frames: frames(pin),
        });
    }
    write_value(&report, out)
}
