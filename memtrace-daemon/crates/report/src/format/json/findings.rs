//! The findings that a report opens with.

use memtrace_proto as proto;
use serde::Serialize;

use super::stacks::{Frame, ProcessRef};

#[derive(Serialize)]
pub struct Finding<'a> {
    kind: &'a str,
    processes: Vec<ProcessRef<'a>>,
    bytes: u64,
    text: &'a str,
    domain: Option<&'a str>,
    device: Option<&'a str>,
    own_frame: Option<u32>,
    frames: Vec<Frame<'a>>,
}

impl<'a> Finding<'a> {
    pub fn new(finding: &'a proto::Finding) -> Self {
        Self {
            kind: &finding.kind,
            processes: finding.processes.iter().map(ProcessRef::from).collect(),
            bytes: finding.bytes,
            text: &finding.text,
            domain: finding.domain.as_deref(),
            device: finding.device.as_deref(),
            own_frame: finding.own_frame,
            frames: finding.frames.iter().map(Frame::new).collect(),
        }
    }
}
