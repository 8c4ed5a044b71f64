//! Staying within `--max-memory`, by giving up detail in a fixed order.

use memtrace_report::units::bytes;
use tracing::warn;

use super::{Engine, trees::set_heap};
use crate::{
    clock::{self, SECOND},
    ledger::ACCOUNT_WEIGHT,
    process::{HeapMode, Image, Summary, gap::Gap},
    stack::{Cut, Merger},
};

/// The books get this part of the limit. A snapshot takes about as much again, and symbols and records the rest.
const BOOKS_SHARE: u64 = 3;

/// The books are weighed after this many events, or a second.
const EVENTS_BETWEEN_CHECKS: u64 = 10_000;

/// How long a probe that is under way can still use an id after the kernel was told to define them again.
pub const GRACE: u64 = SECOND / 5;

/// No domain is merged down to fewer accounts than this.
const FEWEST_ACCOUNTS: usize = 32;

/// A domain of an ended process keeps this many accounts when the ended ones have too many between them.
const ACCOUNTS_IN_A_CROWD: usize = 20_000;

/// A heap that takes less is not worth turning off.
const SMALL_HEAP: usize = 64 << 10;

/// The steps that are taken again and again, and logged once.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Shed,
    Merge,
    Fold,
}

#[derive(Default)]
pub struct Pressure {
    pub times: u64,
    next_events: u64,
    next_time: u64,
    logged: Vec<Step>,
}

/// The highest limit on each of `counts` that leaves at most half of their sum, or else [`FEWEST_ACCOUNTS`].
fn limit_that_halves(mut counts: Vec<usize>) -> usize {
    counts.sort_unstable();
    let mut room = counts.iter().sum::<usize>() / 2;
    for (index, &count) in counts.iter().enumerate() {
        let share = room / (counts.len() - index);
        if count > share {
            return share.max(FEWEST_ACCOUNTS);
        }
        room -= count;
    }
    FEWEST_ACCOUNTS
}

impl Engine {
    fn weight(&self) -> usize {
        let running: usize = self.running.values().map(Image::weight).sum();
        running + self.ended.weight() + self.unwinder.weight
    }

    /// `time` is the moment up to which the books are complete.
    pub(super) fn watch_memory(&mut self, time: u64) {
        if self.events < self.pressure.next_events && time < self.pressure.next_time {
            return;
        }
        self.pressure.next_events = self.events + EVENTS_BETWEEN_CHECKS;
        self.pressure.next_time = time + SECOND;
        let allowed = (self.settings.max_memory / BOOKS_SHARE) as usize;
        if self.weight() <= allowed {
            return;
        }
        // A stack can only be dropped once the kernel has stopped using its id.
        let Some(resent) = self.upkeep.resent else { return self.resend_definitions() };
        if time < resent + GRACE {
            self.pressure.next_time = resent + GRACE;
            return;
        }
        self.forget_definitions();
        // The stacks whose ids it has sent since can only go in the next round. Nothing else is given up for them.
        let in_use: usize = self.running.values().map(|image| image.stacks.weight_of_stacks()).sum();
        // Processes share stacks.
        let in_use = in_use.min(self.unwinder.weight);
        // With room to spare, or we would be back at once.
        let target = allowed - allowed / 4;
        if self.weight() > target && self.shed_idle_stacks() {
            self.note_step();
        }
        while self.weight() > target + in_use
            && (self.merge_small_stacks(allowed / 8 + in_use)
                || self.fold_ended(allowed / 16)
                || self.turn_off_a_heap()
                || (self.weight() > allowed + in_use && self.unfollow_largest()))
        {
            self.note_step();
        }
        // SAFETY: it has no conditions.
        unsafe { libc::malloc_trim(0) };
    }

    fn note_step(&mut self) {
        self.pressure.times += 1;
        self.unwinder.sweep();
    }

    fn warn_of(&self, what: &str) {
        warn!("near --max-memory ({}): {what}", bytes(self.settings.max_memory));
    }

    fn warn_once(&mut self, step: Step, what: &str) {
        if !self.pressure.logged.contains(&step) {
            self.pressure.logged.push(step);
            self.warn_of(what);
        }
    }

    /// This and the steps that follow say whether they have given anything up.
    fn shed_idle_stacks(&mut self) -> bool {
        let rest = self.unwinder.empty_stack(Cut::Shed);
        let has_shed = self.running.values_mut().fold(false, |any, image| image.memory.shed(&rest) | any);
        if has_shed {
            self.warn_once(Step::Shed, "dropping the stacks that hold nothing");
        }
        has_shed
    }

