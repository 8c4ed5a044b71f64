//! The engine, which owns the books.
//!
//! [`Engine`] only routes: `records` has what it does with the kernel's records, `events` with all else that it is told,
//! `commands` with the follower's orders, and `queries` what can be read from it. Each of the other files has one part
//! of its state, with the decisions about that part.

mod alerts;
mod audit;
mod calls;
mod commands;
mod definitions;
mod events;
mod files;
mod late_orders;
mod losses;
mod parking;
mod polling;
mod pressure;
mod processes;
mod queries;
mod records;
#[cfg(test)]
mod tests;
mod torch_totals;
mod trees;
mod upkeep;

use self::{
    alerts::Alerts, files::Files, late_orders::LateOrders, parking::Parking, processes::Processes,
    upkeep::Upkeep,
};
pub use self::{
    queries::{Counts, Member, Query},
    torch_totals::TorchLookUp,
};
use crate::{
    ImageId,
    effect::{Effect, Effects, Need},
    file::Mapping,
    process::{End, Identity, Image},
    unwind::Unwinder,
};

/// The daemon's options that the engine needs.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// How many ended images are kept.
    pub keep_ended: usize,
    /// `--max-memory`: in bytes, for the whole daemon.
    pub max_memory: u64,
    /// The mean bytes between the samples of a sampled heap.
    pub sample_interval: u64,
    /// A resident set of this size is an incident.
    pub rss_threshold: Option<u64>,
    /// Whether an incident comes with a copy of the books.
    pub saves_incidents: bool,
}

/// How much the engine has taken in.
#[derive(Default)]
struct Tally {
    events: u64,
    copied_stacks: u64,
}

/// Takes records, events and commands, and returns effects.
///
/// After each, the caller carries out [`Self::take_effects`], and calls [`Self::resume`] until that has no more to do.
pub struct Engine {
    settings: Settings,
    now: u64,
    processes: Processes,
    files: Files,
    unwinder: Unwinder,
    parking: Parking,
    late_orders: LateOrders,
    alerts: Alerts,
    upkeep: Upkeep,
    tally: Tally,
    effects: Effects,
}

impl Engine {
    /// An engine that follows nothing yet.
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            now: 0,
            processes: Processes::new(settings.keep_ended),
            files: Files::default(),
            unwinder: Unwinder::default(),
            parking: Parking::default(),
            late_orders: LateOrders::default(),
            alerts: Alerts::new(settings.rss_threshold),
            upkeep: Upkeep::new(settings.max_memory),
            tally: Tally::default(),
            effects: Effects::default(),
        }
    }

    /// Tells it the time. It has no clock of its own.
    pub fn set_time(&mut self, now: u64) {
        self.now = now;
    }

    /// Whether [`Self::take_effects`] would return any.
    #[inline]
    pub fn has_effects(&self) -> bool {
        !self.effects.0.is_empty()
    }

    /// What is to be done, in order.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects.0)
    }

    fn open(&mut self, mut image: Image) {
        let Identity { id, pid, .. } = image.identity;
        image.gaps.extend(self.late_orders.take_gaps(id));
        let reassignments = self.late_orders.reassignments_of(&image.identity);
        self.upkeep.polling.note_start(&image.identity);
        self.processes.open(image, &mut self.files.users, &mut self.effects);
        for to @ (tree, _) in reassignments {
            if self.processes.reassign(id, to, self.now, &mut self.files.users, &mut self.effects) {
                self.effects.need(tree, Need::Attach { image: id, pid });
            }
        }
    }

    fn close(&mut self, id: ImageId, end: End, time: u64) {
        self.processes.close(
            id,
            (end, time),
            &mut self.files.users,
            &mut self.unwinder.stacks,
            &mut self.effects,
        );
    }

    /// Adds a mapping that an image has had since `time`.
    fn map(&mut self, id: ImageId, mapping: Mapping, time: u64) {
        if let Some(image) = self.processes.running.get_mut(&id)
            && let Some(question) = self.files.map(image, mapping, time, &mut self.effects)
        {
            self.parking.ask(image, time, self.now, question, &mut self.effects);
        }
    }
}
