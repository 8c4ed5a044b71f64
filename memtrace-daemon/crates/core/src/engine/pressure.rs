//! Staying within `--max-memory`, by giving up detail in a fixed order.

use super::{definitions::Definitions, parking::Parking, processes::Processes};
use crate::{
    HeapMode, SECOND,
    effect::{Effect, Effects, MapUpdate, Relief},
    process::{Gap, Image},
    stack::{Cut, Merger, StackStore, limit_that_halves},
    unwind::Unwinder,
};

/// The books get this part of the limit. A snapshot takes about as much again.
const BOOKS_SHARE: u64 = 3;

/// Unwind tables and names get this part. What they need beyond it is taken from the books.
const TABLES_SHARE: u64 = 8;

/// The books are weighed after this many events, or a second.
const EVENTS_BETWEEN_CHECKS: u64 = 10_000;

/// A heap that takes less is not worth turning off.
const SMALL_HEAP: usize = 64 << 10;

/// Where the engine stands.
#[derive(Clone, Copy)]
pub struct Progress {
    pub now: u64,
    /// The moment up to which all records have been booked or parked.
    pub delivered_until: u64,
    /// The moment up to which the books are complete.
    pub complete_until: u64,
    /// How many events they have taken.
    pub events: u64,
    /// See [`Event::Tick`](crate::event::Event::Tick).
    pub names_weight: usize,
}

pub struct Pressure {
    max_memory: u64,
    /// How many steps have been taken.
    pub steps: u64,
    next_check_events: u64,
    next_check_time: u64,
    /// The steps that are taken again and again, and have had their one warning.
    warned: Vec<Relief>,
}

impl Pressure {
    pub fn new(max_memory: u64) -> Self {
        Self { max_memory, steps: 0, next_check_events: 0, next_check_time: 0, warned: Vec::new() }
    }

    /// Weighs the books if that is due, and takes as many steps as they need.
    pub fn check(
        &mut self,
        progress: Progress,
        parking: &Parking,
        processes: &mut Processes,
        unwinder: &mut Unwinder,
        definitions: &mut Definitions,
        effects: &mut Effects,
    ) {
        if progress.events < self.next_check_events && progress.delivered_until < self.next_check_time {
            return;
        }
        self.next_check_events = progress.events + EVENTS_BETWEEN_CHECKS;
        self.next_check_time = progress.delivered_until + SECOND;
        let allowed = self.room_for_books(progress, unwinder, effects);
        let mut books = AllBooks { processes, stacks: &mut unwinder.stacks };
        if books.weight() <= allowed {
            return;
        }
        // A stack can only be dropped once the kernel has stopped using its id.
        let due = definitions.resend(progress.now, effects);
        if progress.delivered_until < due {
            self.next_check_time = due;
            return;
        }
        definitions.drop_old(parking, books.processes, books.stacks);
        self.relieve(&mut books, allowed, progress.now, effects);
        effects.push(Effect::TrimMemory);
    }

    /// Drops idle unwind tables if they are over their share, since they can be read again.
    fn room_for_books(&self, progress: Progress, unwinder: &mut Unwinder, effects: &mut Effects) -> usize {
        let share = (self.max_memory / TABLES_SHARE) as usize;
        let before = unwinder.rules.weight();
        if before + progress.names_weight > share {
            unwinder.rules.unload_idle(progress.now.saturating_sub(SECOND));
        }
        let tables = unwinder.rules.weight();
        if tables < before {
            effects.push(Effect::TrimMemory);
        }
        let books = (self.max_memory / BOOKS_SHARE) as usize;
        // The books keep half of theirs in any case: giving up more would not make a huge table fit.
        books - (tables + progress.names_weight).saturating_sub(share).min(books / 2)
    }

    fn relieve(&mut self, books: &mut AllBooks, allowed: usize, now: u64, effects: &mut Effects) {
        // Stacks whose ids the kernel still uses can only be dropped at the next check, so their weight is
        // not a reason for a harsher step now.
        let in_use = books.weight_of_stacks_in_use();
        // The target is well below the limit, so that the next check doesn't have to give up more at once.
        let target = allowed - allowed / 4;
        if books.weight() > target && books.shed_idle_stacks() {
            self.note(Relief::ShedIdleStacks, books, effects);
        }
        while books.weight() > target + in_use {
            let step = if books.merge_small_stacks(allowed / 8 + in_use) {
                Relief::MergeSmallStacks
            } else if books.processes.ended.weight() > allowed / 16 && books.processes.ended.halve() {
                Relief::FoldEndedProcesses
            } else if let Some(pid) = books.turn_off_largest_heap(now, effects) {
                Relief::TurnHeapOff { pid }
            } else {
                return books.evict_largest(books.weight().saturating_sub(allowed + in_use), effects);
            };
            self.note(step, books, effects);
        }
    }

