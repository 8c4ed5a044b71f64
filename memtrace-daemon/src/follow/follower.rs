//! What the follower does for each order of a client, and for each request of the engine.

use std::path::PathBuf;

use memtrace_core::{
    HeapMode, SECOND, TreeId,
    effect::{Need, Request},
    process::{Gap, Role},
};

use super::{
    FollowError, Membership, Order, Probing, Selector, TreeList, adopt,
    expecting::{self, Expectations},
    order::MAX_TREES_OF_A_USER,
    probing,
    reassign::Reassignment,
    tree::{Deadline, Root, Tree},
    trees::Trees,
};
use crate::{
    engine::Wait,
    files,
    linux::{clock, process, worker::Stopped},
    probe::{Pins, Reach, close_all},
};

/// How long the ended processes of `--all` or a cgroup are kept.
const CHOSEN_ARE_KEPT: u64 = 3600 * SECOND;

pub struct Settings {
    /// For a tree whose order doesn't say.
    pub heap: HeapMode,
    /// In percent.
    pub max_overhead: Option<f64>,
    /// On a kernel that needs them.
    pub pins: Option<Pins>,
}

pub struct Follower {
    settings: Settings,
    trees: Trees,
    members: Membership,
    probing: Probing,
    expectations: Expectations,
    /// How many seconds have passed.
    ticks: u64,
}

/// Refuses a pid that is not that of a process which `requester` may trace.
fn check_traceable(pid: u32, requester: Option<u32>) -> Result<(), FollowError> {
    match process::of_thread(pid) {
        None => Err(FollowError::NoSuchProcess(pid)),
        Some(process) if process == std::process::id() => Err(FollowError::Ourselves(pid)),
        Some(process) if process != pid => Err(FollowError::Thread(pid, process)),
        Some(_) if !process::has_memory(pid) => Err(FollowError::NoProgram(pid)),
        Some(_) if requester.is_some_and(|user| process::owner(pid) != Some(user)) => {
            Err(FollowError::NotYours(pid))
        }
        Some(_) => Ok(()),
    }
}

impl Follower {
    pub fn new(settings: Settings, members: Membership, probing: Probing, list: TreeList) -> Self {
        Self {
            settings,
            trees: Trees::new(list),
            members,
            probing,
            expectations: Expectations::new(),
            ticks: 0,
        }
    }

    /// Brings the [`TreeList`] up to date. To be called after each piece of work.
    pub fn publish(&self) {
        self.trees.publish();
    }

    pub fn tree_of(&self, pid: u32) -> Option<TreeId> {
        self.members.tree_of(pid)
    }

    fn index_for(&self, pid: u32) -> Option<usize> {
        self.trees.index_of(self.tree_of(pid)?)
    }