    fn account_counts(&self) -> impl Iterator<Item = usize> {
        self.running
            .values()
            .flat_map(|image| image.memory.account_counts())
            .chain(self.ended.account_counts())
    }

    /// Halves the number of accounts, unless they and their stacks take no more than `floor`.
    fn merge_small_stacks(&mut self, floor: usize) -> bool {
        let before: usize = self.account_counts().sum();
        if before * ACCOUNT_WEIGHT + self.unwinder.weight <= floor {
            return false;
        }
        let limit = limit_that_halves(self.account_counts().collect());
        let mut plan = Merger { limit, intern: |stack| self.unwinder.intern(stack) };
        self.running.values_mut().for_each(|image| image.memory.merge(&mut plan));
        self.ended.merge(&mut plan);
        let has_merged = self.account_counts().sum::<usize>() < before;
        if has_merged {
            self.warn_once(Step::Merge, "merging the smallest stacks into their callers");
        }
        has_merged
    }

    fn fold_ended(&mut self, floor: usize) -> bool {
        let has_folded = self.ended.weight() > floor && self.ended.halve();
        if has_folded {
            self.warn_once(Step::Fold, "folding the smallest ended processes into totals");
        }
        has_folded
    }

    fn turn_off_a_heap(&mut self) -> bool {
        let weight = |image: &Image| image.memory.heap.weight() - image.memory.heap.accounts.weight();
        let heaps = self
            .running
            .values_mut()
            .filter(|image| image.identity.heap.is_on() && weight(image) > SMALL_HEAP);
        let Some(largest) = heaps.max_by_key(|image| weight(image)) else { return false };
        let id = largest.identity.id;
        let pid = largest.identity.pid;
        // The books lag, so the pid may have gone on to another program. If the kernel is not told, we drop the records.
        if let Some(process) = self.maps.process(pid).filter(|process| process.image == id.0) {
            let _ = self.maps.reassign(pid, process.tree, HeapMode::Off.code());
        }
        self.maps.forget_samples(id.0, &set_heap(largest, HeapMode::Off));
        largest.note(Gap::HeapOffForMemory);
        self.warn_of(&format!("no longer tracing the heap of process {pid}"));
        true
    }

    fn unfollow_largest(&mut self) -> bool {
        // One that has ended in the kernel will be closed by its own records, which may start others first.
        let running = self
            .running
            .values()
            .filter(|it| it.sharers == 0 && self.maps.is_running(it.identity.pid, it.identity.id.0));
        let Some(largest) = running.max_by_key(|image| image.weight()) else { return false };
        let id = largest.identity.id;
        let pid = largest.identity.pid;
        self.warn_of(&format!("no longer following process {pid}"));
        self.maps.unfollow(&[pid]);
        self.stop_following(
            [id].into(),
            Gap::MemoryLimit("it is no longer followed, and nor is what it starts"),
        );
        true
    }

    /// Before an image that has ended pushes others out with its many stacks, the largest sets of stacks are merged.
    pub(super) fn make_room_for(&mut self, summary: &mut Summary) {
        if self.ended.is_crowded_by(summary) {
            let mut plan = Merger { limit: ACCOUNTS_IN_A_CROWD, intern: |stack| self.unwinder.intern(stack) };
            summary.merge(&mut plan);
            self.ended.merge(&mut plan);
        }
    }

    /// Has the kernel send again the ids that it still uses, so that [`Self::forget_definitions`] can drop the rest.
    pub(super) fn resend_definitions(&mut self) {
        let before = clock::now();
        self.upkeep.resent = self.maps.resend_definitions().ok().map(|()| before);
    }

    pub(super) fn forget_definitions(&mut self) {
        if let Some(resent) = self.upkeep.resent.take() {
            self.running.values_mut().for_each(|image| image.stacks.forget_before(resent));
            self.unwinder.definitions = 0;
            self.unwinder.sweep();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_domains_with_the_most_accounts_give_up_the_most() {
        assert_eq!(limit_that_halves(vec![100, 9000, 900]), 4000);
        assert_eq!(limit_that_halves(vec![1000; 4]), 500);
        assert_eq!([limit_that_halves(vec![3; 1000]), limit_that_halves(Vec::new())], [FEWEST_ACCOUNTS; 2]);
    }
}
