//! The images that have ended. The largest are kept, and the rest folded into totals.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    ImageId, Summary,
    gap::{self, Gap},
};
use crate::{ledger::Counters, memory::Domain};

/// The most stacks that the kept images may have between them.
const MAX_ACCOUNTS: usize = 500_000;

/// What is left of the images that are no longer kept.
#[derive(Clone, Debug, Default)]
pub struct Folded {
    pub images: u64,
    /// With the unknown frees of each.
    pub domains: BTreeMap<Domain, (Counters, u64)>,
    /// How many of them had a gap of each kind.
    pub gaps: BTreeMap<&'static str, u64>,
}

/// What an image takes to keep, in stacks. One of PyTorch's events takes much less than a stack.
fn weight(summary: &Summary) -> usize {
    summary.domains.iter().map(|domain| domain.statement.accounts.len() + domain.pool.events.len() / 8).sum()
}

pub struct Ended {
    /// By peak, then by order of ending: the first is the next to go.
    kept: BTreeMap<(u64, u64), Arc<Summary>>,
    limit: usize,
    accounts: usize,
    pub folded: Folded,
}

impl Ended {
    pub fn new(limit: usize) -> Self {
        Self { kept: BTreeMap::new(), limit, accounts: 0, folded: Folded::default() }
    }

    /// `probing` says whether the heap is traced.
    pub fn add(&mut self, summary: Summary, probing: bool) {
        self.accounts += weight(&summary);
        let order = self.folded.images + self.kept.len() as u64;
        let peak = summary.domains.iter().map(|domain| domain.statement.total.peak.bytes).max().unwrap_or(0);
        self.kept.insert((peak, order), Arc::new(summary));
        while (self.kept.len() > self.limit || (self.accounts > MAX_ACCOUNTS && self.kept.len() > 1))
            && let Some((_, smallest)) = self.kept.pop_first()
        {
            self.accounts -= weight(&smallest);
            self.folded.images += 1;
            for kind in gap::all(&smallest, probing).iter().map(Gap::kind).collect::<BTreeSet<_>>() {
                *self.folded.gaps.entry(kind).or_default() += 1;
            }
            for summary in &smallest.domains {
                let (counters, unknown_frees) = self.folded.domains.entry(summary.domain).or_default();
                counters.fold(&summary.statement.total);
                *unknown_frees += summary.statement.unknown_frees;
            }
        }
    }

    /// Adds a gap that was found out after the image had ended.
    pub fn note(&mut self, id: ImageId, gap: Gap) {
        if let Some(summary) =
            self.kept.values_mut().find(|it| it.identity.id == id && !it.gaps.contains(&gap))
        {
            Arc::make_mut(summary).gaps.push(gap);
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Arc<Summary>> {
        self.kept.values()
    }
}
