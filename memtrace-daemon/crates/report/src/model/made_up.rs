//! Frames, timelines and snapshots for tests.

use memtrace_proto::{Counters, Domain, Frame, Info, Process, Snapshot, Stack, Timeline, Usage, frame::Kind};

pub const MIB: u64 = 1 << 20;
pub const SECOND: u64 = 1_000_000_000;

/// A frame of machine code with no line.
pub fn native(function: &str, module: &str) -> Frame {
    Frame {
        kind: Kind::Native.into(),
        function: Some(function.into()),
        module: Some(module.into()),
        ..Frame::default()
    }
}

/// A frame on line 7 of its file.
pub fn python(function: &str, file: &str) -> Frame {
    Frame {
        kind: Kind::Python.into(),
        function: Some(function.into()),
        file: Some(file.into()),
        line: Some(7),
        ..Frame::default()
    }
}

/// A point each second, with its maximum and its end.
pub fn timeline(points: impl IntoIterator<Item = (u64, u64)>) -> Timeline {
    let (max_bytes, end_bytes): (Vec<_>, Vec<_>) = points.into_iter().unzip();
    let start_ns = (0..max_bytes.len() as u64).map(|second| second * SECOND).collect();
    Timeline { interval_ns: SECOND, start_ns, max_bytes, end_bytes }
}

/// One running process, pid 100, that has been traced for so many seconds.
pub fn job(command: &str, seconds: u64) -> Snapshot {
    let process = Process {
        id: 1,
        pid: 100,
        command: command.split(' ').map(Into::into).collect(),
        state: memtrace_proto::process::State::Running.into(),
        ..Process::default()
    };
    let info = Info { taken_ns: seconds * SECOND, ..Info::default() };
    Snapshot { info: Some(info), processes: vec![process], ..Snapshot::default() }
}

/// Adds a stack, innermost frame first, and returns its index.
pub fn add_stack(snapshot: &mut Snapshot, frames: &[Frame]) -> u32 {
    let index = |frame: &Frame| {
        let known = snapshot.frames.iter().position(|it| it == frame);
        known.unwrap_or_else(|| {
            snapshot.frames.push(frame.clone());
            snapshot.frames.len() - 1
        }) as u32
    };
    let frames = frames.iter().map(index).collect();
    snapshot.stacks.push(Stack { frames, ..Stack::default() });
    snapshot.stacks.len() as u32 - 1
}

/// Adds a usage to a domain of the last process, and brings that domain's totals and peak up to date.
pub fn add_usage<'a>(
    snapshot: &'a mut Snapshot,
    domain: &str,
    frames: &[Frame],
    timeline: Timeline,
) -> &'a mut Usage {
    let stack = add_stack(snapshot, frames);
    let process = snapshot.processes.len() - 1;
    let domains = &mut snapshot.processes[process].domains;
    let place = domains.iter().position(|it| it.name == domain).unwrap_or_else(|| {
        domains.push(Domain { name: domain.into(), estimated: domain == "resident", ..Domain::default() });
        domains.len() - 1
    });
    let total = &mut domains[place];
    let sum = super::sum::add_timelines(&total.timeline, &Some(timeline.clone())).unwrap();
    let peak_at = (0..sum.max_bytes.len()).rev().max_by_key(|&at| sum.max_bytes[at]).unwrap();
    let counters = |it: &Timeline| {
        let live_bytes = *it.end_bytes.last().unwrap();
        let peak_bytes = it.max_bytes.get(peak_at).copied().unwrap_or(live_bytes);
        Some(Counters { live_bytes, live_count: 1, peak_bytes, peak_count: 1, ..Counters::default() })
    };
    total.peak_ns = sum.start_ns[peak_at];
    total.counters = counters(&sum);
    total.timeline = Some(sum);
    let usage = Usage { process: process as u32, domain: place as u32, stack, ..Usage::default() };
    snapshot.usages.push(Usage { timeline: Some(timeline), ..usage.clone() });
    let is_sibling = |it: &&mut Usage| (it.process, it.domain) == (usage.process, usage.domain);
    for sibling in snapshot.usages.iter_mut().filter(is_sibling) {
        sibling.counters = counters(sibling.timeline.as_ref().unwrap());
    }
    snapshot.usages.last_mut().unwrap()
}
