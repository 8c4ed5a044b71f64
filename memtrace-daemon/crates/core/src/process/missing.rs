//! Working out a process's gaps from its books and from the state of its files' probes.

use std::collections::BTreeMap;

use memtrace_common::{
    maps::{Loss, Losses},
    paging::WINDOW_PAGES,
};

use super::{Attach, Gap, Gaps, HeapHistory};
use crate::{
    domain::Domain,
    file::{Part, UsedFile},
    ledger::Account,
    stack::{Cut, StackRef},
    text,
};

/// What the gaps of a process depend on, besides its files and its accounts.
pub struct Evidence<'a> {
    /// The gaps that were noted as they came about.
    pub noted: &'a Gaps,
    pub heap: HeapHistory,
    pub attach: Attach,
    pub losses: Losses,
    pub skipped_runs: u64,
    /// Whether PyTorch has memory on a GPU.
    pub uses_torch: bool,
}

impl Evidence<'_> {
    /// Every gap that is known before the process's frames are named.
    pub fn gaps<'a>(
        &self,
        files: impl Iterator<Item = &'a UsedFile> + Clone,
        accounts: impl Iterator<Item = (Domain, &'a Account<StackRef>)>,
    ) -> Vec<Gap> {
        if files.clone().any(|used| used.file.is_32_bit()) {
            return vec![Gap::Is32Bit];
        }
        let mut gaps = self.noted.clone();
        gaps.extend(self.in_records());
        gaps.extend(in_stacks(accounts));
        gaps.extend(self.in_probing(files));
        gaps.to_vec()
    }

    fn in_records(&self) -> impl Iterator<Item = Gap> {
        let lost = Loss::ALL.into_iter().zip(self.losses).filter(|&(_, lost)| lost > 0);
        let skipped = (self.skipped_runs > 0).then_some(Gap::SkippedRuns(self.skipped_runs));
        lost.map(|(cause, lost)| Gap::LostEvents(cause, lost)).chain(skipped)
    }

    fn in_probing<'a>(&self, files: impl Iterator<Item = &'a UsedFile>) -> Vec<Gap> {
        let mut gaps = Vec::new();
        let mut has_allocator = false;
        for used in files {
            let with_heap = self.heap.was_traced && self.heap.stopped.is_none_or(|time| used.mapped < time);
            for part in Part::traced(with_heap) {
                has_allocator |=
                    part == Part::Heap && used.file.allocators(part).is_none_or(|it| !it.is_empty());
                gaps.extend(self.in_part(used, part).into_iter().flatten());
            }
        }
        if self.heap.was_traced && !has_allocator {
            gaps.push(Gap::NoAllocator);
        } else if !self.heap.was_traced && !self.noted.contains(&Gap::HeapOffForMemory) {
            gaps.push(Gap::HeapOff);
        }
        gaps
    }

    fn in_part(&self, used: &UsedFile, part: Part) -> Vec<Option<Gap>> {
        let path = || text::path(&used.file.path);
        match used.file.allocators(part) {
            None => vec![Some(Gap::NotInspected(path()))],
            Some(allocators) if allocators.is_empty() => Vec::new(),
            Some(allocators) => vec![
                allocators.refusal.clone().map(|why| Gap::AllocatorNotProbed(path(), why)),
                allocators.large_only.then(|| Gap::OnlyLargeBlocks(path())),
                self.attach.gap_for(used, part).filter(|_| !self.noted.contains(&Gap::Written(path()))),
                (self.uses_torch && allocators.torch_without_trace).then_some(Gap::TorchWithoutTrace),
            ],
        }
    }
}

fn in_stacks<'a>(
    accounts: impl Iterator<Item = (Domain, &'a Account<StackRef>)>,
) -> impl Iterator<Item = Gap> {
    let mut calls_by_cut = BTreeMap::new();
    let mut has_merged = false;
    for (domain, account @ Account { stack, .. }) in accounts {
        has_merged |= stack.merged.is_some();
        // Nested imports often pass the limit on native frames. With all the Python frames there, that is no gap.
        let lacks_little = |cut: &Cut| *cut == Cut::TooDeep && stack.has_whole_python();
        if let Some(cut) = stack.cut.filter(|cut| !lacks_little(cut)) {
            let counters = account.counters();
            let per_call = if domain == Domain::Resident { WINDOW_PAGES } else { 1 };
            *calls_by_cut.entry(cut).or_default() += counters.allocated.count / per_call + counters.failed;
        }
    }
    let gap = |(cut, calls)| match cut {
        Cut::Unseen => Gap::Unseen,
        Cut::Shed => Gap::StacksShed,
        _ => Gap::TruncatedStacks(cut, calls),
    };
    has_merged.then_some(Gap::StacksMerged).into_iter().chain(calls_by_cut.into_iter().map(gap))
}
