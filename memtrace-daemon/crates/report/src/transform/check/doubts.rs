//! Which gaps keep a figure from being trusted.

use memtrace_proto::{Gap, Process, Snapshot, process::State};

use crate::model::{
    process::{pid_label, program},
    view::View,
};

/// What is being judged.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub domain: &'a str,
    /// Whether the figure is of some stacks, which are known by their frames.
    pub needs_frames: bool,
    /// Whether it is only about growth, which is seen although older blocks are not.
    pub is_of_growth: bool,
}

/// A gap that may have made a figure too low.
pub struct Doubt<'a> {
    /// `None` for the ended processes that are no longer listed.
    pub process: Option<&'a Process>,
    pub gap: &'a Gap,
}

impl Question<'_> {
    fn is_lowered_by(&self, gap: &Gap, process: Option<&Process>) -> bool {
        let has = |name| {
            process.is_some_and(|it| it.domains.iter().any(|it| it.name == name && it.stopped_ns.is_none()))
        };
        match &*gap.kind {
            // Short of memory, the daemon gives up whole heaps and processes.
            "memory_limit" if process.is_none_or(|it| it.state() == State::Unfollowed) => true,
            "memory_limit" if self.domain == "heap" && !has("heap") => true,
            // A 32-bit program has no figures at all.
            "allocator_not_probed" if process.is_some() && !has("mapped") && !has("resident") => true,
            "attached_late" | "probed_late" if self.is_of_growth => false,
            // PyTorch reports its totals, older blocks included.
            "attached_late" if self.domain == "torch" => self.needs_frames,
            "heap_off" | "over_budget" | "allocator_not_probed" => self.domain == "heap",
            "probed_late" | "unreliable_kernel" | "unreadable_file" => {
                !matches!(self.domain, "resident" | "mapped") || self.needs_frames
            }
            "resident_off" => self.domain == "resident",
            "unseen_blocks" => self.domain == "torch" && self.needs_frames,
            "torch_degraded" => self.domain == "torch",
            "python_unreadable" | "memory_limit" => self.needs_frames,
            "filtered" => self.needs_frames || self.is_of_growth,
            // The stacks that were cut are counted in the upper bound.
            "truncated_stacks" => false,
            // That covers the kinds that a later release adds.
            _ => true,
        }
    }

    /// The gaps that leave it open whether every process is within `limit` bytes.
    pub fn doubts<'a>(&self, snapshot: &'a Snapshot, limit: Option<u64>) -> Vec<Doubt<'a>> {
        let of_process = |process: &'a Process| {
            let is_small = self.domain == "heap"
                && limit.zip(most_in_heap(process)).is_some_and(|(limit, most)| most <= limit);
            let gaps =
                process.gaps.iter().filter(move |gap| !is_small && self.is_lowered_by(gap, Some(process)));
            gaps.map(move |gap| Doubt { process: Some(process), gap })
        };
        let folded =
            snapshot.info.iter().flat_map(|it| &it.folded_gaps).filter(|gap| self.is_lowered_by(gap, None));
        snapshot
            .processes
            .iter()
            .flat_map(of_process)
            .chain(folded.map(|gap| Doubt { process: None, gap }))
            .collect()
    }
}

/// A helper whose allocator was missed, such as a static `ldconfig`, has had no more heap than it has mapped.
fn most_in_heap(process: &Process) -> Option<u64> {
    let only_misses_calls = |gap: &Gap| {
        matches!(
            &*gap.kind,
            "allocator_not_probed"
                | "probed_late"
                | "unreadable_file"
                | "truncated_stacks"
                | "python_unreadable"
        )
    };
    let mapped = process
        .domains
        .iter()
        .find(|it| it.name == "mapped")
        .filter(|_| process.gaps.iter().all(only_misses_calls))?;
    Some(View::Peak.of(mapped.counters).bytes.max(process.peak_rss_bytes.unwrap_or(0)))
}

/// Whether frees may have been missed, so that the figures can be too high as well.
pub fn may_be_too_high(gap: &Gap) -> bool {
    matches!(&*gap.kind, "lost_events" | "daemon_failed")
}

impl Doubt<'_> {
    /// Such as `pid 7 (server) has the gap attached_late: it was running before …`.
    pub fn describe(&self) -> String {
        match self.process {
            Some(it) => format!(
                "pid {} ({}) has the gap {}: {}",
                pid_label(it),
                program(it),
                self.gap.kind,
                self.gap.detail
            ),
            None => self.gap.detail.clone(),
        }
    }
}
