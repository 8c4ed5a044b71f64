//! The running and the ended images, and the steps by which one goes from the first to the second.

use std::sync::Arc;

use hashbrown::HashMap;

use super::{alerts::notice, losses::LossCounts, trees::Trees};
use crate::{
    HeapMode, ImageId, SECOND, TreeId,
    effect::{Effect, Effects, Happening, MapUpdate},
    file::{FileUsers, Part},
    process::{Attach, End, Ended, Gap, Image, Role},
    stack::{Merger, StackStore},
};

/// A domain of an ended process keeps this many accounts when the ended ones have too many between them.
const MERGED_ACCOUNTS: usize = 20_000;

/// For how long a record of an image that was unfollowed is no loss. A probe that was under way can still send one.
const UNFOLLOW_GRACE: u64 = 10 * SECOND;

pub struct Processes {
    pub running: HashMap<ImageId, Image>,
    pub ended: Ended,
    pub trees: Trees,
    pub losses: LossCounts,
    /// How many of [`Role::VforkChild`] run in each image's memory. Its books stay open until they have gone.
    vfork_children: HashMap<ImageId, usize>,
    /// The images that have just been unfollowed, and when.
    unfollowed: HashMap<ImageId, u64>,
}

impl Processes {
    /// At most `keep_ended` ended images are kept.
    pub fn new(keep_ended: usize) -> Self {
        Self {
            running: HashMap::new(),
            ended: Ended::new(keep_ended),
            trees: Trees::default(),
            losses: LossCounts::default(),
            vfork_children: HashMap::new(),
            unfollowed: HashMap::new(),
        }
    }

    /// The running images that snapshots show.
    pub fn visible(&self) -> impl Iterator<Item = &Image> {
        self.running.values().filter(|image| image.role == Role::Program)
    }

    pub fn in_tree(&mut self, tree: TreeId) -> impl Iterator<Item = &mut Image> {
        self.running.values_mut().filter(move |image| image.identity.tree == tree)
    }

    pub fn has_vfork_children(&self, id: ImageId) -> bool {
        self.vfork_children.contains_key(&id)
    }

    pub fn was_unfollowed(&self, id: ImageId) -> bool {
        self.unfollowed.contains_key(&id)
    }

    pub fn add_gap(&mut self, id: ImageId, gap: Gap) {
        match self.running.get_mut(&id) {
            Some(image) => image.gaps.add(gap),
            None => self.ended.note(id, gap),
        }
    }

    /// The kernel doesn't say whose events it has skipped, so every running process gets them.
    pub fn note_skipped_runs(&mut self, runs: u64, now: u64) {
        if runs > 0 && !self.running.is_empty() {
            self.losses.skipped += runs;
            self.losses.last_skipped = Some((now, runs));
            self.running.values_mut().for_each(|image| image.skipped_runs += runs);
        }
    }

    pub fn open(&mut self, mut image: Image, users: &mut FileUsers, effects: &mut Effects) {
        let identity = &image.identity;
        image.skipped_runs = self.losses.skipped_since(identity.started);
        self.trees.join(identity.tree, identity.events_of);
        for used in image.code.loaded_files() {
            used.coverage = users.add(identity.tree, &used.file, identity.heap.is_on());
        }
        match image.role {
            Role::Program => {
                effects.push(Effect::Notify(notice(&image, Happening::Started, identity.started)))
            }
            Role::VforkChild(parent) => *self.vfork_children.entry(parent).or_default() += 1,
            Role::Launcher => {}
        }
        if let Some((_, loaded)) = image.code.python {
            effects.update(MapUpdate::SetInterpreter(identity.id, Some(loaded)));
        }
        self.running.insert(identity.id, image);
    }