    fn reassign_to(&mut self, index: usize) -> Reassignment<'_> {
        Reassignment { members: &self.members, probing: &mut self.probing, tree: &mut self.trees[index] }
    }

    /// Follows `pid` and its descendants, and says for how many processes that has changed anything. `recorder` is the
    /// library that its command will preload, if any.
    pub fn follow(&mut self, pid: u32, order: Order, recorder: Option<PathBuf>) -> Result<u32, FollowError> {
        check_traceable(pid, order.requester)?;
        let role = if order.launching.is_empty() { Role::Program } else { Role::Launcher };
        let present = self.index_for(pid);
        let heap = order.heap.or(present.map(|index| self.trees[index].heap)).unwrap_or(self.settings.heap);
        let until = order.duration.map(|duration| clock::now().saturating_add(duration.as_nanos() as u64));
        if let Some(index) = present {
            if order.requester.is_some_and(|user| heap < self.trees.least_heap(index, user)) {
                return Err(FollowError::NotYours(pid));
            }
            let tree = &mut self.trees[index];
            if role == Role::Program && order.heap.is_none() {
                return Ok(0);
            } else if role == Role::Program
                && order.requester == tree.requester
                && tree.root_pid() == Some(pid)
            {
                let earlier_heap = tree.deadline.map_or(Some(tree.heap), |deadline| deadline.earlier_heap);
                tree.deadline = until.map(|time| Deadline { time, earlier_heap });
                return Ok(self.reassign_to(index).set_heap(heap, None)?);
            }
        }

        let theirs = self.trees.iter().filter(|tree| tree.requester == order.requester);
        if order.requester.is_some() && theirs.count() >= MAX_TREES_OF_A_USER {
            return Err(FollowError::TooMany);
        }
        let parent = present.map(|index| self.trees[index].id);
        let index = self.add_tree(Root::Process(pid), heap, order.requester);
        let tree = &mut self.trees[index];
        tree.parent = parent;
        tree.recorder = recorder;
        tree.could_be_fast = role == Role::Launcher && !order.fast;
        tree.deadline = until.map(|time| Deadline { time, earlier_heap: None });
        // These stay open until the process is adopted, so that they are only read once.
        let mapped = files::mapped_by(&self.members.files, pid).unwrap_or_default();
        let mut mapped_files = mapped.iter().filter_map(|range| range.file.as_ref()?.open.as_ref());
        tree.switches_stacks = mapped_files.any(|file| file.info.switches_stacks);
        let probed = self.expectations.probe(&self.members, &mut self.probing, tree, order.launching);
        let followed = probed.map_err(|error| FollowError::Refused(pid, error)).and_then(|()| match parent {
            Some(parent) => Ok(self.reassign_to(index).take_subtree(parent, pid)?),
            None => adopt::with_descendants(&self.members, &mut self.trees[index], pid, role),
        });
        if followed.is_err() {
            self.remove_tree(index)?;
        } else if let Some(image) = self.members.image_of(pid).filter(|_| order.fast) {
            self.members.engine.call(Wait::AllTrees, move |engine| engine.expect_recorder(image))?;
        }
        followed
    }

    /// Follows whatever `selector` chooses, now and later, and says how many processes it has now.
    pub fn follow_chosen(&mut self, selector: Selector) -> anyhow::Result<u32> {
        let index = self.add_tree(Root::Chosen(selector), self.settings.heap, None);
        self.expectations.probe(&self.members, &mut self.probing, &mut self.trees[index], Vec::new())?;
        self.consider_all()?;
        Ok(self.members.members(self.trees[index].id)?.len() as u32)
    }

    /// Stops following the tree that began with `pid`, and says how many processes it had.
    pub fn unfollow(&mut self, pid: u32, requester: Option<u32>) -> Result<u32, FollowError> {
        let own = self.trees.iter().rposition(|tree| tree.root_pid() == Some(pid));
        let index = own.or(self.index_for(pid)).ok_or(FollowError::NotFollowed(pid))?;
        let tree = &self.trees[index];
        match tree.root_pid() {
            _ if requester.is_some() && requester != tree.requester => Err(FollowError::NotYours(pid)),
            Some(root) if root == pid => Ok(self.remove_tree(index)?),
            Some(root) => Err(FollowError::NotRoot(pid, root)),
            None => Err(FollowError::Chosen(pid)),
        }
    }

    /// Takes every probe off.
    pub fn close(&mut self) {
        close_all(
            self.trees.remove_all().into_iter().flat_map(|tree| tree.probed).map(|probed| probed.scope),
        );
        self.probing.close();
    }

    /// Adds a tree with no members, and returns its index.
    fn add_tree(&mut self, root: Root, heap: HeapMode, requester: Option<u32>) -> usize {
        let id = TreeId(self.members.new_id());
        let reach = match (&root, &self.settings.pins) {
            (Root::Chosen(selector), _) if selector.is_everything() => Reach::Everywhere,
            (_, Some(pins)) => Reach::Pinned(pins.clone()),
            (_, None) => Reach::Inherited,
        };
        self.members.maps.meter(id.0, true);
        self.members.engine.post(move |engine| engine.add_tree(id, requester));
        self.trees.add(Tree::new(id, root, heap, reach, requester))
    }

    /// Ends a tree, and says how many processes it had. They go back to the one that they came from, if that is still there.
    fn remove_tree(&mut self, index: usize) -> Result<u32, Stopped> {
        let id = self.trees[index].id;
        // Membership goes first, since that stops allocations and frees being counted at the same moment.
        let count = match self.trees.parent_of(index) {
            Some(parent) => self.reassign_to(parent).take_all(id)?,
            None => self.members.remove_all(id)?,
        };
        self.members.maps.meter(id.0, false);
        self.members.engine.post(move |engine| engine.remove_tree(id));
        let Tree { probed, parent, .. } = self.trees.remove(index);
        close_all(probed.into_iter().map(|probed| probed.scope));
        parent.map_or(Ok(()), |parent| self.remove_if_empty(parent))?;
        Ok(count)
    }

    /// Ends a tree if it has no processes, and none can come to it.
    fn remove_if_empty(&mut self, tree: TreeId) -> Result<(), Stopped> {
        if let Some(index) = self.trees.index_of(tree).filter(|&index| self.trees[index].root_pid().is_some())
            && self.trees.iter().all(|other| other.parent != Some(tree))
            && self.members.members(tree)?.is_empty()
        {
            self.remove_tree(index)?;
        }
        Ok(())
    }

    /// Does what the engine has found to be needed.
    pub fn handle(&mut self, request: Request) {
        let handled = match request {
            Request::For(tree, need) => {
                self.trees.index_of(tree).map_or(Ok(()), |index| self.meet(index, need))
            }
            Request::Consider(pid) => self.consider(pid),
            Request::Tick => self.tick(),
        };
        if let Err(error) = handled {
            tracing::error!("{error}");
        }
    }

    fn meet(&mut self, index: usize, need: Need) -> Result<(), Stopped> {
        let members = &self.members;
        let tree = &mut self.trees[index];
        let id = tree.id;
        match need {
            Need::Probe(file) => self.probing.probe_new_file(members, tree, file)?,
            Need::Unprobe(files) => probing::take_off_unused(members, tree, files)?,
            Need::ProbeLibraries(image) => {
                expecting::probe_libraries(members, &mut self.probing, tree, image)?
            }
            Need::Attach { image, pid } => adopt::attach(members, tree, pid, image),
            Need::Recover { image, pid } => adopt::recover(members, id, pid, image)?,
            Need::Expel(pid) => self.expel(index, pid)?,
            Need::CloseEvents(image) => self.trees.iter_mut().for_each(|tree| tree.close_events_of(image)),
            Need::Release => self.remove_if_empty(id)?,
        }
        Ok(())
    }

    /// Takes a process out of a tree whose user has no right to it.
    fn expel(&mut self, index: usize, pid: u32) -> Result<(), Stopped> {
        let tree = self.trees[index].id;
        let Some(image) = self.members.image_of(pid).filter(|_| self.tree_of(pid) == Some(tree)) else {
            return Ok(());
        };
        match self.trees.parent_of(index) {
            Some(parent) => self.reassign_to(parent).take_process(pid).map(drop),
            None => self.members.remove(tree, pid, image),
        }
    }

    /// The tree whose selector would take a process that is not followed.
    fn chooser(&self, pid: u32) -> Option<usize> {
        let is_free = pid != std::process::id() && self.tree_of(pid).is_none();
        let chooses =
            |tree: &Tree| matches!(&tree.root, Root::Chosen(selector) if is_free && selector.chooses(pid));
        self.trees.iter().position(chooses).filter(|_| process::has_memory(pid))
    }

    fn consider(&mut self, pid: u32) -> Result<(), Stopped> {
        self.chooser(pid).map_or(Ok(()), |index| adopt::chosen(&self.members, &mut self.trees[index], pid))
    }

    fn consider_all(&mut self) -> Result<(), Stopped> {
        if self.trees.iter().all(|tree| tree.root_pid().is_some()) {
            return Ok(());
        }
        let mut pids = process::all();
        pids.retain(|&pid| self.chooser(pid).is_some());
        // Parents first.
        pids.sort_by_cached_key(|&pid| (std::cmp::Reverse(process::age(pid)), pid));
        pids.into_iter().try_for_each(|pid| self.consider(pid))
    }

    fn tick(&mut self) -> Result<(), Stopped> {
        self.ticks += 1;
        self.probing.make_way_for_writers(&self.members, &mut self.trees)?;
        self.trees.iter_mut().try_for_each(|tree| self.probing.probe_postponed(&self.members, tree))?;
        let is_due = |tree: &Tree| tree.deadline.is_some_and(|deadline| deadline.time <= clock::now());
        while let Some(index) = self.trees.iter().position(is_due) {
            match self.trees[index].deadline.take().and_then(|deadline| deadline.earlier_heap) {
                Some(heap) => self.reassign_to(index).set_heap(heap, None)?,
                None => self.remove_tree(index)?,
            };
        }
        (0..self.trees.len()).try_for_each(|index| self.keep_to_budget(index))?;
        // A process can change its name or its user with no record.
        if self.ticks.is_multiple_of(10) {
            self.consider_all()?;
        }
        if self.ticks.is_multiple_of(60) {
            let expired = clock::now().saturating_sub(CHOSEN_ARE_KEPT);
            for id in self.trees.iter().filter(|tree| tree.root_pid().is_none()).map(|tree| tree.id) {
                self.members.engine.post(move |engine| engine.expire(id, expired));
            }
        }
        Ok(())
    }

    fn keep_to_budget(&mut self, index: usize) -> Result<(), Stopped> {
        let tree = &mut self.trees[index];
        let root_pid = tree.root_pid();
        if let Some(percent) = tree.budget.estimate(&self.members, tree.id)?
            && let Some(cheaper) = tree.budget.judge(
                percent,
                self.settings.max_overhead,
                tree.heap,
                root_pid,
                tree.could_be_fast,
            )
        {
            self.reassign_to(index).set_heap(cheaper, Some(Gap::OverBudget(cheaper)))?;
        }
        Ok(())
    }
}
