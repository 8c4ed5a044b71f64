//! What can be read from the engine.

use std::sync::Arc;

use super::Engine;
use crate::{
    ImageId, SECOND, TreeId,
    effect::LookUp,
    file::MappedFile,
    process::{Capture, Folded, Gap, Identity, Totals},
};

/// Books that have waited this long for a file are too old to pass for those of the moment.
const NOTICEABLE_WAIT: u64 = SECOND / 2;

/// Whose books are wanted.
#[derive(Clone, Debug, Default)]
pub struct Query {
    /// The processes; empty for all.
    pub pids: Vec<u32>,
    /// Only the processes that this user may see without being root.
    pub viewer: Option<u32>,
}

impl Query {
    pub(super) fn wants(&self, identity: &Identity) -> bool {
        (self.pids.is_empty() || self.pids.contains(&identity.pid))
            && self.viewer.is_none_or(|viewer| identity.owner == Some(viewer))
    }
}

/// A running process of a tree.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// Its pid.
    pub pid: u32,
    /// That of the process that forked it.
    pub parent_pid: u32,
    /// What it is running.
    pub image: ImageId,
}

/// The engine's part of the daemon's status.
#[derive(Clone, Copy, Debug)]
pub struct Counts {
    /// The running images that snapshots show.
    pub running_processes: u64,
    /// The ended images that are kept.
    pub ended_processes: u64,
    /// The ended images that are no longer kept.
    pub folded_processes: u64,
    /// The records that have been booked, apart from those that only prepare for another.
    pub events: u64,
    /// The events that were dropped or skipped, or belonged to no known image.
    pub lost_events: u64,
    /// The stacks that the kernel has copied out, because it could not walk them.
    pub copied_stacks: u64,
    /// The distinct stacks that are kept.
    pub stacks: u64,
    /// The live blocks of all running images.
    pub live_blocks: u64,
    /// The steps that were taken to stay within `--max-memory`.
    pub reliefs: u64,
}

impl Engine {
    /// A copy of the books as they are now.
    pub fn capture(&self, query: &Query) -> Capture {
        let processes = &self.processes;
        let ended = processes.ended.iter().filter(|summary| query.wants(&summary.identity)).cloned();
        let running = processes.visible().filter(|image| query.wants(&image.identity));
        let running = running.map(|image| {
            let mut summary = image.summary(processes.losses.of(image.identity.id), self.now);
            if self
                .parking
                .waits_since(image.identity.id)
                .is_some_and(|since| since + NOTICEABLE_WAIT <= self.now)
            {
                summary.add_gap(Gap::WaitingForFile);
            }
            Arc::new(summary)
        });
        let is_whole = query.pids.is_empty() && query.viewer.is_none();
        Capture {
            time: self.now,
            lost_events: processes.losses.total(),
            images: ended.chain(running).collect(),
            folded: if is_whole { processes.ended.folded.clone() } else { Folded::default() },
        }
    }

    /// The totals of every running process.
    pub fn totals(&self) -> Vec<Totals> {
        self.processes
            .visible()
            .map(|image| image.totals(self.processes.losses.of(image.identity.id)))
            .collect()
    }

    /// What to look up in `/proc` so that a capture is up to date.
    pub fn look_ups(&self, query: &Query) -> Vec<LookUp> {
        let wanted =
            self.processes.running.values().map(|image| &image.identity).filter(|it| query.wants(it));
        wanted.map(|identity| LookUp { image: identity.id, pid: identity.pid, with_details: true }).collect()
    }

    /// The figures for the daemon's status.
    pub fn counts(&self) -> Counts {
        let processes = &self.processes;
        Counts {
            running_processes: processes.visible().count() as u64,
            ended_processes: processes.ended.count() as u64,
            folded_processes: processes.ended.folded.images,
            events: self.tally.events,
            lost_events: processes.losses.total(),
            copied_stacks: self.tally.copied_stacks,
            stacks: self.unwinder.stacks.count() as u64,
            live_blocks: processes.running.values().map(|image| image.memory.live_blocks()).sum(),
            reliefs: self.upkeep.pressure.steps,
        }
    }

    /// The tree's running processes, oldest first.
    pub fn members(&self, tree: TreeId) -> Vec<Member> {
        let all = self.processes.running.values().map(|image| &image.identity);
        let mut members: Vec<_> = all.filter(|identity| identity.tree == tree).collect();
        members.sort_by_key(|identity| identity.started);
        members
            .into_iter()
            .map(|it| Member { pid: it.pid, parent_pid: it.parent_pid, image: it.id })
            .collect()
    }

    /// How many running processes the tree has.
    pub fn tree_size(&self, tree: TreeId) -> usize {
        self.processes.trees.size(tree)
    }

    /// The tree of a running image.
    pub fn tree_of(&self, image: ImageId) -> Option<TreeId> {
        self.processes.running.get(&image).map(|image| image.identity.tree)
    }

    /// The files that the tree's running processes have mapped, or are expected to.
    pub fn files_in(&self, tree: TreeId) -> impl Iterator<Item = &Arc<MappedFile>> {
        self.files.users.in_tree(tree)
    }

    /// The files that have no user in some tree, and will soon be closed or lose probes. One can come up several times.
    pub fn idle_files(&self) -> impl Iterator<Item = &Arc<MappedFile>> {
        self.files.users.idle()
    }

    /// Whether any image waits for an answer.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.parking.is_empty()
    }

    /// The moment from which on some records of `tree`, or of any tree, are parked and not in the books yet.
    pub fn parked_since(&self, tree: Option<TreeId>) -> Option<u64> {
        self.parking.incomplete_from(tree)
    }

    /// About how much memory the parked records take.
    pub fn parked_weight(&self) -> usize {
        self.parking.weight()
    }
}