    /// Takes an image out of the running ones, and keeps nothing of it.
    pub fn take(
        &mut self,
        id: ImageId,
        time: u64,
        users: &mut FileUsers,
        effects: &mut Effects,
    ) -> Option<Image> {
        let image = self.running.remove(&id)?;
        if image.code.python.is_some() {
            effects.update(MapUpdate::SetInterpreter(id, None));
        }
        image.code.files_in_use().for_each(|file| users.remove(image.identity.tree, file.id, time));
        self.trees.leave(image.identity.tree, image.identity.events_of, effects);
        effects.forget_samples(id, image.memory.heap.samples());
        Some(image)
    }

    /// Closes an image's books, and keeps their summary.
    pub fn close(
        &mut self,
        id: ImageId,
        (end, time): (End, u64),
        users: &mut FileUsers,
        stacks: &mut StackStore,
        effects: &mut Effects,
    ) {
        if end == End::Unfollow {
            self.unfollowed.insert(id, time);
        }
        if self.has_vfork_children(id)
            && let Some(image) = self.running.get_mut(&id)
        {
            image.ended.get_or_insert((end, time));
            return;
        }
        let Some(image) = self.take(id, time, users, effects) else { return };
        let losses = self.losses.take(id, effects);
        match image.role {
            Role::Launcher => {}
            Role::VforkChild(parent) => match self.vfork_children.remove(&parent).unwrap_or(1) - 1 {
                0 => {
                    if let Some(ended) = self.running.get(&parent).and_then(|parent| parent.ended) {
                        self.close(parent, ended, users, stacks, effects);
                    }
                }
                left => _ = self.vfork_children.insert(parent, left),
            },
            Role::Program => {
                effects.push(Effect::Notify(notice(&image, Happening::Ended(end), time)));
                let mut summary = image.close(end, time, losses);
                // Merging the largest sets of stacks loses less than folding whole images to make room for this one.
                if self.ended.is_crowded_by(&summary) {
                    let mut plan = Merger { limit: MERGED_ACCOUNTS, stacks };
                    summary.merge(&mut plan);
                    self.ended.merge(&mut plan);
                }
                let summary = Arc::new(summary);
                if summary.jit.is_some() {
                    effects.push(Effect::ClosePerfMap(summary.clone()));
                }
                self.ended.add(summary);
            }
        }
    }

    /// Gives an image another tree or another way to trace its heap. Says whether it has changed trees. It then has to
    /// be given perf events of its own.
    pub fn reassign(
        &mut self,
        id: ImageId,
        (tree, heap): (TreeId, HeapMode),
        now: u64,
        users: &mut FileUsers,
        effects: &mut Effects,
    ) -> bool {
        let Some(image) = self.running.get_mut(&id) else { return false };
        let old_tree = image.identity.tree;
        let heap_starts = heap.is_on() && !image.identity.heap.is_on();
        if tree != old_tree || heap_starts {
            Vec::from_iter(image.code.files().cloned()).iter().for_each(|used| image.note_late_probes(used));
            for file in image.code.files_in_use() {
                users.add(tree, file, heap.is_on());
                users.remove(old_tree, file.id, now);
            }
        }
        effects.forget_samples(id, image.set_heap(heap, now));
        for used in image.code.loaded_files().filter(|_| heap_starts) {
            used.coverage[Part::Heap as usize] = users.coverage(tree, used.file.id, Part::Heap).clone();
        }
        if tree != old_tree {
            image.identity.tree = tree;
            image.code.attach = Attach::UnderWay;
            let old_events = image.identity.events_of.replace(id);
            self.trees.join(tree, Some(id));
            self.trees.leave(old_tree, old_events, effects);
        }
        tree != old_tree
    }

    /// Forgets what no gap and no stack can need any more.
    pub fn sweep(&mut self, time: u64, stacks: &StackStore) {
        for image in self.running.values_mut() {
            let with_heap = image.heap.was_traced;
            image
                .code
                .forget_unloaded(|used| stacks.has_frames_in(used.file.id) || used.can_leave_gap(with_heap));
        }
        self.unfollowed.retain(|_, when| time < *when + UNFOLLOW_GRACE);
    }
}
