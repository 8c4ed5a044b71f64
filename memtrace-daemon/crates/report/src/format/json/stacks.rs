//! A stack with its figures, as snapshots, diffs and leaks all have it.

use memtrace_proto::{self as proto, Snapshot, Usage};
use serde::{Serialize, Serializer};

use crate::model::{frame::is_python, process::program};

#[derive(Serialize)]
#[serde(remote = "proto::Counters")]
pub struct Counters {
    live_bytes: u64,
    live_count: u64,
    peak_bytes: u64,
    peak_count: u64,
    allocated_bytes: u64,
    allocated_count: u64,
    temporary_bytes: u64,
    temporary_count: u64,
    failed_count: u64,
}

#[derive(Serialize)]
pub struct Timeline<'a> {
    interval_ns: u64,
    start_ns: &'a [u64],
    max_bytes: &'a [u64],
    end_bytes: &'a [u64],
}

#[derive(Serialize)]
pub struct Stack<'a> {
    #[serde(flatten, with = "Counters")]
    counters: proto::Counters,
    timeline: Option<Timeline<'a>>,
    live_age_ns: Option<u64>,
    #[serde(flatten)]
    call_stack: CallStack<'a>,
}

impl<'a> Stack<'a> {
    /// Leaves it with no frames.
    pub fn take_frames(&mut self) -> Frames<'a> {
        std::mem::replace(&mut self.call_stack.frames, Frames { all: &[], indexes: &[] })
    }
}

/// Names a process that is described elsewhere in the report.
#[derive(Serialize)]
pub struct ProcessRef<'a> {
    id: u64,
    pid: u32,
    program: &'a str,
}

impl<'a> ProcessRef<'a> {
    pub fn new(process: &'a proto::Process) -> Self {
        Self { id: process.id, pid: process.pid, program: program(process) }
    }
}

impl<'a> From<&'a proto::ProcessRef> for ProcessRef<'a> {
    fn from(process: &'a proto::ProcessRef) -> Self {
        Self { id: process.id, pid: process.pid, program: &process.program }
    }
}

/// A stack without its figures.
#[derive(Serialize)]
pub struct CallStack<'a> {
    kind: Option<&'a str>,
    truncated: bool,
    truncation: Option<&'a str>,
    by_frame_pointers: bool,
    frames: Frames<'a>,
}

impl<'a> CallStack<'a> {
    pub fn new(snapshot: &'a Snapshot, stack: u32, kind: &'a str) -> Self {
        let stack = &snapshot.stacks[stack as usize];
        Self {
            kind: unless_empty(kind),
            truncated: !stack.truncation.is_empty(),
            truncation: unless_empty(&stack.truncation),
            by_frame_pointers: stack.by_frame_pointers,
            frames: Frames { all: &snapshot.frames, indexes: &stack.frames },
        }
    }
}

/// A stack's frames. They are serialized straight from the snapshot's list, since a report can have millions.
pub struct Frames<'a> {
    all: &'a [proto::Frame],
    indexes: &'a [u32],
}

impl<'a> Frames<'a> {
    /// With no stack, there are no frames.
    pub fn new(snapshot: &'a Snapshot, stack: Option<u32>) -> Self {
        Self {
            all: &snapshot.frames,
            indexes: stack.map_or(&[], |index| &snapshot.stacks[index as usize].frames),
        }
    }
}

#[derive(Serialize)]
pub struct Frame<'a> {
    function: Option<&'a str>,
    file: Option<&'a str>,
    line: Option<u32>,
    module: Option<&'a str>,
    offset: Option<u64>,
    build_id: Option<&'a str>,
    inlined: bool,
    internal: bool,
    kind: &'static str,
}

impl<'a> Frame<'a> {
    pub fn new(frame: &'a proto::Frame) -> Self {
        Self {
            function: frame.function.as_deref(),
            file: frame.file.as_deref(),
            line: frame.line,
            module: frame.module.as_deref(),
            offset: frame.offset,
            build_id: frame.build_id.as_deref(),
            inlined: frame.inlined,
            internal: frame.internal,
            kind: if is_python(frame) { "python" } else { "native" },
        }
    }
}

impl Serialize for Frames<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.indexes.iter().map(|&index| Frame::new(&self.all[index as usize])))
    }
}

pub fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn timeline(timeline: Option<&proto::Timeline>) -> Option<Timeline<'_>> {
    let proto::Timeline { interval_ns, start_ns, max_bytes, end_bytes } = timeline?;
    Some(Timeline { interval_ns: *interval_ns, start_ns, max_bytes, end_bytes })
}

pub fn stack<'a>(snapshot: &'a Snapshot, usage: &'a Usage) -> Stack<'a> {
    Stack {
        counters: usage.counters.unwrap_or_default(),
        timeline: timeline(usage.timeline.as_ref()),
        live_age_ns: usage.live_age_ns,
        call_stack: CallStack::new(snapshot, usage.stack, &usage.kind),
    }
}
