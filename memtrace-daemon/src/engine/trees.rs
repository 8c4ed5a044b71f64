//! Which tree each image is in, and how its heap is traced.

use hashbrown::HashSet;

use super::{Engine, Need};
use crate::{
    clock,
    ledger::Books,
    process::{End, FileId, HeapMode, Image, ImageId, Part, TreeId, UsedFile, gap::Gap},
};

#[derive(Default)]
pub struct TreeState {
    /// How many running images it has.
    size: usize,
    /// Whether each of its processes needs perf events.
    pub scoped: bool,
    /// The user who asked for it, unless that was root.
    pub requester: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Member {
    pub pid: u32,
    pub parent: u32,
    pub image: ImageId,
}

impl Engine {
    pub fn tree(&mut self, tree: TreeId) -> &mut TreeState {
        self.trees.entry(tree).or_default()
    }

    /// How many ended images are no longer kept.
    pub fn folded_count(&self) -> u64 {
        self.ended.folded.images
    }

    pub fn forget_tree(&mut self, tree: TreeId) {
        self.trees.remove(&tree);
        self.users.remove_tree(tree, clock::now());
    }

    pub(super) fn join(&mut self, tree: TreeId, holder: Option<ImageId>) {
        self.tree(tree).size += 1;
        holder.inspect(|&holder| *self.heirs.entry(holder).or_default() += 1);
    }

    pub(super) fn leave(&mut self, tree: TreeId, holder: Option<ImageId>) {
        if let Some(holder) = holder {
            match self.heirs.remove(&holder).unwrap_or(1) - 1 {
                0 => self.ask(tree, Need::Close(holder)),
                left => drop(self.heirs.insert(holder, left)),
            }
        }
        if let Some(state) = self.trees.get_mut(&tree) {
            state.size = state.size.saturating_sub(1);
            if state.size == 0 {
                self.ask(tree, Need::Release);
            }
        }
    }

    fn in_tree(&self, tree: TreeId) -> impl Iterator<Item = &Image> {
        self.running.values().filter(move |image| image.identity.tree == tree)
    }

    /// The pids that are running in a tree.
    pub fn members(&self, tree: TreeId) -> Vec<u32> {
        self.in_tree(tree).map(|image| image.identity.pid).collect()
    }

    /// The same with the parent and the image of each, oldest first.
    pub fn family(&self, tree: TreeId) -> Vec<Member> {
        let mut all: Vec<_> = self.in_tree(tree).map(|image| &image.identity).collect();
        all.sort_by_key(|identity| identity.started);
        all.into_iter().map(|it| Member { pid: it.pid, parent: it.parent_pid, image: it.id }).collect()
    }

    /// Gives a gap to the tree's running processes that have had the file mapped.
    pub fn note_users(&mut self, tree: TreeId, file: FileId, gap: Gap) {
        let uses = |image: &&mut Image| {
            image.identity.tree == tree && image.files.get(&file).is_some_and(UsedFile::is_loaded)
        };
        self.running.values_mut().filter(uses).for_each(|image| image.note(gap.clone()));
    }

    /// Folds the tree's images that ended before `time`.
    pub fn expire(&mut self, tree: TreeId, time: u64) {
        self.ended.expire(tree, time);
    }

    /// Closes the books of a tree that the kernel no longer follows, and says how many processes it had.
    pub fn unfollow(&mut self, tree: TreeId) -> u32 {
        self.stop_following(self.in_tree(tree).map(|image| image.identity.id).collect(), Gap::Unfollowed)
    }

    /// The same for some images.
    pub fn stop_following(&mut self, images: HashSet<ImageId>, why: Gap) -> u32 {
        for &id in &images {
            self.note(id, why.clone());
            self.close(id, End::Unfollow, clock::now());
        }
        self.unfollowed.extend(images.iter().map(|&id| (id, clock::now())));
        images.len() as u32
    }

    /// Must be called before the kernel turns on the heap of these processes. Frees have been missed since it was
    /// last on, so the books start again.
    pub fn restart_heaps(&mut self, pids: &HashSet<u32>) {
        for image in self.running.values_mut().filter(|image| pids.contains(&image.identity.pid)) {
            if image.heap_stopped.take().is_some() {
                (image.memory.heap, image.heap_so_far) = (Books::default(), 0);
                image.gaps.retain(|gap| !matches!(gap, Gap::HeapStopped | Gap::OverBudget(_)));
            }
            image.gaps.retain(|gap| *gap != Gap::HeapOffForMemory);
        }
    }

    /// Follows suit once the kernel has given these processes another tree or mode. Returns the pids and images
    /// of those that have changed trees: each is now the holder of the perf events that it needs.
    pub fn reassign(&mut self, pids: &HashSet<u32>, tree: TreeId, heap: HeapMode) -> Vec<(u32, ImageId)> {
        let mut moved = Vec::new();
        let mut left = Vec::new();
        for image in self.running.values_mut().filter(|image| pids.contains(&image.identity.pid)) {
            let was_on = image.identity.heap.is_on();
            if image.identity.tree != tree || (heap.is_on() && !was_on) {
                image.settle_probes();
            }
            self.maps.forget_samples(image.identity.id.0, &set_heap(image, heap));
            for file in image.files_in_use() {
                self.users.add(tree, file, heap.is_on());
                self.users.remove(image.identity.tree, file.id, clock::now());
            }
            if heap.is_on() && !was_on {
                for used in image.files.values_mut().filter(|used| used.is_loaded()) {
                    used.coverage[Part::Heap as usize] =
                        self.users.coverage(tree, used.file.id, Part::Heap).clone();
                }
            }
            let identity = &mut image.identity;
            if identity.tree != tree {
                moved.push((identity.pid, identity.id));
                left.push((
                    std::mem::replace(&mut identity.tree, tree),
                    identity.holder.replace(identity.id),
                ));
                // Until `catch_up`.
                image.caught_up = u64::MAX;
            }
        }
        moved.iter().for_each(|&(_, id)| self.join(tree, Some(id)));
        left.into_iter().for_each(|(tree, holder)| self.leave(tree, holder));
        moved
    }

    /// Notes that the probes are now on the processes that [`Self::reassign`] has changed.
    pub fn catch_up(&mut self, tree: TreeId, gap: Option<Gap>) {
        for image in self.running.values_mut().filter(|image| image.identity.tree == tree) {
            image.caught_up = image.caught_up.min(clock::now());
            gap.iter().for_each(|gap| image.note(gap.clone()));
        }
    }
}

/// Returns the sampled blocks that the kernel can forget.
pub fn set_heap(image: &mut Image, heap: HeapMode) -> Vec<u64> {
    let was = std::mem::replace(&mut image.identity.heap, heap);
    image.heap_so_far |= heap.code();
    if heap.is_on() && !was.is_on() {
        (image.caught_up, image.heap_started) = (u64::MAX, Some(clock::now()));
        image.gaps.retain(|gap| *gap != Gap::HeapStarted);
        image.note(Gap::HeapStarted);
    } else if was.is_on() && !heap.is_on() {
        image.heap_stopped = Some(clock::now());
        image.note(Gap::HeapStopped);
        return image.memory.heap.freeze();
    }
    Vec::new()
}
