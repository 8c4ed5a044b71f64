//! The jobs that other threads give the engine.

use std::sync::Arc;

use memtrace_proto::Status;

use super::Engine;
use crate::{
    clock,
    process::{Folded, Identity, Image, ImageId, Mappings, Summary, gap::Gap},
};

/// The books at one moment, with no names yet.
pub struct Capture {
    pub time: u64,
    pub lost_events: u64,
    pub images: Vec<Arc<Summary>>,
    pub folded: Folded,
}

/// Whose books are wanted.
#[derive(Clone, Default)]
pub struct Query {
    /// Empty for all.
    pub pids: Vec<u32>,
    /// Only the processes that this user may see without being root.
    pub viewer: Option<u32>,
}

impl Query {
    fn wants(&self, identity: &Identity) -> bool {
        (self.pids.is_empty() || self.pids.contains(&identity.pid))
            && self.viewer.is_none_or(|viewer| identity.owner == Some(viewer))
    }
}

impl Engine {
    /// Opens books for a process that was found running.
    pub fn introduce(&mut self, identity: Identity, stand_in: bool) {
        if !self.running.contains_key(&identity.id) {
            let mut image = Image::new(identity, Mappings::default());
            (image.stand_in, image.caught_up) = (stand_in, image.identity.started);
            self.open(image);
        }
    }

    /// Forgets an image that was introduced and never traced.
    pub fn discard(&mut self, id: ImageId) {
        self.take(id, clock::now());
    }

    pub fn note(&mut self, id: ImageId, gap: Gap) {
        match self.running.get_mut(&id) {
            Some(image) => image.note(gap),
            None => self.ended.note(id, gap),
        }
    }

    /// The books, with what `/proc` has to add.
    pub fn capture(&mut self, query: &Query) -> Capture {
        let wanted = self.running.values().filter(|image| query.wants(&image.identity));
        let wanted: Vec<_> = wanted.map(|image| image.identity.id).collect();
        wanted.into_iter().for_each(|id| self.look_up(id));
        self.books_at(query, clock::now())
    }

    pub(super) fn books_at(&self, query: &Query, time: u64) -> Capture {
        let ended = self.ended.iter().filter(|summary| query.wants(&summary.identity)).cloned();
        let running = self.running.values().filter(|image| !image.stand_in && query.wants(&image.identity));
        let running = running.map(|image| Arc::new(image.summary(self.maps.lost_by(image.identity.id.0))));
        let is_whole = query.pids.is_empty() && query.viewer.is_none();
        let folded = if is_whole { self.ended.folded.clone() } else { Folded::default() };
        Capture { time, lost_events: self.lost_events(), images: ended.chain(running).collect(), folded }
    }

    fn lost_events(&self) -> u64 {
        self.maps.lost() + self.strays + self.skipped_runs
    }

    /// The part of the daemon's status that the engine knows.
    pub fn status(&self) -> Status {
        Status {
            running_processes: self.running.values().filter(|image| !image.stand_in).count() as u64,
            ended_processes: self.ended.count() as u64,
            events: self.events,
            lost_events: self.lost_events(),
            copied_stacks: self.copied_stacks,
            stacks: self.unwinder.stack_count() as u64,
            live_blocks: self.running.values().map(|image| image.memory.live_blocks()).sum(),
            max_memory_bytes: self.settings.max_memory,
            times_detail_dropped: self.pressure.times,
            ..Status::default()
        }
    }
}
