//! Which processes are in which tree. The kernel's map has that at once, and the engine's books a moment later.

use std::{cell::Cell, io, sync::Arc};

use hashbrown::HashMap;
use memtrace_common::maps::{DAEMON_ID_BIT, Process};
use memtrace_core::{
    ImageId, TreeId,
    engine::Member,
    heap_mode,
    process::{Gap, Identity, Role},
};

use super::FollowError;
use crate::{
    bpf::Maps,
    engine::{EngineHandle, Wait},
    files::{self, OpenFiles},
    linux::{clock, process, worker::Stopped},
};

/// Only a chain of processes that each start the next and end takes [`Membership::visit_all`] more than two or three.
const MAX_PASSES: usize = 32;

/// Keeps the kernel and the engine in step about each tree's members.
pub struct Membership {
    pub(super) maps: Arc<Maps>,
    pub(super) engine: EngineHandle,
    pub(super) files: OpenFiles,
    last_id: Cell<u64>,
}

impl Membership {
    pub fn new(maps: Arc<Maps>, engine: EngineHandle, files: OpenFiles) -> Self {
        Self { maps, engine, files, last_id: DAEMON_ID_BIT.into() }
    }

    /// An id for a tree or an image, which the kernel will never give out.
    pub(super) fn new_id(&self) -> u64 {
        self.last_id.update(|id| id + 1);
        self.last_id.get()
    }

    pub(super) fn tree_of(&self, pid: u32) -> Option<TreeId> {
        self.maps.process(pid).map(|member| TreeId(member.tree))
    }

    pub(super) fn image_of(&self, pid: u32) -> Option<ImageId> {
        self.maps.process(pid).map(|member| ImageId(member.image))
    }

    /// The tree's processes as the engine has them, oldest first.
    pub(super) fn members(&self, tree: TreeId) -> Result<Vec<Member>, Stopped> {
        self.engine.call(Wait::Tree(tree), move |engine| engine.members(tree))
    }

    /// The tree's pids as the kernel has them. Its list can skip some while others come and go, so the engine's fills in.
    pub(super) fn pids(&self, tree: TreeId) -> Result<Vec<u32>, Stopped> {
        let mut pids: Vec<_> = self.members(tree)?.iter().map(|member| member.pid).collect();
        pids.extend(self.maps.processes().into_iter().map(|(pid, _)| pid));
        pids.sort_unstable();
        pids.dedup();
        pids.retain(|&pid| self.tree_of(pid) == Some(tree));
        Ok(pids)
    }

    /// Has the kernel follow a running process. Says whether it does so as this image: the process may have ended, or
    /// become a member by a fork meanwhile.
    pub(super) fn add(&self, identity: Identity, role: Role) -> Result<bool, FollowError> {
        let Identity { id, pid, tree, .. } = identity;
        let heap = heap_mode::encode(identity.heap);
        // The engine must know the image before the kernel sends anything about it.
        self.open_books(identity, role)?;
        let entry = Process {
            image: id.0,
            books: id.0,
            space: id.0,
            since: clock::now(),
            tree: tree.0,
            heap,
            heap_so_far: heap,
            python: Default::default(),
            mark_offset: 0,
        };
        let added = self.maps.add_process(pid, entry);
        // If it exited just before, nothing else would take the entry out, and the pid's next owner would get it.
        if added.is_err() || (!process::has_memory(pid) && self.maps.remove_process(pid)) {
            self.engine.call(Wait::Nothing, move |engine| engine.discard(id))?;
        }
        match added {
            Err(error) if self.maps.process(pid).is_none() => {
                Err(FollowError::Refused(pid, io::Error::other(error)))
            }
            added => Ok(added.is_ok()),
        }
    }

    pub(super) fn open_books(&self, identity: Identity, role: Role) -> Result<(), Stopped> {
        self.engine.call(Wait::Nothing, move |engine| engine.add_process(identity, role))
    }

    /// Tells the engine what a process had mapped before the eBPF programs were watching.
    pub(super) fn report_mappings(&self, tree: TreeId, pid: u32, image: ImageId) -> Result<(), Stopped> {
        let Some(ranges) = files::mapped_by(&self.files, pid) else {
            if process::has_memory(pid) {
                self.add_gap(pid, image, Gap::MappingMissed);
            }
            return Ok(());
        };
        self.engine.call_with_files(move |engine, descriptors| {
            let found = descriptors.keep_mapped(engine, tree, ranges);
            engine.add_found_mappings(image, found);
        })
    }

    /// Gives a gap to `image`, and to the one that the process has moved on to if it has exec'd meanwhile.
    pub(super) fn add_gap(&self, pid: u32, image: ImageId, gap: Gap) {
        let images = [Some(image), self.image_of(pid)].into_iter().flatten();
        self.engine.post(move |engine| images.for_each(|image| engine.add_gap(image, gap.clone())));
    }

    /// Stops following all of a tree's processes, and says how many it had.
    pub(super) fn remove_all(&self, tree: TreeId) -> Result<u32, Stopped> {
        // A member can fork between our listing and its removal.
        while let pids @ [_, ..] = &self.pids(tree)?[..] {
            self.maps.unfollow(pids);
        }
        self.engine.call(Wait::Tree(tree), move |engine| engine.unfollow(tree))
    }

    /// The same for one process.
    pub(super) fn remove(&self, tree: TreeId, pid: u32, image: ImageId) -> Result<(), Stopped> {
        self.maps.unfollow(&[pid]);
        self.engine.call(Wait::Tree(tree), move |engine| engine.stop_following(image, Gap::Unfollowed))
    }

    /// Calls `give_probes` for each member that is `wanted`, and for each that comes from one of those, until all that
    /// are new must have inherited the probes.
    pub(super) fn visit_all(
        &self,
        tree: TreeId,
        wanted: impl Fn(&Member) -> bool,
        mut give_probes: impl FnMut(&Member) -> io::Result<()>,
    ) -> io::Result<()> {
        // By pid, the time from which its children inherit.
        let mut done = HashMap::new();
        let mut last_listing = 0;
        for pass in 0..=MAX_PASSES {
            let mut is_settled = true;
            let listed = std::mem::replace(&mut last_listing, clock::now());
            for member in self.members(tree).map_err(io::Error::other)? {
                let parent_done = done.get(&member.parent_pid).copied();
                if done.contains_key(&member.pid) || (parent_done.is_none() && !wanted(&member)) {
                    continue;
                }
                let forked = self.maps.process(member.pid).filter(|it| it.tree == tree.0).map(|it| it.since);
                // One that has gone may have left a child. It was forked after the last pass had listed the tree.
                let has_inherited = parent_done.is_some_and(|done| done < forked.unwrap_or(listed));
                is_settled &= has_inherited;
                // A fork that was under way may not have inherited, so this is done for all.
                if forked.is_some() {
                    give_probes(&member)?;
                }
                if pass == MAX_PASSES && !has_inherited {
                    self.add_gap(member.pid, member.image, Gap::OutranProbes);
                }
                done.insert(member.pid, if has_inherited { 0 } else { clock::now() });
            }
            if is_settled {
                break;
            }
        }
        Ok(())
    }
}
