//! The orders of the thread that follows trees and attaches probes.

use std::sync::Arc;

use hashbrown::HashSet;

use super::Engine;
use crate::{
    FileId, HeapMode, ImageId, TreeId,
    file::{Coverage, Expected, MappedFile, Mapping, Part},
    process::{Attach, End, Gap, Identity, Image, Role},
    question::{FoundFile, FoundMapping},
};

impl Engine {
    /// Adds a tree with no processes. `requester` is the user who has asked for the tree, unless that is root.
    pub fn add_tree(&mut self, tree: TreeId, requester: Option<u32>) {
        self.processes.trees.entry(tree).requester = requester;
    }

    /// Notes whether each of the tree's processes needs perf events to be in the scope of its probes.
    pub fn set_needs_events(&mut self, tree: TreeId, needs_events: bool) {
        self.processes.trees.entry(tree).needs_events = needs_events;
    }

    /// Forgets a tree whose probes are off, and lets go of the files that were kept open for it.
    pub fn remove_tree(&mut self, tree: TreeId) {
        self.processes.trees.remove(tree);
        self.files.users.remove_tree(tree, self.now);
    }

    /// Opens books for a process that was found running. Must be called before the kernel follows it.
    pub fn add_process(&mut self, identity: Identity, role: Role) {
        if !self.processes.running.contains_key(&identity.id) {
            let mut image = Image::new(identity, role);
            image.code.attach = Attach::Done(image.identity.started);
            self.open(image);
        }
    }

    /// Notes that a launcher's command, and all that it starts, will have this daemon's recorder.
    pub fn expect_recorder(&mut self, id: ImageId) {
        if let Some(image) = self.processes.running.get_mut(&id) {
            image.identity.is_fast = true;
        }
    }

    /// Forgets a process that was added and never traced.
    pub fn discard(&mut self, id: ImageId) {
        self.processes.take(id, self.now, &mut self.files.users, &mut self.effects);
    }

    /// Adds the mappings that an image had before the eBPF programs were watching.
    pub fn add_found_mappings(&mut self, id: ImageId, found: Vec<FoundMapping>) {
        for FoundMapping { addresses, offset, file } in found {
            let file = file.map(|file| (self.files.found(file, self.now), offset));
            let mapping = Mapping { start: addresses.start, end: addresses.end, file };
            // A mapping that a record has reported at these addresses is newer than the one from `/proc`.
            if let Some(image) =
                self.processes.running.get(&id).filter(|it| !it.code.mappings.overlaps(&mapping))
            {
                self.map(id, mapping, image.identity.started);
            }
        }
    }

    /// Gives a gap to an image, whether it is running, has ended, or has a start that is still parked.
    pub fn add_gap(&mut self, id: ImageId, gap: Gap) {
        if self.parking.queue_of(id).is_some() {
            self.late_orders.add_gap(id, gap.clone());
        }
        self.processes.add_gap(id, gap);
    }

    /// Gives a gap to the tree's running processes that have the file mapped.
    pub fn add_gap_to_users(&mut self, tree: TreeId, file: FileId, gap: &Gap) {
        for image in self.processes.in_tree(tree) {
            if image.code.loaded_file(file).is_some() {
                image.gaps.add(gap.clone());
            }
        }
    }

    /// Takes in files that the tree's processes are expected to map, and keeps them open.
    pub fn expect(
        &mut self,
        tree: TreeId,
        found: Vec<FoundFile>,
        expected: Expected,
    ) -> Vec<Arc<MappedFile>> {
        let files: Vec<_> = found.into_iter().map(|file| self.files.found(file, self.now)).collect();
        files.iter().for_each(|file| self.files.expect(tree, file, expected, &mut self.effects));
        files
    }

    /// Like [`Self::expect`], for as long as one image runs. Returns those that its tree doesn't expect already.
    pub fn expect_for(&mut self, id: ImageId, found: Vec<FoundFile>) -> Vec<Arc<MappedFile>> {
        let mut files: Vec<_> = found.into_iter().map(|file| self.files.found(file, self.now)).collect();
        let Some(image) = self.processes.running.get_mut(&id) else { return Vec::new() };
        let tree = image.identity.tree;
        files.retain(|file| !self.files.users.is_expected(tree, file.id));
        files.iter().for_each(|file| _ = self.files.users.add(tree, file, false));
        image.code.expected.extend(files.iter().cloned());
        files
    }

