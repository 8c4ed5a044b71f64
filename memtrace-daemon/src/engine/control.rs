//! The jobs that other threads give the engine.

use std::sync::Arc;

use memtrace_proto::Status;

use super::Engine;
use crate::{
    clock,
    process::{
        End, Folded, Identity, Image, ImageId, MappedFile, Mapping, Mappings, Summary, TreeId,
        gap::Gap,
        running::{FoundMapping, Source},
    },
};

/// The books at one moment, with no names yet.
pub struct Capture {
    pub time: u64,
    pub lost_events: u64,
    pub images: Vec<Arc<Summary>>,
    pub folded: Folded,
}

impl Engine {
    /// Opens books for a process that was found running.
    pub fn introduce(&mut self, identity: Identity, stand_in: bool) {
        if !self.running.contains_key(&identity.id) {
            let mut image = Image::new(identity, Mappings::default());
            image.stand_in = stand_in;
            self.open(image);
        }
    }

    /// Forgets an image that was introduced and never traced.
    pub fn discard(&mut self, id: ImageId) {
        self.take(id);
    }

    /// Adds the mappings that an image had before the programs were watching.
    pub fn describe(&mut self, id: ImageId, found: Vec<FoundMapping>) {
        for FoundMapping { start, end, offset, source } in found {
            let (Some(file), Some(image)) = (self.file_from(source), self.running.get_mut(&id)) else {
                continue;
            };
            let mapping = Mapping { start, end, file: Some((file, offset)) };
            // What the kernel has told us is newer.
            if !image.mappings.overlaps(&mapping) {
                let started = image.identity.started;
                self.add_mapping(id, mapping, started);
            }
        }
    }

    /// Takes in files that processes are expected to map.
    pub fn adopt_files(&mut self, sources: impl IntoIterator<Item = Source>) -> Vec<Arc<MappedFile>> {
        let mut files: Vec<_> = sources.into_iter().filter_map(|source| self.file_from(source)).collect();
        for (file, build) in files.iter().filter_map(|file| Some((file, file.python_build()?))) {
            self.maps.add_interpreter(file.stamp.key(), build.interpreter);
        }
        files.dedup_by_key(|file| file.id);
        files
    }

    fn file_from(&mut self, source: Source) -> Option<Arc<MappedFile>> {
        match source {
            Source::File(path, handle) => self.files.adopt(path, handle),
            Source::Vdso => Some(self.files.vdso()),
        }
    }

    pub fn note(&mut self, id: ImageId, gap: Gap) {
        match self.running.get_mut(&id) {
            Some(image) => image.note(gap),
            None => self.ended.note(id, gap),
        }
    }

    fn in_tree(&self, tree: TreeId) -> impl Iterator<Item = &Identity> {
        self.running.values().map(|image| &image.identity).filter(move |identity| identity.tree == tree)
    }

    /// The pids that are running in a tree.
    pub fn members(&self, tree: TreeId) -> Vec<u32> {
        self.in_tree(tree).map(|identity| identity.pid).collect()
    }

    /// Closes the books of a tree that the kernel no longer follows, and says how many processes it had.
    pub fn unfollow(&mut self, tree: TreeId) -> u32 {
        self.unfollowed = self.in_tree(tree).map(|identity| identity.id).collect();
        for id in self.unfollowed.clone() {
            self.note(id, Gap::Unfollowed);
            self.close(id, End::Unfollow, clock::now());
        }
        self.unfollowed.len() as u32
    }

    /// The books of the processes `pids`, or of all if it is empty.
    pub fn capture(&mut self, pids: &[u32]) -> Capture {
        let wanted = |identity: &Identity| pids.is_empty() || pids.contains(&identity.pid);
        let mut images: Vec<_> =
            self.ended.iter().filter(|summary| wanted(&summary.identity)).cloned().collect();
        for image in self.running.values_mut().filter(|image| !image.stand_in && wanted(&image.identity)) {
            super::upkeep::read_title(&self.maps, &mut image.identity);
            images.push(Arc::new(image.summary(self.maps.lost_by(image.identity.id.0))));
        }
        let folded = if pids.is_empty() { self.ended.folded.clone() } else { Folded::default() };
        Capture { time: clock::now(), lost_events: self.lost_events(), images, folded }
    }

    fn lost_events(&self) -> u64 {
        self.maps.lost() + self.strays
    }

    /// The part of the daemon's status that the engine knows.
    pub fn status(&self) -> Status {
        Status {
            running_processes: self.running.values().filter(|image| !image.stand_in).count() as u64,
            ended_processes: self.ended.iter().len() as u64,
            events: self.events,
            lost_events: self.lost_events(),
            copied_stacks: self.copied_stacks,
            stacks: self.unwinder.stack_count() as u64,
            live_blocks: self.running.values().map(|image| image.memory.live_blocks()).sum(),
            ..Status::default()
        }
    }
}
