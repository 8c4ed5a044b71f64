//! The way back to the engine for the results of its effects. They overtake the records, which may be waiting for them.

use std::sync::Arc;

use memtrace_core::{
    ImageId,
    event::Event,
    question::{FileMapping, Ticket},
};

use crate::files::{FoundRange, OpenFile};

/// An event, or an answer with descriptors that have to be kept before the engine hears of them.
pub enum Reply {
    Event(Event),
    File(Ticket, Arc<FileMapping>, Option<Arc<OpenFile>>),
    Mappings(Ticket, ImageId, Option<Vec<FoundRange>>),
}

#[derive(Clone)]
pub struct Replies(pub(super) crossbeam_channel::Sender<Reply>);

impl Replies {
    pub(super) fn send(&self, reply: Reply) {
        // Whoever waits on a stopped engine finds out from its next call.
        let _ = self.0.send(reply);
    }

    pub fn tell(&self, event: Event) {
        self.send(Reply::Event(event));
    }
}
