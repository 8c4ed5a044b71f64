//! The images that have ended. The largest are kept, and the rest folded into totals.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Gap, Summary};
use crate::{
    FileId, ImageId, SECOND, TreeId,
    domain::Domain,
    file::{Coverage, Part, UsedFile},
    ledger::{Account, Counters, MergePlan},
    stack::StackRef,
};

/// The most that the figures of the kept images may weigh between them. That is some two million small accounts.
const MAX_WEIGHT: usize = 128 << 20;

/// Memory pressure folds none of the largest few, which are what the user has come for.
const ALWAYS_KEPT: usize = 8;

/// An image that ended this long ago makes room for any other tree's.
const STALE: u64 = 3600 * SECOND;

/// What is left of the images that are no longer kept.
#[derive(Clone, Debug, Default)]
pub struct Folded {
    /// How many they are.
    pub images: u64,
    /// Whether any of their heaps was sampled.
    pub sampled: bool,
    /// Their figures, and their unknown frees, by domain.
    pub domains: BTreeMap<Domain, (Counters, u64)>,
    /// How many of them had a gap of each kind.
    pub gaps: BTreeMap<&'static str, u64>,
}

/// About how much memory one of PyTorch's events takes.
const EVENT_WEIGHT: usize = 32;

/// About how much memory an image's figures take, without their stacks.
fn weight(summary: &Summary) -> usize {
    let timelines = summary.domains.iter().map(|domain| &domain.statement.timeline);
    let points: usize = timelines.chain([&summary.rss.timeline]).map(|it| size_of_val(it.points())).sum();
    let moments: usize = summary.domains.iter().map(|domain| size_of_val(&*domain.statement.moments)).sum();
    let command: usize = summary.identity.command.iter().map(|word| word.len() + size_of::<String>()).sum();
    let events: usize = summary.domains.iter().map(|domain| domain.pool.events.len()).sum();
    summary.accounts().map(Account::weight).sum::<usize>()
        + events * EVENT_WEIGHT
        + points
        + moments
        + command
}

/// How much a domain's peak counts towards keeping its image. Mapped ranges take no memory, and a few sampled pages
/// say little.
fn significance(domain: Domain, peak: u64) -> u64 {
    match domain {
        Domain::Mapped => 0,
        Domain::Resident if peak < 4 << 20 => peak >> 10,
        _ => peak,
    }
}

fn ended_at(summary: &Summary) -> u64 {
    summary.end.map_or(0, |(_, time)| time)
}

pub struct Ended {
    /// In each tree by peak, then by order of ending: the first is the next to go.
    kept: BTreeMap<TreeId, BTreeMap<(u64, u64), Arc<Summary>>>,
    count: usize,
    limit: usize,
    weight: usize,
    pub folded: Folded,
}

impl Ended {
    pub fn new(limit: usize) -> Self {
        Self { kept: BTreeMap::new(), count: 0, limit, weight: 0, folded: Folded::default() }
    }

    pub fn add(&mut self, summary: Arc<Summary>) {
        self.weight += weight(&summary);
        let order = self.folded.images + self.count as u64;
        let now = ended_at(&summary);
        let peak = summary
            .domains
            .iter()
            .map(|it| significance(it.domain, it.statement.total.peak.bytes))
            .max()
            .unwrap_or(0);
        let rank = (if summary.identity.oom_killed { u64::MAX } else { peak }, order);
        self.kept.entry(summary.identity.tree).or_default().insert(rank, summary);
        self.count += 1;
        while self.count > self.limit || (self.weight > MAX_WEIGHT && self.count > 1) {
            self.fold_one(now);
        }
    }

    /// Folds the smaller half. Says whether there were any.
    pub fn halve(&mut self) -> bool {
        let half = self.count.div_ceil(2).min(self.count.saturating_sub(ALWAYS_KEPT));
        (0..half).for_each(|_| self.fold_one(0));
        half > 0
    }

    /// How many accounts each of their domains has.
    pub fn account_counts(&self) -> impl Iterator<Item = usize> {
        self.iter().flat_map(|summary| summary.account_counts())
    }

    /// About how much memory their accounts take.
    pub fn weight_of_accounts(&self) -> usize {
        self.iter().flat_map(|summary| summary.accounts()).map(Account::weight).sum()
    }

    /// Whether taking in `summary` would push others out, for the number of their stacks.
    pub fn is_crowded_by(&self, summary: &Summary) -> bool {
        self.count > 0 && self.weight + weight(summary) > MAX_WEIGHT
    }

