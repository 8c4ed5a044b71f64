//! The reasons why a process's numbers or stacks can be incomplete, and how each is put to the user.

use std::collections::BTreeMap;

use super::{Holds, Probing, Summary, text};
use crate::{memory::Domain, report::units::count, stack::Cut};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gap {
    AttachedLate,
    /// An exec dropped the probes, and they were put back.
    ProbesDropped,
    /// The kernel refused to put the probes on the process, with this error.
    ProbesRefused(String),
    /// The kernel can take the probes off a process without telling us.
    UnreliableKernel,
    Unfollowed,
    HeapOff,
    LostEvents(u64),
    /// Its start or end was among the lost events.
    LostLifecycle,
    TruncatedStacks(Cut, u64),
    ProbedLate(String),
    AllocatorNotProbed(String, String),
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
            Self::AttachedLate => "attached_late",
            Self::ProbesDropped | Self::ProbedLate(_) => "probed_late",
            Self::UnreliableKernel => "unreliable_kernel",
            Self::Unfollowed => "unfollowed",
            Self::HeapOff => "heap_off",
            Self::Unseen => "unseen_blocks",
            Self::TorchWithoutTrace | Self::TorchBypassed => "torch_degraded",
            Self::LostEvents(_) | Self::LostLifecycle => "lost_events",
            Self::TruncatedStacks(..) => "truncated_stacks",
            Self::ProbesRefused(_) | Self::AllocatorNotProbed(..) | Self::NoAllocator => {
                "allocator_not_probed"
            }
            Self::UnreadableFile(_) => "unreadable_file",
            Self::PythonUnreadable(..) => "python_unreadable",
        }
    }

    pub fn detail(&self) -> String {
        match self {
            Self::AttachedLate => "it was already running when tracing began; what it allocated before is not counted".into(),
            Self::ProbesDropped => {
                "the kernel took the probes off when it ran a set-uid program; calls made before they were put back \
                 are not counted"
                    .into()
            }
            Self::ProbesRefused(error) => format!("the probes could not be put on it ({error}); its heap is not counted"),
            Self::UnreliableKernel => {
                "before Linux 6.12 a process can drop out of the trace, unnoticed, when one of its children exits".into()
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
            Self::LostEvents(lost) => format!(
                "{} lost because the daemon fell behind, so its figures may be too high or too low; \
                 a larger --ring-size helps",
                count(*lost, "event", "events")
            ),
            Self::LostLifecycle => "the record of its start or its end was lost; a larger --ring-size helps".into(),
            Self::TruncatedStacks(cut, calls) => {
                format!("the stack of {} is incomplete: {}", count(*calls, "call", "calls"), cut.reason())
            }
            Self::ProbedLate(path) => {
                format!("the allocator in {path} was probed a moment after it was loaded; any calls before that are not counted")
            }
            Self::AllocatorNotProbed(path, why) => format!("calls to the allocator in {path} are not counted: {why}"),
            Self::NoAllocator => "it has not loaded a 64-bit glibc with symbols, so its heap is not counted".into(),
            Self::PythonUnreadable(path, why) => format!("the Python in {path} can't be read, so its code has only native frames: {why}"),
            Self::UnreadableFile(path) => {
                format!("{path} could not be opened in time or has been overwritten, so its frames have no names")
            }
        }
    }
}

/// Every gap of a process that is known before its frames are named. `probing` says whether the heap is traced.
pub fn all(summary: &Summary, probing: bool) -> Vec<Gap> {
    [summary.gaps.clone(), in_books(summary), in_probing(summary, probing)].concat()
}

/// What the state of the probes on a process's files means for its figures.
fn in_probing(summary: &Summary, traces_heap: bool) -> Vec<Gap> {
    let (mut gaps, mut has_allocator) = (Vec::new(), false);
    let attached_late = summary.gaps.contains(&Gap::AttachedLate);
    for (file, mapped) in &summary.files {
        match &*file.probing() {
            Probing::Needless => continue,
            Probing::NotInspected => {}
            Probing::Impossible(why) => {
                gaps.push(Gap::AllocatorNotProbed(text::path(&file.path), why.clone()))
            }
            Probing::Since(trees) => {
                let in_time = trees.get(&summary.identity.tree).is_some_and(|since| since <= mapped);
                if !(in_time || (attached_late && *mapped <= summary.identity.started)) {
                    gaps.push(Gap::ProbedLate(text::path(&file.path)));
                }
            }
        }
        let holds = file.holds.get().copied().unwrap_or(Holds { heap: true, ..Holds::default() });
        has_allocator |= holds.heap;
        if holds.torch_without_trace && summary.domains.iter().any(|it| matches!(it.domain, Domain::Torch(_)))
        {
            gaps.push(Gap::TorchWithoutTrace);
        }
    }
    gaps.extend((traces_heap && !has_allocator).then_some(Gap::NoAllocator));
    gaps
}

/// What is missing from a process's records and stacks.
fn in_books(summary: &Summary) -> Vec<Gap> {
    let mut cuts = BTreeMap::new();
    for account in summary.accounts() {
        if let Some(cut) = account.stack.cut {
            *cuts.entry(cut).or_default() += account.counters.allocated.count + account.counters.failed;
        }
    }
    let lost = (summary.lost_events > 0).then_some(Gap::LostEvents(summary.lost_events));
    lost.into_iter()
        .chain(cuts.into_iter().map(|(cut, calls)| {
            if cut == Cut::Unseen { Gap::Unseen } else { Gap::TruncatedStacks(cut, calls) }
        }))
        .collect()
}
