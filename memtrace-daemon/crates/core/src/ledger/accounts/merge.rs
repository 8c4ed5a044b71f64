//! Summing some stacks' accounts into those of others, to save memory. The totals don't change.

use std::hash::Hash;

use hashbrown::HashMap;

use super::{Account, Accounts, Charge, Figures, STACK_TIMELINE_POINTS, Statement, table::Table};

/// Chooses what to merge.
pub trait MergePlan<S> {
    /// Whether a domain with so many accounts has too many.
    fn applies_to(&self, accounts: usize) -> bool;

    /// Given each account's stack and the most that it holds, now or at the peak: the stack to move it to, if any.
    fn targets(&mut self, stacks: &[(&S, u64)]) -> Vec<Option<S>>;
}

/// Where the accounts have gone. Every [`Charge`] that is kept has to follow.
pub struct Renumbering(Vec<u32>);

impl Renumbering {
    pub fn apply(&self, charge: &mut Charge) {
        charge.account = self.0.get(charge.account as usize).copied().unwrap_or(0);
    }
}

/// Returns the accounts that are left, and the new index of each old one. Their peaks must be of the same moment.
fn combine<S: Clone + Eq + Hash>(
    old: Vec<Account<S>>,
    plan: &mut impl MergePlan<S>,
) -> (Vec<Account<S>>, Vec<u32>) {
    let sizes = old.iter().map(|account| {
        let counters = account.counters();
        (&account.stack, counters.live.bytes.max(counters.peak.bytes))
    });
    let targets = plan.targets(&Vec::from_iter(sizes));
    let mut new: Vec<Account<S>> = Vec::new();
    let mut places = HashMap::new();
    let mut moved = Vec::with_capacity(old.len());
    let mut spare = Figures::default();
    for (mut account, target) in old.into_iter().zip(targets) {
        account.stack = target.unwrap_or(account.stack);
        let place = *places.entry((account.stack.clone(), account.backing)).or_insert(new.len());
        moved.push(place as u32);
        match new.get_mut(place) {
            Some(sum) => {
                let sum = sum.unpack(&mut None);
                let more = account.figures(&mut spare);
                sum.counters.add(&more.counters);
                sum.timeline.add(more.timeline.clone(), STACK_TIMELINE_POINTS);
                // The sum is left with its timeline.
                sum.samples = None;
                sum.births = sum.births.wrapping_add(more.births);
            }
            None => new.push(account),
        }
    }
    (new, moved)
}

impl<S: Clone + Eq + Hash> Statement<S> {
    pub(crate) fn merge(&mut self, plan: &mut impl MergePlan<S>) {
        if plan.applies_to(self.accounts.len()) {
            self.accounts = combine(std::mem::take(&mut self.accounts), plan).0;
        }
    }
}

impl<S: Clone + Eq + Hash> Accounts<S> {
    /// `None` if the plan leaves them alone.
    pub fn merge(&mut self, plan: &mut impl MergePlan<S>) -> Option<Renumbering> {
        if !plan.applies_to(self.len()) {
            return None;
        }
        let old_places = self.table.places();
        let mut old = std::mem::take(&mut self.table).into_accounts();
        self.settle_peaks(&mut old);
        let (mut new, moved) = combine(old, plan);
        // A sum's share of the peak is up to date, whichever epoch its first part was of. No sum is packed.
        for sum in new.iter_mut().filter(|account| !account.is_packed()) {
            sum.unpack(&mut None).epoch = self.epoch;
        }
        let mut renumbering = vec![0; old_places.last().map_or(0, |&last| last as usize + 1)];
        old_places.into_iter().zip(moved).for_each(|(old, new)| renumbering[old as usize] = new);
        self.table = Table::of(new);
        Some(Renumbering(renumbering))
    }
}
