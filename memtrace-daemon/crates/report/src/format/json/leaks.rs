//! The lines that keep growing.

use std::io::{self, Write};

use hashbrown::HashMap;
use memtrace_proto::Snapshot;
use serde::Serialize;

use super::{
    escape::write_value,
    snapshot::Report,
    stacks::{Frame, Frames, ProcessRef, Stack, stack},
};
use crate::transform::{
    leaks::{Leaks, Suspect},
    selection::Selection,
};

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    report: Report<'a>,
    not_judged: Vec<ProcessRef<'a>>,
    leaks: Vec<Leak<'a>>,
    steps: Vec<Leak<'a>>,
}

#[derive(Serialize)]
struct Leak<'a> {
    domain: &'a str,
    device: Option<&'a str>,
    devices: Vec<&'a String>,
    also_in: &'a [String],
    estimated: bool,
    trend: &'static str,
    doubles: bool,
    bytes_per_minute: u64,
    grown_bytes: u64,
    from_ns: u64,
    to_ns: u64,
    processes: Vec<ProcessRef<'a>>,
    stack_count: usize,
    model_call: Option<Frame<'a>>,
    /// Only if the holder is not known, and then in place of the stack's frames.
    first_toucher: Option<Frames<'a>>,
    #[serde(flatten)]
    stack: Stack<'a>,
}

impl<'a> Leak<'a> {
    fn new(snapshot: &'a Snapshot, suspect: &'a Suspect) -> Self {
        let mut stack = stack(snapshot, &suspect.usage);
        let first_toucher = (!suspect.has_holder()).then(|| stack.take_frames());
        Self {
            domain: &suspect.domain,
            device: suspect.key().device,
            devices: suspect.devices.iter().flatten().collect(),
            also_in: &suspect.also_in,
            estimated: suspect.estimated,
            trend: suspect.trend.shape.name(),
            doubles: suspect.trend.doubles,
            bytes_per_minute: suspect.trend.bytes_per_minute.round() as u64,
            grown_bytes: suspect.trend.grown_bytes,
            from_ns: suspect.trend.span.from_ns,
            to_ns: suspect.trend.span.to_ns,
            processes: suspect
                .processes
                .iter()
                .map(|&it| ProcessRef::new(&snapshot.processes[it as usize]))
                .collect(),
            stack_count: suspect.stacks(),
            model_call: suspect.model_call.map(|it| Frame::new(&snapshot.frames[it as usize])),
            first_toucher,
            stack,
        }
    }
}

/// The first `top` of each domain.
fn listed<'a>(snapshot: &'a Snapshot, suspects: &'a [Suspect], top: Option<usize>) -> Vec<Leak<'a>> {
    let mut counts = HashMap::<_, usize>::new();
    let has_room = |it: &&'a Suspect| {
        let count = counts.entry(it.key()).or_default();
        *count += 1;
        top.is_none_or(|top| *count <= top)
    };
    suspects.iter().filter(has_room).map(|it| Leak::new(snapshot, it)).collect()
}

/// Writes the processes, the lines that keep growing, with the most at stake first, and the lasting steps.
pub fn write_leaks(leaks: &Leaks, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let snapshot = leaks.snapshot;
    let info = snapshot.info.clone().unwrap_or_default();
    let document = Document {
        report: Report::new(&info, &snapshot.processes),
        not_judged: snapshot
            .processes
            .iter()
            .filter(|it| leaks.is_too_brief(it))
            .map(ProcessRef::new)
            .collect(),
        leaks: listed(snapshot, &leaks.growing, selection.top),
        steps: listed(snapshot, &leaks.steps, selection.top),
    };
    write_value(&document, out)
}
