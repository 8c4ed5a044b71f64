//! Checking a snapshot that came from outside, so that the reports can index into it freely.

use crate::{Snapshot, Timeline};

/// Whether a timeline's three lists have the same length.
fn lists_match(timeline: Option<&Timeline>) -> bool {
    timeline
        .is_none_or(|it| it.start_ns.len() == it.max_bytes.len() && it.start_ns.len() == it.end_bytes.len())
}

impl Snapshot {
    /// Checks that it has a header, that every index leads somewhere, and that timelines are well formed. The error
    /// says what is wrong.
    pub fn validate(&self) -> Result<(), &'static str> {
        let Snapshot { info, processes, frames, stacks, usages, details } = self;
        let require = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
        require(info.is_some(), "it has no header")?;
        let mut all_frames = stacks.iter().flat_map(|stack| &stack.frames);
        require(
            all_frames.all(|&frame| (frame as usize) < frames.len()),
            "a stack has a frame that is missing",
        )?;
        let of_usages = usages.iter().map(|it| (it.process, it.domain, Some(it.stack)));
        for (process, domain, stack) in
            of_usages.chain(details.iter().map(|it| (it.process, it.domain, it.stack)))
        {
            let domains = processes.get(process as usize).map_or(0, |process| process.domains.len());
            require((domain as usize) < domains, "something belongs to a process that is missing")?;
            require(stack.is_none_or(|stack| (stack as usize) < stacks.len()), "a stack is missing")?;
        }
        let of_domains =
            processes.iter().flat_map(|process| &process.domains).map(|domain| domain.timeline.as_ref());
        require(
            of_domains
                .chain(processes.iter().map(|process| process.rss.as_ref()))
                .chain(usages.iter().map(|usage| usage.timeline.as_ref()))
                .all(lists_match),
            "a timeline is uneven",
        )
    }
}
