//! Summing some stacks' accounts into those of others, to save memory. The totals don't change.

use std::hash::Hash;

use hashbrown::HashMap;

use super::{Account, Accounts, Charge, STACK_TIMELINE_POINTS, Statement};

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
    let sizes = old.iter().map(|it| (&it.stack, it.counters.live.bytes.max(it.counters.peak.bytes)));
    let targets = plan.targets(&Vec::from_iter(sizes));
    let mut new: Vec<Account<S>> = Vec::new();
    let mut places = HashMap::new();
    let mut moved = Vec::with_capacity(old.len());
    for (mut account, target) in old.into_iter().zip(targets) {
        account.stack = target.unwrap_or(account.stack);
        let place = *places.entry((account.stack.clone(), account.backing)).or_insert(new.len());
        moved.push(place as u32);
        match new.get_mut(place) {
            Some(sum) => {
                sum.counters.add(&account.counters);
                sum.timeline.add(account.timeline, STACK_TIMELINE_POINTS);
                sum.births = sum.births.wrapping_add(account.births);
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
        let old = std::mem::take(&mut self.accounts);
        let mut renumbering = vec![0; old.len()];
        let old_places: Vec<_> = (0..old.len()).filter(|&index| old[index].is_some()).collect();
        let up_to_date = old.into_iter().filter_map(|account| {
            let mut account = account?;
            if self.at_peak || account.epoch != self.epoch {
                account.counters.peak = account.counters.live;
                account.epoch = self.epoch;
            }
            Some(account)
        });
        let (new, moved) = combine(up_to_date.collect(), plan);
        old_places.into_iter().zip(moved).for_each(|(old, new)| renumbering[old] = new);
        self.index = (0..).zip(&new).map(|(index, it)| ((it.stack.clone(), it.backing), index)).collect();
        self.accounts = new.into_iter().map(Some).collect();
        self.vacant = Vec::new();
        Some(Renumbering(renumbering))
    }
}
