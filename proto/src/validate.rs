//! Checking a snapshot that came from outside, so that the reports can index into it freely.

use crate::{Detail, Info, Process, Snapshot, Timeline, Usage};

type Checked = Result<(), &'static str>;

fn require(holds: bool, fault: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(fault) }
}

pub(crate) fn check_header(info: Option<&Info>) -> Checked {
    require(info.is_some(), "it has no header")
}

/// A timeline's three lists must have the same length.
fn check_timeline(timeline: Option<&Timeline>) -> Checked {
    let is_even = |it: &Timeline| [it.max_bytes.len(), it.end_bytes.len()] == [it.start_ns.len(); 2];
    require(timeline.is_none_or(is_even), "a timeline is uneven")
}

/// The lengths of the lists that indexes lead into.
#[derive(Default)]
pub(crate) struct Bounds {
    /// By process.
    domains: Vec<usize>,
    pub frames: usize,
    pub stacks: usize,
}

impl Bounds {
    pub fn add_processes(&mut self, processes: &[Process]) -> Checked {
        self.domains.extend(processes.iter().map(|process| process.domains.len()));
        let of_domains = processes.iter().flat_map(|it| &it.domains).map(|domain| domain.timeline.as_ref());
        of_domains.chain(processes.iter().map(|process| process.rss.as_ref())).try_for_each(check_timeline)
    }

    pub fn check_frames(&self, frames: &[u32]) -> Checked {
        let highest = frames.iter().copied().max();
        require(highest.is_none_or(|it| (it as usize) < self.frames), "a stack has a frame that is missing")
    }

    pub fn check_usage(&self, usage: &Usage) -> Checked {
        self.check_indexes(usage.process, usage.domain, Some(usage.stack))?;
        check_timeline(usage.timeline.as_ref())
    }

    pub fn check_detail(&self, detail: &Detail) -> Checked {
        self.check_indexes(detail.process, detail.domain, detail.stack)
    }

    fn check_indexes(&self, process: u32, domain: u32, stack: Option<u32>) -> Checked {
        let domains = self.domains.get(process as usize).copied().unwrap_or(0);
        require((domain as usize) < domains, "something belongs to a process that is missing")?;
        require(stack.is_none_or(|stack| (stack as usize) < self.stacks), "a stack is missing")
    }
}

impl Snapshot {
    /// Checks that it has a header, that every index leads somewhere, and that timelines are well formed. The error
    /// says what is wrong.
    pub fn validate(&self) -> Result<(), &'static str> {
        check_header(self.info.as_ref())?;
        let mut bounds = Bounds { frames: self.frames.len(), stacks: self.stacks.len(), ..Bounds::default() };
        bounds.add_processes(&self.processes)?;
        self.stacks.iter().try_for_each(|stack| bounds.check_frames(&stack.frames))?;
        self.usages.iter().try_for_each(|usage| bounds.check_usage(usage))?;
        self.details.iter().try_for_each(|detail| bounds.check_detail(detail))
    }
}