    /// Notes that a tree has got or lost the probes on a part of a file. A loss must be noted before they go.
    pub fn set_coverage(&mut self, tree: TreeId, file: &Arc<MappedFile>, part: Part, coverage: &Coverage) {
        if !self.processes.trees.contains(tree) {
            return;
        }
        self.files.users.set_coverage(tree, file, part, coverage.clone(), self.now);
        for image in self.processes.in_tree(tree).filter(|it| part != Part::Heap || it.identity.heap.is_on())
        {
            let Some(used) = image.code.loaded_file(file.id) else { continue };
            let known = &mut used.coverage[part as usize];
            // An image that has come from another tree had the probes there, so it keeps its earlier time.
            if !matches!((&*known, coverage), (Coverage::Since(_), Coverage::Since(_))) {
                *known = coverage.clone();
            }
        }
        if let Coverage::Since(since) = *coverage {
            self.processes.ended.cover(tree, file.id, part, since);
        }
    }

    /// Forgets the coverage of those of a tree's `files` that still have no user, and returns them. Their probes can go.
    pub fn give_up_probes(&mut self, tree: TreeId, files: Vec<FileId>) -> Vec<FileId> {
        self.files.users.give_up(tree, files)
    }

    /// Empties the books of those of these processes' heaps that were turned off, since frees have been missed. Must be
    /// called before the kernel turns them on again.
    pub fn restart_heaps(&mut self, pids: &HashSet<u32>) {
        let images = self.processes.running.values_mut().filter(|image| pids.contains(&image.identity.pid));
        images.for_each(Image::restart_heap);
    }

    /// Updates the books once the kernel has given these processes another tree or mode. Returns the pids and images
    /// of those that have changed trees, which need perf events of their own.
    pub fn reassign(&mut self, pids: &HashSet<u32>, tree: TreeId, heap: HeapMode) -> Vec<(u32, ImageId)> {
        if !self.parking.is_empty() {
            self.parking.forget_trees();
            self.late_orders.add_reassignment(pids.clone(), (tree, heap), self.now);
        }
        let images = self.processes.running.values().map(|image| (image.identity.pid, image.identity.id));
        let mut moved: Vec<_> = images.filter(|(pid, _)| pids.contains(pid)).collect();
        moved.retain(|&(_, id)| {
            self.processes.reassign(id, (tree, heap), self.now, &mut self.files.users, &mut self.effects)
        });
        moved
    }

    /// Notes that since `time` the probes are on the processes that [`Self::reassign`] has changed. The whole tree gets `gap`.
    pub fn finish_attach(&mut self, tree: TreeId, time: u64, gap: Option<&Gap>) {
        for image in self.processes.in_tree(tree) {
            if image.code.attach == Attach::UnderWay {
                image.code.attach = Attach::Done(time);
            }
            image.gaps.extend(gap.cloned());
        }
    }

    /// Closes the books of a tree that the kernel no longer follows, and says how many processes it had.
    pub fn unfollow(&mut self, tree: TreeId) -> u32 {
        // Parked records can start and end members, so those are listed again afterwards.
        self.members(tree).iter().for_each(|member| self.flush_parked(member.image));
        let members = self.members(tree);
        members.iter().for_each(|member| self.stop_following(member.image, Gap::Unfollowed));
        members.len() as u32
    }

    /// Closes the books of an image that the kernel no longer follows, and gives it the gap `why`.
    pub fn stop_following(&mut self, id: ImageId, why: Gap) {
        // Its parked records may include the fork of a child that the kernel goes on following.
        self.flush_parked(id);
        self.processes.add_gap(id, why);
        self.close(id, End::Unfollow, self.now);
    }

    /// Folds into totals the tree's images that ended before `time`.
    pub fn expire(&mut self, tree: TreeId, time: u64) {
        self.processes.ended.expire(tree, time);
    }
}