    pub fn merge(&mut self, plan: &mut impl MergePlan<StackRef>) {
        for summary in self.kept.values_mut().flat_map(BTreeMap::values_mut) {
            if summary.account_counts().any(|count| plan.applies_to(count)) {
                self.weight -= weight(summary);
                Arc::make_mut(summary).merge(plan);
                self.weight += weight(summary);
            }
        }
    }

    /// About how much memory they take, besides their stacks.
    pub fn weight(&self) -> usize {
        self.weight + self.count * 4096
    }

    /// Folds the tree's images that ended before `time`, except those that were killed for lack of memory.
    pub fn expire(&mut self, tree: TreeId, time: u64) {
        let Some(images) = self.kept.get_mut(&tree) else { return };
        let old = images.extract_if(.., |_, it| ended_at(it) < time && !it.identity.oom_killed);
        Vec::from_iter(old).into_iter().for_each(|(_, summary)| self.fold(&summary));
        self.kept.retain(|_, images| !images.is_empty());
    }

    /// The smallest of the tree that has the most, so that a busy tree leaves room for a new one. Stale ones go first.
    fn fold_one(&mut self, now: u64) {
        let claim = |images: &BTreeMap<_, Arc<Summary>>| {
            let next = images.values().next().filter(|it| !it.identity.oom_killed);
            (next.is_some(), next.is_some_and(|it| ended_at(it) + STALE < now), images.len())
        };
        let Some((&tree, images)) = self.kept.iter_mut().rev().max_by_key(|(_, images)| claim(images)) else {
            return;
        };
        let smallest = images.pop_first();
        if images.is_empty() {
            self.kept.remove(&tree);
        }
        smallest.inspect(|(_, summary)| self.fold(summary));
    }

    fn fold(&mut self, image: &Summary) {
        self.weight -= weight(image);
        self.count -= 1;
        self.folded.images += 1;
        self.folded.sampled |= image.heap.was_sampled;
        for kind in image.all_gaps().iter().map(Gap::kind).collect::<BTreeSet<_>>() {
            *self.folded.gaps.entry(kind).or_default() += 1;
        }
        for summary in &image.domains {
            let (counters, unknown_frees) = self.folded.domains.entry(summary.domain).or_default();
            counters.fold(&summary.statement.total);
            *unknown_frees += summary.statement.unknown_frees;
        }
    }

    /// Adds a gap that was found out after the image had ended.
    pub fn note(&mut self, id: ImageId, gap: Gap) {
        if let Some(summary) = self
            .kept
            .values_mut()
            .flat_map(BTreeMap::values_mut)
            .find(|it| it.identity.id == id && !it.gaps.contains(&gap))
        {
            Arc::make_mut(summary).gaps.add(gap);
        }
    }

    /// Notes that a tree has had probes on a part of a file `since` some time, which was found out after these had ended.
    pub fn cover(&mut self, tree: TreeId, file: FileId, part: Part, since: u64) {
        let is_it = |used: &UsedFile| {
            used.file.id == file && since <= used.mapped && used.coverage[part as usize] == Coverage::None
        };
        for summary in self.kept.get_mut(&tree).into_iter().flat_map(BTreeMap::values_mut) {
            if let Some(index) = summary.files.iter().position(is_it) {
                Arc::make_mut(summary).files[index].coverage[part as usize] = Coverage::Since(since);
            }
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Summary>> {
        self.kept.values().flat_map(BTreeMap::values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        HeapMode,
        process::{End, Identity, Image, Role},
    };

    fn end(ended: &mut Ended, tree: u64, id: u64, seconds: u64, oom_killed: bool) {
        let found = Identity::new(ImageId(id), TreeId(tree), HeapMode::Off, 0, 0);
        let image = Image::new(Identity { oom_killed, ..found }, Role::Program);
        ended.add(image.close(End::Exit(None), seconds * SECOND, Default::default()).into());
    }

    fn ids(ended: &Ended) -> Vec<u64> {
        ended.iter().map(|it| it.identity.id.0).collect()
    }

    #[test]
    fn a_new_tree_takes_its_room_from_a_busy_or_a_stale_one_and_kills_stay() {
        let mut ended = Ended::new(6);
        (0..10).for_each(|id| end(&mut ended, 1, id, id, id == 0));
        (20..22).for_each(|id| end(&mut ended, 2, id, 20, false));
        assert_eq!(ids(&ended), [7, 8, 9, 0, 20, 21]);
        ended.expire(TreeId(1), 9 * SECOND);
        assert_eq!(ids(&ended), [9, 0, 20, 21]);
        (30..35).for_each(|id| end(&mut ended, 3, id, 4000, false));
        assert_eq!((ids(&ended), ended.count(), ended.folded.images), (vec![0, 30, 31, 32, 33, 34], 6, 11));
    }
}