    fn note(&mut self, step: Relief, books: &mut AllBooks, effects: &mut Effects) {
        books.stacks.sweep();
        self.count(step, effects);
    }

    /// Counts a step that has been taken.
    pub fn count(&mut self, step: Relief, effects: &mut Effects) {
        self.steps += 1;
        if !self.warned.contains(&step) {
            effects.push(Effect::Warn(step));
            if !matches!(step, Relief::TurnHeapOff { .. } | Relief::Unfollow { .. }) {
                self.warned.push(step);
            }
        }
    }
}

/// The books of every process, and their stacks. Each step says whether it has given anything up.
struct AllBooks<'a> {
    processes: &'a mut Processes,
    stacks: &'a mut StackStore,
}

impl AllBooks<'_> {
    fn weight(&self) -> usize {
        let running: usize = self.processes.running.values().map(Image::weight).sum();
        running + self.processes.ended.weight() + self.stacks.weight()
    }

    /// The weight of the stacks whose ids the kernel has sent lately, and may still use.
    fn weight_of_stacks_in_use(&self) -> usize {
        let in_use: usize =
            self.processes.running.values().map(|image| image.stacks.weight_of_stacks()).sum();
        self.stacks.share_of(in_use)
    }

    fn shed_idle_stacks(&mut self) -> bool {
        let rest = self.stacks.empty(Cut::Shed);
        self.processes.running.values_mut().fold(false, |any, image| image.memory.shed(&rest) | any)
    }

    fn account_counts(&self) -> impl Iterator<Item = usize> {
        let running = self.processes.running.values().flat_map(|image| image.memory.account_counts());
        running.chain(self.processes.ended.account_counts())
    }

    /// Halves the number of accounts, unless they and their stacks take no more than `enough`.
    fn merge_small_stacks(&mut self, enough: usize) -> bool {
        let before: usize = self.account_counts().sum();
        let running = self.processes.running.values().flat_map(|image| image.memory.accounts());
        let weight: usize = running.map(|(_, accounts)| accounts.weight()).sum();
        if weight + self.processes.ended.weight_of_accounts() + self.stacks.weight() <= enough {
            return false;
        }
        let limit = limit_that_halves(self.account_counts().collect());
        let mut plan = Merger { limit, stacks: self.stacks };
        self.processes.running.values_mut().for_each(|image| image.memory.merge(&mut plan));
        self.processes.ended.merge(&mut plan);
        self.account_counts().sum::<usize>() < before
    }

    /// Returns the pid of the process whose heap it was.
    fn turn_off_largest_heap(&mut self, now: u64, effects: &mut Effects) -> Option<u32> {
        let blocks = |image: &Image| image.memory.heap.weight() - image.memory.heap.accounts.weight();
        let traced = self.processes.running.values_mut().filter(|image| image.identity.heap.is_on());
        let largest = traced.filter(|image| blocks(image) > SMALL_HEAP).max_by_key(|image| blocks(image))?;
        let image = largest.identity.id;
        let pid = largest.identity.pid;
        effects.update(MapUpdate::TurnHeapOff { image, pid });
        effects.forget_samples(image, largest.set_heap(HeapMode::Off, now));
        largest.gaps.add(Gap::HeapOffForMemory);
        Some(pid)
    }

    /// Asks for the largest processes to be unfollowed, until they weigh `excess` between them.
    fn evict_largest(&self, mut excess: usize, effects: &mut Effects) {
        let running = self.processes.running.values();
        let mut images =
            Vec::from_iter(running.filter(|it| !self.processes.has_vfork_children(it.identity.id)));
        images.sort_by_cached_key(|image| (image.weight(), image.identity.id));
        while let Some(largest) = images.pop().filter(|_| excess > 0) {
            effects.push(Effect::Evict { image: largest.identity.id, pid: largest.identity.pid });
            excess = excess.saturating_sub(largest.weight());
        }
    }
}
