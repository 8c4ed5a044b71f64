//! The reasons why a process's numbers or stacks can be incomplete, and how each is put to the user.

use std::{collections::BTreeMap, sync::atomic::Ordering};

use memtrace_common::{maps::Loss, paging::WINDOW_PAGES};

use super::{HeapMode, MappedFile, Part, Probed, Probing, Summary, text};
use crate::{memory::Domain, report::units::count, stack::Cut};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gap {
    AttachedLate,
    /// An exec dropped the probes, and they were put back.
    ProbesDropped,
    /// The kernel refused to put the probes on the process, with this error.
    ProbesRefused(String),
    /// A relative ended before its probes were pinned, and may have taken them along.
    UnreliableKernel,
    Unfollowed,
    HeapOff,
    /// Its heap was turned on as it ran.
    HeapStarted,
    HeapStopped,
    /// Its tree was over its budget, and its heap has been traced in this way since.
    OverBudget(HeapMode),
    /// The daemon was short of memory, and has done this.
    MemoryLimit(&'static str),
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
    ProbedLate(String),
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
    pub fn kind(&self) -> &'static str {
        match self {
            Self::AttachedLate | Self::HeapStarted => "attached_late",
            Self::ProbesDropped | Self::ProbedLate(_) => "probed_late",
            Self::UnreliableKernel => "unreliable_kernel",
            Self::Unfollowed => "unfollowed",
            Self::HeapOff | Self::HeapStopped => "heap_off",
            Self::OverBudget(_) => "over_budget",
            Self::MemoryLimit(_) => "memory_limit",
            Self::NoFaults(_) => "resident_off",
            Self::Unseen => "unseen_blocks",
            Self::TorchWithoutTrace | Self::TorchBypassed => "torch_degraded",
            Self::LostEvents(..) | Self::SkippedRuns(_) | Self::LostLifecycle => "lost_events",
            Self::TruncatedStacks(..) => "truncated_stacks",
            Self::ProbesRefused(_)
            | Self::AllocatorNotProbed(..)
            | Self::Written(_)
            | Self::NoAllocator
            | Self::Is32Bit => "allocator_not_probed",
            Self::UnreadableFile(_) | Self::PerfMapRefused(..) => "unreadable_file",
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
            Self::UnreliableKernel => {
                "a relative exited just after it started, which before Linux 6.12 can take its probes off for a moment; \
                 some of its calls may not be counted".into()
            }
            Self::Unfollowed => "it is no longer followed; its figures are from the moment that tracing stopped".into(),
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
            Self::Is32Bit => "it is a 32-bit program, so none of its memory is counted".into(),
            Self::NoFaults(why) => format!("its resident pages are not counted: {why}"),
            Self::PerfMapRefused(name, why) => format!("/tmp/{name} is not used, so its JIT frames have no names: {why}"),
            Self::LostEvents(cause, lost) => {
                format!("{} lost, so its figures may be too high or too low: {}", count(*lost, "event", "events"), explain(*cause))
            }
            Self::SkippedRuns(runs) => format!(
                "while it ran, the kernel skipped the probes for up to {} on this machine, because another task was \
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
            Self::AllocatorNotProbed(path, why) => format!("calls to the allocator in {path} are not counted: {why}"),
            Self::Written(path) => {
                format!("{path} was opened for writing, so its probes were taken off; calls in that time are not counted")
            }
            Self::NoAllocator => {
                "it has no malloc with symbols, so its heap is not counted; the resident domain has its pages".into()
            }
            Self::PythonUnreadable(path, why) => format!("the Python in {path} can't be read, so its code has only native frames: {why}"),
            Self::UnreadableFile(path) => {
                format!("{path} could not be opened in time or has been overwritten, so its frames have no names")
            }
        }
    }
}

fn explain(cause: Loss) -> &'static str {
    match cause {
        Loss::RingFull => "the daemon fell behind; a larger --ring-size helps",
        Loss::NoThreadState => "too many threads are traced, or the kernel had no memory for another",
        Loss::SamplesFull => "too many sampled blocks are live; a larger --sample-interval helps",
        Loss::ProcessesFull => "too many processes are followed, so some of its children are not",
        Loss::Unreadable => "the result of a call could not be read",
        Loss::Skipped => "the kernel skipped a probe, because another task was preempted in it",
    }
}

/// Every gap of a process that is known before its frames are named.
pub fn all(summary: &Summary) -> Vec<Gap> {
    if summary.files.iter().any(|(file, _)| file.is_32_bit) {
        return vec![Gap::Is32Bit];
    }
    [summary.gaps.clone(), in_books(summary), in_probing(summary)].concat()
}

/// Each part of each file that should have been probed, and when the file was mapped.
fn parts(summary: &Summary) -> impl Iterator<Item = (&MappedFile, Part, u64)> {
    summary.files.iter().flat_map(|(file, mapped)| {
        let heap = summary.heap_so_far != 0 && summary.heap_stopped.is_none_or(|stopped| *mapped < stopped);
        Part::traced(heap).map(move |part| (&**file, part, *mapped))
    })
}

fn is_in_time(summary: &Summary, probing: &Probing, mapped: u64) -> bool {
    match probing {
        _ if mapped <= summary.caught_up => true,
        Probing::Possible(trees) => trees.get(&summary.identity.tree).is_some_and(|it| it.since <= mapped),
        Probing::Needless | Probing::Impossible(_) => true,
        Probing::NotInspected => false,
    }
}

pub fn was_probed_in_time(summary: &Summary) -> bool {
    parts(summary).all(|(file, part, mapped)| is_in_time(summary, &file.probing(part), mapped))
}

/// What the state of the probes on a process's files means for its figures.
fn in_probing(summary: &Summary) -> Vec<Gap> {
    let (mut gaps, mut has_allocator) = (Vec::new(), false);
    let uses_torch = summary.domains.iter().any(|it| matches!(it.domain, Domain::Torch(_)));
    for (file, part, mapped) in parts(summary) {
        let gap = match &*file.probing(part) {
            Probing::Needless => continue,
            Probing::Impossible(why) => Some(Gap::AllocatorNotProbed(text::path(&file.path), why.clone())),
            Probing::Possible(trees)
                if let Some(Probed { failure: Some(why), .. }) = trees.get(&summary.identity.tree) =>
            {
                Some(Gap::AllocatorNotProbed(text::path(&file.path), why.clone()))
            }
            probing @ Probing::Possible(_) if !is_in_time(summary, probing, mapped) => {
                Some(Gap::ProbedLate(text::path(&file.path)))
            }
            _ => None,
        };
        gaps.extend(gap.filter(|gap| !gaps.contains(gap)));
        has_allocator |= part == Part::Heap;
        if part == Part::Devices && uses_torch && file.torch_without_trace.load(Ordering::Relaxed) {
            gaps.push(Gap::TorchWithoutTrace);
        }
    }
    gaps.extend(match summary.heap_so_far {
        0 => Some(Gap::HeapOff),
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
            if let Some(cut) = account.stack.cut {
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
    lost.chain(skipped).chain(cuts.into_iter().map(gap)).collect()
}
