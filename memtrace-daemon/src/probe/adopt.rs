//! Making members of processes that are already running, and letting them go.

use std::io;

use memtrace_common::maps::Process;

use super::{FollowError, Follower, tree::Root};
use crate::{
    clock,
    process::{Identity, ImageId, TreeId, gap::Gap, running},
    worker::Stopped,
};

impl Follower {
    /// Goes down the tree one generation at a time. A child that is forked after its parent is done needs nothing.
    pub(super) fn adopt_all(&mut self, index: usize, root: u32, launcher: bool) -> Result<u32, FollowError> {
        let tree = self.trees[index].id;
        let requester = self.trees[index].requester;
        let image = self.adopt(index, root, None, launcher)?.ok_or(FollowError::NoSuchProcess(root))?;
        let mut generation = vec![(root, image, clock::now())];
        let mut count = 1;
        while !generation.is_empty() && !launcher {
            let children = running::children();
            for (parent, parent_image, done) in std::mem::take(&mut generation) {
                for &child in children.get(&parent).into_iter().flatten() {
                    if child == std::process::id()
                        || self.maps.process(child).is_some_and(|it| it.tree != tree.0 || it.since > done)
                        || requester.is_some_and(|user| running::owner(child) != Some(user))
                    {
                        continue;
                    }
                    if let Some(image) = self.adopt(index, child, Some(parent_image), false)? {
                        generation.push((child, image, clock::now()));
                        count += 1;
                    }
                }
            }
        }
        Ok(count)
    }

    /// Makes a running process a member, if it is not one yet, and probes it. `None` if it has gone.
    pub(super) fn adopt(
        &mut self,
        index: usize,
        pid: u32,
        parent: Option<ImageId>,
        launcher: bool,
    ) -> Result<Option<ImageId>, FollowError> {
        let holder = match self.maps.process(pid) {
            None => self.add_member(index, pid, parent, launcher)?,
            Some(_) => None,
        };
        let Some(image) = self.maps.process(pid).map(|member| ImageId(member.image)) else { return Ok(None) };
        self.describe(pid, image)?;
        self.trees[index].add_process(pid, holder).map_err(|error| FollowError::Refused(pid, error))?;
        if !launcher {
            self.note(pid, image, Gap::AttachedLate);
        }
        Ok(Some(image))
    }

    /// Returns the holder of its events, in a tree that outlives its processes.
    fn add_member(
        &mut self,
        index: usize,
        pid: u32,
        parent: Option<ImageId>,
        launcher: bool,
    ) -> Result<Option<ImageId>, FollowError> {
        let id = self.new_id();
        let tree = &self.trees[index];
        let holder = matches!(tree.root, Root::Chosen(_)).then_some(ImageId(id));
        let heap = tree.heap.code();
        let identity = Identity { holder, ..Identity::found(ImageId(id), parent, tree.id, tree.heap, pid) };
        // The pid may have changed hands since it was checked.
        if tree.requester.is_some_and(|user| identity.owner != Some(user)) {
            return Ok(None);
        }
        // The engine must know the image before the kernel sends anything about it.
        self.introduce(identity, launcher)?;
        let tree = tree.id.0;
        let python = Default::default();
        let process = Process {
            image: id,
            books: id,
            space: id,
            since: clock::now(),
            tree,
            heap,
            heap_so_far: heap,
            python,
        };
        let added = self.maps.add_process(pid, process);
        // If it exited just before, nothing else would take the entry out, and the pid's next owner would get it.
        if added.is_err() || (!running::has_memory(pid) && self.maps.remove_process(pid)) {
            self.engine.call(move |engine| engine.discard(ImageId(id)))?;
        }
        match added {
            Err(error) if self.maps.process(pid).is_none() => {
                Err(FollowError::Refused(pid, io::Error::other(error)))
            }
            added => Ok(holder.filter(|_| added.is_ok())),
        }
    }

    pub(super) fn introduce(&self, identity: Identity, stand_in: bool) -> Result<(), Stopped> {
        self.engine.call(move |engine| engine.introduce(identity, stand_in))
    }

    /// Tells the engine what the process had mapped before the programs were watching.
    pub(super) fn describe(&self, pid: u32, image: ImageId) -> Result<(), Stopped> {
        let mappings = running::executable_mappings(pid);
        self.engine.call(move |engine| engine.describe(image, mappings))
    }

    /// Notes a gap for `image`, and for the one that the process has moved on to if it has exec'd meanwhile.
    pub(super) fn note(&self, pid: u32, image: ImageId, gap: Gap) {
        let images = [Some(image), self.maps.process(pid).map(|member| ImageId(member.image))];
        self.engine.post(move |engine| {
            images.into_iter().flatten().for_each(|image| engine.note(image, gap.clone()))
        });
    }

    /// Gives a process that has no probes those of its tree.
    pub(super) fn add_to_scopes(&mut self, index: usize, pid: u32, image: ImageId) {
        // By now the pid may be somebody else's.
        if self.is_member(pid, self.trees[index].id)
            && let Err(error) = self.trees[index].add_process(pid, Some(image))
        {
            self.note(pid, image, Gap::ProbesRefused(error.to_string()));
        }
    }

    pub(super) fn is_member(&self, pid: u32, tree: TreeId) -> bool {
        self.maps.process(pid).is_some_and(|member| member.tree == tree.0)
    }

    /// The tree's processes as the kernel has them. Its list can skip some while others come and go; the engine's lags.
    pub(super) fn kernel_members(&self, tree: TreeId) -> Result<Vec<u32>, Stopped> {
        let mut pids = self.members(tree)?;
        pids.extend(self.maps.processes().into_iter().map(|(pid, _)| pid));
        pids.sort_unstable();
        pids.dedup();
        pids.retain(|&pid| self.is_member(pid, tree));
        Ok(pids)
    }

    pub(super) fn remove_members(&self, tree: TreeId) -> Result<u32, Stopped> {
        // A member can fork between our listing and its removal.
        while let members @ [_, ..] = &self.kernel_members(tree)?[..] {
            self.maps.unfollow(members);
        }
        self.engine.call(move |engine| engine.unfollow(tree))
    }
}
