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
    /// Whether any of their heaps was sampled.
    pub sampled: bool,
    /// With the unknown frees of each.
    pub domains: BTreeMap<Domain, (Counters, u64)>,
    /// How many of them had a gap of each kind.
    pub gaps: BTreeMap<&'static str, u64>,
}

/// About what one of them takes.
const ACCOUNT_BYTES: usize = 256;

/// What an image takes to keep, in stacks. One of PyTorch's events takes much less than a stack.
fn weight(summary: &Summary) -> usize {
    let statements = summary.domains.iter().map(|domain| &domain.statement);
    let timelines = statements.map(|it| &it.timeline).chain(summary.accounts().map(|it| &it.timeline));
    let points: usize = timelines.chain([&summary.rss.timeline]).map(|it| size_of_val(it.points())).sum();
    let command: usize = summary.identity.command.iter().map(|word| word.len() + size_of::<String>()).sum();
    let events: usize = summary.domains.iter().map(|domain| domain.pool.events.len()).sum();
    summary.accounts().count() + events / 8 + (points + command) / ACCOUNT_BYTES
}

/// What is only mapped takes no memory, and a few sampled pages say little.
fn significance(domain: Domain, peak: u64) -> u64 {
    match domain {
        Domain::Mapped => 0,
        Domain::Resident if peak < 4 << 20 => peak >> 10,
        _ => peak,
    }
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

    pub fn add(&mut self, summary: Summary) {
        self.accounts += weight(&summary);
        let order = self.folded.images + self.kept.len() as u64;
        let peak = summary
            .domains
            .iter()
            .map(|it| significance(it.domain, it.statement.total.peak.bytes))
            .max()
            .unwrap_or(0);
        self.kept
            .insert((if summary.identity.oom_killed { u64::MAX } else { peak }, order), Arc::new(summary));
        while self.kept.len() > self.limit || (self.accounts > MAX_ACCOUNTS && self.kept.len() > 1) {
            self.fold_smallest();
        }
    }

    /// Folds the smaller half. Says whether there were any.
    pub fn halve(&mut self) -> bool {
        let half = self.kept.len().div_ceil(2);
        (0..half).for_each(|_| self.fold_smallest());
        half > 0
    }

    /// About how much memory they take, besides their stacks.
    pub fn weight(&self) -> usize {
        self.accounts * ACCOUNT_BYTES + self.kept.len() * 4096
    }

    fn fold_smallest(&mut self) {
        if let Some((_, smallest)) = self.kept.pop_first() {
            self.accounts -= weight(&smallest);
            self.folded.images += 1;
            self.folded.sampled |= smallest.heap_so_far & memtrace_common::maps::heap::SAMPLED != 0;
            for kind in gap::all(&smallest).iter().map(Gap::kind).collect::<BTreeSet<_>>() {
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
