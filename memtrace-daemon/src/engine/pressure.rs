//! Staying within `--max-memory`, by giving up detail in a fixed order.

use tracing::warn;

use super::{Engine, trees::set_heap};
use crate::{
    clock::{self, SECOND},
    process::{HeapMode, Image, ImageId, gap::Gap},
    report::units::bytes,
    stack::Cut,
};

/// The books get this part of the limit. A snapshot takes about as much again, and symbols and records the rest.
const BOOKS_SHARE: u64 = 3;

/// The books are weighed after this many events, or a second.
const EVENTS_BETWEEN_CHECKS: u64 = 10_000;

/// How long a probe that is under way can still use an id after the kernel was told to define them again.
pub const GRACE: u64 = SECOND / 5;

#[derive(Default)]
pub struct Pressure {
    pub times: u64,
    next_events: u64,
    next_time: u64,
    /// The steps that have been logged.
    told: [bool; 2],
}

impl Engine {
    fn weight(&self) -> u64 {
        let running: usize = self.running.values().map(|image| image.memory.weight() + 4096).sum();
        (running + self.ended.weight() + self.unwinder.weight) as u64
    }

    /// `time` is the moment up to which the books are complete.
    pub(super) fn watch_memory(&mut self, time: u64) {
        if self.events < self.pressure.next_events && time < self.pressure.next_time {
            return;
        }
        (self.pressure.next_events, self.pressure.next_time) =
            (self.events + EVENTS_BETWEEN_CHECKS, time + SECOND);
        let (allowed, before) = (self.settings.max_memory / BOOKS_SHARE, self.weight());
        if before <= allowed {
            return;
        }
        // Stacks only go once the kernel has stopped using their ids.
        let Some(resent) = self.upkeep.resent else { return self.resend_definitions() };
        if time < resent + GRACE {
            return;
        }
        self.forget_definitions();
        // With room to spare, or we would be back at once.
        while self.weight() > allowed - allowed / 4 && self.give_up_detail() {
            self.pressure.times += 1;
            self.unwinder.sweep();
            // The newest stacks can only go in the next round. If this one has helped, that may spare a harsher step.
            if self.weight() + allowed / 8 < before.min(2 * allowed) {
                break;
            }
        }
        // SAFETY: it has no conditions.
        unsafe { libc::malloc_trim(0) };
    }

    /// Takes the first step that is left. False if there is none.
    fn give_up_detail(&mut self) -> bool {
        let (limit, rest) = (bytes(self.settings.max_memory), self.unwinder.empty_stack(Cut::Shed));
        let mut tell_once = |step: usize, what: &str| {
            if !std::mem::replace(&mut self.pressure.told[step], true) {
                warn!("near --max-memory ({limit}): {what}");
            }
            true
        };
        if self.running.values_mut().filter_map(|image| image.memory.shed(&rest).then_some(())).count() > 0 {
            return tell_once(0, "dropping the stacks that hold nothing");
        }
        if self.ended.halve() {
            return tell_once(1, "folding the smallest ended processes into totals");
        }
        let weight = |image: &Image| image.memory.weight();
        let Some(largest) = self.running.values_mut().max_by_key(|image| weight(image)) else { return false };
        let (id, pid, tree) = (largest.identity.id, largest.identity.pid, largest.identity.tree);
        if largest.identity.heap.is_on() && self.maps.reassign(pid, tree.0, HeapMode::Off.code()).is_ok() {
            warn!("near --max-memory ({limit}): no longer tracing the heap of process {pid}");
            self.maps.forget_samples(id.0, &set_heap(largest, HeapMode::Off));
            largest.note(Gap::MemoryLimit("its heap was turned off"));
        } else {
            warn!("near --max-memory ({limit}): no longer following process {pid}");
            self.drop_process(pid, id);
            return !self.running.contains_key(&id);
        }
        true
    }

    fn drop_process(&mut self, pid: u32, id: ImageId) {
        if self.maps.is_running(pid, id.0) {
            self.maps.unfollow(&[pid]);
        }
        self.stop_following([id].into(), Gap::MemoryLimit("it is no longer followed"));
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
