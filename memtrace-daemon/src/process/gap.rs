//! The reasons why a process's numbers or stacks can be incomplete, and how each is put to the user.

use std::collections::BTreeMap;

use memtrace_common::{maps::Loss, paging::WINDOW_PAGES, site::LARGEST_CACHED};
use memtrace_report::units::{bytes, count};

use super::{Coverage, HeapMode, Part, Summary, UsedFile, text};
use crate::{memory::Domain, stack::Cut};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gap {
    AttachedLate,
    /// An exec dropped the probes, and they were put back.
    ProbesDropped,
    /// The kernel refused to put the probes on the process, with this error.
    ProbesRefused(String),
    /// It came from processes that kept ending before the probes could be put on them.
    OutranProbes,
    /// A relative ended before its probes were pinned, and may have taken them along.
    UnreliableKernel,
    Unfollowed,
    /// One of the daemon's threads has panicked.
    DaemonFailed,
    HeapOff,
    /// The record of some of its code was lost, or that could not be looked up before it had gone.
    MappingMissed,
    /// Its heap was turned on as it ran.
    HeapStarted,
    HeapStopped,
    /// Its tree was over its budget, and its heap has been traced in this way since.
    OverBudget(HeapMode),
    /// The daemon was short of memory, and has done this.
    MemoryLimit(&'static str),
    /// The daemon was short of memory, and has turned off its heap or that of an ancestor.
    HeapOffForMemory,
    StacksMerged,
    Is32Bit,
    /// Page faults can't be traced, for this reason.
    NoFaults(String),
    /// The perf map's name, and why it is not used.
    PerfMapRefused(String, &'static str),
    LostEvents(Loss, u64),
    /// The kernel has skipped the programs this often, for processes that it doesn't name.
    SkippedRuns(u64),
    /// Its start or end was among the lost events.
    LostLifecycle,
    TruncatedStacks(Cut, u64),
    /// This and the next five have the path of a file.
    ProbedLate(String),
    NotYetProbed(String),
    /// It could not be read before it had gone.
    NotInspected(String),
    OnlyLargeBlocks(String),
    AllocatorNotProbed(String, String),
    /// The probes were taken off this file for a writer.
    Written(String),
    NoAllocator,
    /// PyTorch's totals have had blocks that we did not see allocated.
    Unseen,
    TorchWithoutTrace,
    TorchBypassed,
    UnreadableFile(String),
    /// The interpreter's path, and the reason.
    PythonUnreadable(String, String),
}

impl Gap {
    /// Whether it holds for a child with this `heap` too. Across an exec, only if it doesn't come from the program.
    pub fn is_inherited(&self, heap: HeapMode, across_exec: bool) -> bool {
        match self {
            Self::ProbesRefused(_) | Self::OutranProbes => true,
            Self::HeapOffForMemory => !heap.is_on(),
            Self::PythonUnreadable(..) | Self::MappingMissed => !across_exec,
            _ => false,
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::AttachedLate | Self::HeapStarted => "attached_late",
            Self::ProbesDropped | Self::ProbedLate(_) | Self::NotYetProbed(_) => "probed_late",
            Self::UnreliableKernel => "unreliable_kernel",
            Self::Unfollowed => "unfollowed",
            Self::DaemonFailed => "daemon_failed",
            Self::HeapOff | Self::HeapStopped => "heap_off",
            Self::OverBudget(_) => "over_budget",
            Self::MemoryLimit(_) | Self::HeapOffForMemory | Self::StacksMerged => "memory_limit",
            Self::NoFaults(_) => "resident_off",
            Self::Unseen => "unseen_blocks",
            Self::TorchWithoutTrace | Self::TorchBypassed => "torch_degraded",
            Self::LostEvents(..) | Self::SkippedRuns(_) | Self::LostLifecycle => "lost_events",
            Self::TruncatedStacks(..) => "truncated_stacks",
            Self::ProbesRefused(_)
            | Self::AllocatorNotProbed(..)
            | Self::OutranProbes
            | Self::OnlyLargeBlocks(_)
            | Self::Written(_)
            | Self::NoAllocator
            | Self::Is32Bit => "allocator_not_probed",
            Self::UnreadableFile(_)
            | Self::NotInspected(_)
            | Self::MappingMissed
            | Self::PerfMapRefused(..) => "unreadable_file",
            Self::PythonUnreadable(..) => "python_unreadable",
        }
    }

    pub fn detail(&self) -> String {
        match self {
            Self::AttachedLate => "it was already running when it was first followed; what it allocated before is not counted".into(),
            Self::ProbesDropped => {
                "the kernel took the probes off when it ran a set-uid program; calls made before they were put back \
                 are not counted"
                    .into()
            }
            Self::ProbesRefused(error) => format!("the probes could not be put on it ({error}); its heap is not counted"),
            Self::OutranProbes => "its ancestors came and went too fast to be given the probes of a new allocator".into(),
            Self::UnreliableKernel => {
                "a relative exited just after it started, which before Linux 6.12 can take its probes off for a moment; \
                 some of its calls may not be counted".into()
            }
            Self::Unfollowed => "it is no longer followed; its figures are from the moment that tracing stopped".into(),
            Self::DaemonFailed => "memtraced has failed; the figures are from that moment, and may be wrong".into(),
            Self::Unseen => "some of PyTorch's blocks are older than the trace; they are in its totals, with no stacks".into(),
            Self::TorchWithoutTrace => {
                "this PyTorch has no allocator trace (it came in 2.2), so segments are taken from cudaMalloc, \
                 expandable ones are missing, and blocks that wait for a stream count as free".into()
            }
            Self::TorchBypassed => {
                "PyTorch is not using its caching allocator, as with backend:cudaMallocAsync, \
                 so its tensors show only in the cuda domain".into()
            }
            Self::HeapOff => "the heap is not traced (--heap off)".into(),
            Self::HeapStarted => "its heap was turned on as it ran; what it allocated before that is not counted".into(),
            Self::HeapStopped => "its heap is no longer traced; those figures are from the moment that tracing stopped".into(),
            Self::OverBudget(HeapMode::Off) => "its probes cost more than --max-overhead, so its heap was turned off".into(),
            Self::OverBudget(_) => "its probes cost more than --max-overhead, so its heap has been sampled since".into(),
            Self::MemoryLimit(remedy) => format!("the daemon was near --max-memory, so {remedy}"),
            Self::HeapOffForMemory => "the daemon was near --max-memory, so its heap was turned off".into(),
            Self::StacksMerged => {
                "its smallest stacks were merged into their callers, to stay within the daemon's limits; \
                 the totals are exact".into()
            }
            Self::Is32Bit => "it is a 32-bit program, so none of its memory is counted".into(),
            Self::NoFaults(why) => format!("its resident pages are not counted: {why}"),
            Self::PerfMapRefused(name, why) => format!("/tmp/{name} is not used, so its JIT frames have no names: {why}"),
            Self::LostEvents(cause, lost) => {
                format!("{} lost, so its figures may be too high or too low: {}", count(*lost, "event", "events"), explain(*cause))
            }
            Self::SkippedRuns(runs) => format!(
                "while it ran, the kernel skipped the probes for {} on this machine, because another task was \
                 preempted in them; it may lack a child, a mapping or some pages",
                count(*runs, "event", "events")
            ),
            Self::LostLifecycle => "the record of its start or its end was among the events that were lost".into(),
            Self::TruncatedStacks(cut, calls) => {
                let calls = count(*calls, "call or page fault has", "calls or page faults have");
                format!("{calls} an incomplete stack: {}", cut.reason())
            }
            Self::ProbedLate(path) => {
                format!("the allocator in {path} was probed a moment after it was loaded; any calls before that are not counted")
            }
            Self::NotYetProbed(path) => format!("the allocator in {path} had not been probed yet, so its calls are not counted"),
            Self::NotInspected(path) => format!("{path} could not be read in time, so any allocator in it is not counted"),
            Self::MappingMissed => "some of its code could not be looked up, so any allocator in that is not counted".into(),
            Self::OnlyLargeBlocks(path) => format!(
                "blocks of up to {} from the jemalloc in {path} are not counted, because its fast paths are inlined. \
                 The resident domain has their pages",
                bytes(LARGEST_CACHED)
            ),
            Self::AllocatorNotProbed(path, why) => format!("calls to the allocator in {path} are not counted: {why}"),
            Self::Written(path) => {
                format!("{path} was opened for writing, so its probes were taken off; calls in that time are not counted")
            }
            Self::NoAllocator => {
                "it has no malloc with symbols, so its heap is not counted; the resident domain has its pages".into()
            }
            Self::PythonUnreadable(path, why) => format!("the Python in {path} can't be read, so its code has only native frames: {why}"),
            Self::UnreadableFile(path) => {
                format!("{path} could not be read in time or has been overwritten, so its frames have no names")
            }
        }
    }
}

fn explain(cause: Loss) -> &'static str {
    match cause {
        Loss::RingFull => "the daemon fell behind; a larger --ring-size helps",
        Loss::MappingDropped => "the daemon fell behind as it loaded code; a larger --ring-size helps",
        Loss::NoThreadState => "too many threads are traced, or the kernel had no memory for another",
        Loss::SamplesFull => "too many sampled blocks are live; a larger --sample-interval helps",
        Loss::ProcessesFull => "too many processes are followed, so some of its children are not",
        Loss::Unreadable => "the result of a call could not be read",
        Loss::Skipped => "the kernel skipped a probe, because another task was preempted in it",
    }
}

/// Every gap of a process that is known before its frames are named.
pub fn all(summary: &Summary) -> Vec<Gap> {
    if summary.files.iter().any(|used| used.file.is_32_bit) {
        return vec![Gap::Is32Bit];
    }
    [summary.gaps.clone(), in_books(summary), in_probing(summary)].concat()
}

/// The gap of a process for which a part of a file was not probed from the moment that it was loaded. Another gap
/// covers the files that the process had when the probes `caught_up` with it.
pub fn if_late(used: &UsedFile, part: Part, caught_up: u64) -> Option<Gap> {
    let path = || text::path(&used.file.path);
    match &used.coverage[part as usize] {
        Coverage::Failed(why) => Some(Gap::AllocatorNotProbed(path(), why.to_string())),
        _ if !used.is_late(part) || used.mapped <= caught_up => None,
        Coverage::Since(_) => Some(Gap::ProbedLate(path())),
        Coverage::None => Some(Gap::NotYetProbed(path())),
    }
}

/// What the state of the probes on a process's files means for its figures.
fn in_probing(summary: &Summary) -> Vec<Gap> {
    let mut gaps = Vec::new();
    let mut has_allocator = false;
    let uses_torch = summary.domains.iter().any(|it| matches!(it.domain, Domain::Torch(_)));
    for used in &summary.files {
        let path = || text::path(&used.file.path);
        let heap =
            summary.heap_so_far != 0 && summary.heap_stopped.is_none_or(|stopped| used.mapped < stopped);
        for part in Part::traced(heap) {
            let allocators = used.file.allocators(part).get();
            has_allocator |= part == Part::Heap && allocators.is_none_or(|it| !it.is_empty());
            let found = match allocators {
                None => vec![Some(Gap::NotInspected(path()))],
                Some(allocators) if allocators.is_empty() => continue,
                Some(allocators) => vec![
                    allocators.refusal.clone().map(|why| Gap::AllocatorNotProbed(path(), why)),
                    allocators.large_only.then(|| Gap::OnlyLargeBlocks(path())),
                    if_late(used, part, summary.caught_up)
                        .filter(|_| !summary.gaps.contains(&Gap::Written(path()))),
                    (uses_torch && allocators.torch_without_trace).then_some(Gap::TorchWithoutTrace),
                ],
            };
            for gap in found.into_iter().flatten() {
                if !gaps.contains(&gap) && !summary.gaps.contains(&gap) {
                    gaps.push(gap);
                }
            }
        }
    }
    gaps.extend(match summary.heap_so_far {
        0 => (!summary.gaps.contains(&Gap::HeapOffForMemory)).then_some(Gap::HeapOff),
        _ => (!has_allocator).then_some(Gap::NoAllocator),
    });
    gaps
}

/// What is missing from a process's records and stacks.
fn in_books(summary: &Summary) -> Vec<Gap> {
    let mut cuts = BTreeMap::new();
    for domain in &summary.domains {
        let per_call = if domain.domain == Domain::Resident { WINDOW_PAGES } else { 1 };
        for account in &domain.statement.accounts {
            // Nested imports go that deep, and what is missing then is the interpreter's own frames.
            let lacks_little = |cut: &Cut| *cut == Cut::TooDeep && account.stack.has_whole_python();
            if let Some(cut) = account.stack.cut.filter(|cut| !lacks_little(cut)) {
                *cuts.entry(cut).or_default() +=
                    account.counters.allocated.count / per_call + account.counters.failed;
            }
        }
    }
    let lost = Loss::ALL.into_iter().zip(summary.losses).filter(|&(_, lost)| lost > 0);
    let lost = lost.map(|(cause, lost)| Gap::LostEvents(cause, lost));
    let skipped = (summary.skipped_runs > 0).then_some(Gap::SkippedRuns(summary.skipped_runs));
    let gap = |(cut, calls)| match cut {
        Cut::Unseen => Gap::Unseen,
        Cut::Shed => Gap::MemoryLimit("stacks that held nothing, then or at the peak, were summed into one"),
        _ => Gap::TruncatedStacks(cut, calls),
    };
    let merged =
        summary.accounts().any(|account| account.stack.merged.is_some()).then_some(Gap::StacksMerged);
    lost.chain(skipped).chain(merged).chain(cuts.into_iter().map(gap)).collect()
}
