//! The reasons why a process's figures or stacks can be incomplete.

use std::ops::Deref;

use memtrace_common::maps::Loss;

use crate::{HeapMode, stack::Cut};

/// One reason why a process's figures or stacks are incomplete. The daemon has the words for each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gap {
    /// It was running before it was probed.
    AttachedLate,
    /// An exec dropped the probes, and they were put back.
    ProbesDropped,
    /// The kernel refused to put the probes on the process, with this error.
    ProbesRefused(String),
    /// It came from processes that kept ending before the probes could be put on them.
    OutranProbes,
    /// A relative ended before its probes were pinned, and may have taken them along.
    UnreliableKernel,
    /// It is no longer followed, so its figures are from that moment.
    Unfollowed,
    /// One of the daemon's threads has panicked.
    DaemonFailed,
    /// Its heap has never been traced.
    HeapOff,
    /// The record of some of its code was lost, or that could not be looked up before it had gone.
    MappingMissed,
    /// Its latest records are parked until a file has been read, and are not in its figures yet.
    WaitingForFile,
    /// Its heap was turned on as it ran.
    HeapStarted,
    /// Its heap was turned off as it ran.
    HeapStopped,
    /// Its tree was over its budget, and its heap has been traced in this way since.
    OverBudget(HeapMode),
    /// The daemon was short of memory, and has summed the stacks that held nothing into one.
    StacksShed,
    /// The daemon was short of memory, and has stopped following it.
    UnfollowedForMemory,
    /// The debug information of the file with this path would not fit in the daemon's memory.
    DebugInfoTooLarge(String),
    /// The daemon was short of memory, and has turned off its heap or that of an ancestor.
    HeapOffForMemory,
    /// Its smallest stacks were merged into their callers, to save memory.
    StacksMerged,
    /// It is a 32-bit program, so nothing of it is counted.
    Is32Bit,
    /// Page faults can't be traced, for this reason.
    NoFaults(String),
    /// The perf map's name, and why it is not used.
    PerfMapRefused(String, &'static str),
    /// The eBPF programs have dropped this many of its events, for this cause.
    LostEvents(Loss, u64),
    /// The kernel has skipped the programs this often, for processes that it doesn't name.
    SkippedRuns(u64),
    /// Its start or end was among the lost events.
    LostLifecycle,
    /// This many calls or page faults have a stack that is cut for this reason.
    TruncatedStacks(Cut, u64),
    /// The allocator in the file with this path was probed only after it had been loaded.
    ProbedLate(String),
    /// The allocator in the file with this path has no probes yet.
    NotYetProbed(String),
    /// The file with this path could not be searched for allocators in time.
    NotInspected(String),
    /// The allocator in the file with this path has fast paths for small blocks that can't be probed.
    OnlyLargeBlocks(String),
    /// The allocator in the file with this path can't be probed, for this reason.
    AllocatorNotProbed(String, String),
    /// The probes were taken off the file with this path, because something opened it for writing.
    Written(String),
    /// It has overwritten the memory that its recorder shares with the daemon.
    RingsDamaged,
    /// It has a recorder that may be working for another daemon, and then keeps its calls from our probes.
    OtherRecorder,
    /// None of its files has a malloc that we can find.
    NoAllocator,
    /// PyTorch's totals have had blocks that we did not see allocated.
    Unseen,
    /// Its PyTorch is older than the allocator's trace, so segments are taken from cudaMalloc.
    TorchWithoutTrace,
    /// Its PyTorch gets memory from CUDA without the caching allocator.
    TorchBypassed,
    /// The file with this path could not be read, so its frames have no names.
    UnreadableFile(String),
    /// The frames of the Python with this path can't be read, for this reason.
    PythonUnreadable(String, String),
}

impl Gap {
    /// Whether it holds for a forked child too, whose heap is traced in this way.
    pub(crate) fn survives_fork(&self, heap: HeapMode) -> bool {
        self.survives_exec(heap) || matches!(self, Self::PythonUnreadable(..) | Self::MappingMissed)
    }

    /// The same for the process's next program.
    pub(crate) fn survives_exec(&self, heap: HeapMode) -> bool {
        match self {
            Self::ProbesRefused(_) | Self::OutranProbes => true,
            Self::HeapOffForMemory => !heap.is_on(),
            _ => false,
        }
    }

    /// The name of its group, as snapshots and metrics give it.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::AttachedLate | Self::HeapStarted => "attached_late",
            Self::ProbesDropped | Self::ProbedLate(_) | Self::NotYetProbed(_) => "probed_late",
            Self::UnreliableKernel => "unreliable_kernel",
            Self::Unfollowed => "unfollowed",
            Self::DaemonFailed => "daemon_failed",
            Self::HeapOff | Self::HeapStopped => "heap_off",
            Self::OverBudget(_) => "over_budget",
            Self::StacksShed
            | Self::UnfollowedForMemory
            | Self::DebugInfoTooLarge(_)
            | Self::HeapOffForMemory
            | Self::StacksMerged => "memory_limit",
            Self::NoFaults(_) => "resident_off",
            Self::Unseen => "unseen_blocks",
            Self::TorchWithoutTrace | Self::TorchBypassed => "torch_degraded",
            Self::LostEvents(..) | Self::SkippedRuns(_) | Self::LostLifecycle | Self::RingsDamaged => {
                "lost_events"
            }
            Self::TruncatedStacks(..) => "truncated_stacks",
            Self::ProbesRefused(_)
            | Self::AllocatorNotProbed(..)
            | Self::OutranProbes
            | Self::OnlyLargeBlocks(_)
            | Self::Written(_)
            | Self::NoAllocator
            | Self::OtherRecorder
            | Self::Is32Bit => "allocator_not_probed",
            Self::UnreadableFile(_)
            | Self::NotInspected(_)
            | Self::MappingMissed
            | Self::WaitingForFile
            | Self::PerfMapRefused(..) => "unreadable_file",
            Self::PythonUnreadable(..) => "python_unreadable",
        }
    }
}

/// A list of gaps, each once, in the order in which they were found.
#[derive(Clone, Debug, Default)]
pub struct Gaps(Vec<Gap>);

impl Gaps {
    pub fn add(&mut self, gap: Gap) {
        if !self.0.contains(&gap) {
            self.0.push(gap);
        }
    }

    pub fn remove(&mut self, is_over: impl Fn(&Gap) -> bool) {
        self.0.retain(|gap| !is_over(gap));
    }
}

impl Deref for Gaps {
    type Target = [Gap];

    fn deref(&self) -> &[Gap] {
        &self.0
    }
}

impl Extend<Gap> for Gaps {
    fn extend<I: IntoIterator<Item = Gap>>(&mut self, gaps: I) {
        gaps.into_iter().for_each(|gap| self.add(gap));
    }
}
