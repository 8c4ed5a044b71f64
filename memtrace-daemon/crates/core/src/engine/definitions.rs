//! Dropping the stacks and code objects whose ids the kernel no longer uses.
//!
//! The kernel sends each once, and after that only its id. It never says that it is done with one. So it is told to send
//! again all that it meets from now on, and a moment later the ids that were last sent before that can go.

use super::{parking::Parking, processes::Processes};
use crate::{
    SECOND,
    effect::{Effects, MapUpdate},
    stack::StackStore,
};

/// How long a probe that is under way can still use an id after the kernel was told to send them again.
const GRACE: u64 = SECOND / 5;

/// A program that compiles Python all the time defines new ids all the time.
const MAX_DEFINITIONS: u64 = 250_000;

#[derive(Default)]
pub struct Definitions {
    /// How many stacks have been sent since the old ones were last dropped.
    pub count: u64,
    /// When the kernel was told to send them again, until the older ones have been dropped.
    resent: Option<u64>,
}

impl Definitions {
    /// Whether a round is under way, or there are enough for one.
    pub fn need_dropping(&self) -> bool {
        self.resent.is_some() || self.count > MAX_DEFINITIONS
    }

    /// Starts a round unless one is under way. Returns the moment that the books must reach before [`Self::drop_old`].
    pub fn resend(&mut self, now: u64, effects: &mut Effects) -> u64 {
        let resend = || {
            effects.update(MapUpdate::ResendDefinitions);
            now
        };
        *self.resent.get_or_insert_with(resend) + GRACE
    }

    pub fn drop_old(&mut self, parking: &Parking, processes: &mut Processes, stacks: &mut StackStore) {
        if let Some(resent) = self.resent.take() {
            // Parked records may still use the old ids.
            let up_to_date =
                processes.running.values_mut().filter(|it| parking.queue_of(it.books_id()).is_none());
            up_to_date.for_each(|image| image.stacks.forget_before(resent));
            self.count = 0;
            stacks.sweep();
        }
    }
}
