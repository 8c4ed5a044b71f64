//! Starting and stopping the tracing of process trees.
//!
//! Once a process is a member and its threads are in scope, the kernel carries both on to all that it starts.
//! The follower only deals with what was there before, and with the few things that break that chain.

use std::{ffi::OsString, io, path::PathBuf, sync::Arc, time::Duration};

use memtrace_common::maps::DAEMON_ID_BIT;

use super::{
    budget::Budget,
    expected::{self, Survey},
    pins::Pins,
    set::Prober,
    tree::{Before, Reach, Root, Tree, close_all},
};
use crate::{
    clock,
    engine::{EngineHandle, Need, Request},
    kernel::Maps,
    process::{HeapMode, Identity, MappedFile, TreeId, gap::Gap, running},
    worker::Stopped,
};

/// Each tree takes descriptors and a place in the kernel's maps.
const MAX_TREES_OF_A_USER: usize = 64;

/// How long the ended processes of `--all` or a cgroup are kept.
const CHOSEN_ARE_KEPT: u64 = 3600 * clock::SECOND;

#[derive(Debug, thiserror::Error)]
pub enum FollowError {
    #[error("there is no process {0}. Check the pid with ps")]
    NoSuchProcess(u32),
    #[error("{0} is a thread of process {1}. Follow {1} instead")]
    Thread(u32, u32),
    #[error("process {0} runs no program: it is a kernel thread, or has exited")]
    NoProgram(u32),
    #[error("process {0} is memtraced itself")]
    Ourselves(u32),
    #[error("process {0} is not followed. `memtracectl status` lists those that are")]
    NotFollowed(u32),
    #[error("process {0} is followed as part of the tree of {1}. Unfollow {1} instead")]
    NotRoot(u32, u32),
    #[error("process {0} is followed because of --all or --follow-cgroup. Restart memtraced to change that")]
    Chosen(u32),
    #[error(
        "only root may do that to process {0}: it is another user's, has more rights than you, or is followed for somebody else"
    )]
    NotYours(u32),
    #[error(
        "you are following {MAX_TREES_OF_A_USER} trees, which is the most for one user. Unfollow one first"
    )]
    TooMany,
    #[error("can't trace process {0}: {1}")]
    Refused(u32, io::Error),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

/// How a tree is to be followed.
#[derive(Default)]
pub struct Order {
    pub heap: Option<HeapMode>,
    pub duration: Option<Duration>,
    /// The command, if the process has done nothing yet but wait to exec it.
    pub launching: Vec<OsString>,
    /// The user who asks, unless that is root.
    pub requester: Option<u32>,
}

pub struct Settings {
    /// For a tree whose order doesn't say.
    pub heap: HeapMode,
    /// In percent.
    pub max_overhead: Option<f64>,
    /// On a kernel that needs them.
    pub pins: Option<Pins>,
}

pub struct Follower {
    pub(super) maps: Arc<Maps>,
    pub(super) engine: EngineHandle,
    pub(super) settings: Settings,
    /// `None` once it is closed.
    pub(super) prober: Option<Arc<Prober>>,
    /// Our own libraries, since nearly every process uses the same libc.
    pub(super) common_files: Vec<PathBuf>,
    survey: Survey,
    pub(super) trees: Vec<Tree>,
    /// The files whose probes were taken off for a writer, and when.
    pub(super) yielded: Vec<(Arc<MappedFile>, u64)>,
    last_id: u64,
    ticks: u64,
}

impl Follower {
    pub fn new(maps: Arc<Maps>, engine: EngineHandle, prober: Prober, settings: Settings) -> Self {
        let ours = running::executable_mappings(std::process::id()).into_iter().map(|mapping| mapping.source);
        let common_files = ours.filter_map(|source| match source {
            running::Source::File(path, _) if path.to_string_lossy().contains("/libc") => Some(path),
            _ => None,
        });
        let common_files = common_files.collect();
        let prober = Some(Arc::new(prober));
        let trees = Vec::new();
        Self {
            maps,
            engine,
            settings,
            prober,
            common_files,
            survey: Survey::default(),
            trees,
            yielded: Vec::new(),
            last_id: DAEMON_ID_BIT,
            ticks: 0,
        }
    }

    pub(super) fn index_of(&self, tree: TreeId) -> Option<usize> {
        self.trees.iter().position(|known| known.id == tree)
    }

    fn tree_of(&self, pid: u32) -> Option<usize> {
        self.index_of(TreeId(self.maps.process(pid)?.tree))
    }

    pub fn tree_id(&self, pid: u32) -> Option<TreeId> {
        self.tree_of(pid).map(|index| self.trees[index].id)
    }

    /// The mode of the nearest tree, from `index` outwards, that is not `user`'s. The user can't go below it.
    fn least_heap(&self, index: usize, user: u32) -> HeapMode {
        std::iter::successors(Some(&self.trees[index]), |tree| {
            Some(&self.trees[self.index_of(tree.parent?)?])
        })
        .find(|tree| tree.requester != Some(user))
        .map_or(HeapMode::Off, |tree| tree.heap)
    }

    pub fn tree_size(&self, root: u32) -> Result<usize, Stopped> {
        let tree = self.trees.iter().find(|tree| tree.root_pid() == Some(root));
        tree.map_or(Ok(0), |tree| Ok(self.members(tree.id)?.len()))
    }

    /// Follows `pid` and its descendants, and says for how many processes that has changed anything.
    pub fn follow(&mut self, pid: u32, order: Order) -> Result<u32, FollowError> {
        match running::process_of(pid) {
            None => return Err(FollowError::NoSuchProcess(pid)),
            Some(process) if process == std::process::id() => return Err(FollowError::Ourselves(pid)),
            Some(process) if process != pid => return Err(FollowError::Thread(pid, process)),
            Some(_) if !running::has_memory(pid) => return Err(FollowError::NoProgram(pid)),
            Some(_) if order.requester.is_some_and(|user| running::owner(pid) != Some(user)) => {
                return Err(FollowError::NotYours(pid));
            }
            Some(_) => {}
        }
        let launcher = !order.launching.is_empty();
        let present = self.tree_of(pid);
        let deadline =
            |before| order.duration.map(|it| (clock::now().saturating_add(it.as_nanos() as u64), before));
        let was = present.map(|index| self.trees[index].heap);
        let heap = order.heap.or(was).unwrap_or(self.settings.heap);
        if let Some(index) = present {
            let least = order.requester.map_or(HeapMode::Off, |user| self.least_heap(index, user));
            let tree = &mut self.trees[index];
            let may_change = order.requester == tree.requester;
            if heap < least {
                return Err(FollowError::NotYours(pid));
            } else if order.heap.is_none() && !launcher {
                return Ok(0);
            } else if may_change && tree.root_pid() == Some(pid) && !launcher {
                tree.deadline = deadline(tree.deadline.map_or(Before::Heap(tree.heap), |(_, before)| before));
                return Ok(self.set_heap(index, heap, None)?);
            }
        }

        let theirs = self.trees.iter().filter(|tree| tree.requester == order.requester);
        if order.requester.is_some() && theirs.count() >= MAX_TREES_OF_A_USER {
            return Err(FollowError::TooMany);
        }
        let expected = expected::files(pid, &order.launching, heap.is_on(), &mut self.survey);
        let index = self.plant(Root::Process(pid), heap, order.requester);
        let paths = [&expected.linked[..], &expected.environment].concat();
        self.trees[index].libraries = expected.environment;
        (self.trees[index].parent, self.trees[index].deadline) =
            (present.map(|parent| self.trees[parent].id), deadline(Before::NotFollowed));
        let followed = self
            .probe_expected(index, &paths)
            .map_err(|error| FollowError::Refused(pid, error))
            .and_then(|()| match present {
                Some(parent) => Ok(self.split_off(parent, index, pid)?),
                None => self.adopt_all(index, pid, launcher),
            });
        if followed.is_err() {
            self.dissolve(index)?;
        }
        followed
    }

    /// Adds a tree with no members, and returns its index.
    pub(super) fn plant(&mut self, root: Root, heap: HeapMode, requester: Option<u32>) -> usize {
        let id = TreeId(self.new_id());
        let reach = match (&root, &self.settings.pins) {
            (Root::Chosen(selector), _) if selector.is_everything() => Reach::Everywhere,
            (_, Some(pins)) => Reach::Pinned(pins.clone()),
            (_, None) => Reach::Inherited,
        };
        self.maps.meter(id.0, true);
        self.engine.post(move |engine| engine.tree(id).requester = requester);
        self.trees.push(Tree {
            id,
            root,
            heap,
            reach,
            parent: None,
            requester,
            deadline: None,
            budget: Budget::new(),
            preempts: false,
            libraries: Vec::new(),
            postponed: Default::default(),
            scopes: Vec::new(),
        });
        self.trees.len() - 1
    }

    /// Stops following the tree that began with `pid`, and says how many processes it had.
    pub fn unfollow(&mut self, pid: u32, requester: Option<u32>) -> Result<u32, FollowError> {
        let may_see = |index: &usize| requester.is_none() || requester == self.trees[*index].requester;
        let own = self.trees.iter().rposition(|tree| tree.root_pid() == Some(pid));
        match (own, own.or(self.tree_of(pid))) {
            (_, None) => Err(FollowError::NotFollowed(pid)),
            (_, Some(index)) if !may_see(&index) => Err(FollowError::NotYours(pid)),
            (Some(index), _) => Ok(self.dissolve(index)?),
            (None, Some(index)) => Err(self.trees[index]
                .root_pid()
                .map_or(FollowError::Chosen(pid), |root| FollowError::NotRoot(pid, root))),
        }
    }

    /// Ends a tree. Its processes go back to the one that they came from, if that is still there.
    pub(super) fn dissolve(&mut self, index: usize) -> Result<u32, Stopped> {
        let id = self.trees[index].id;
        let parent = self.trees[index].parent;
        // Membership goes first, since that stops allocations and frees being counted at the same moment.
        let count = match parent.and_then(|parent| self.index_of(parent)) {
            Some(parent) => self.take_back(parent, id)?,
            None => self.remove_members(id)?,
        };
        self.maps.meter(id.0, false);
        self.engine.post(move |engine| engine.forget_tree(id));
        self.trees.iter_mut().filter(|tree| tree.parent == Some(id)).for_each(|tree| tree.parent = parent);
        close_all(self.trees.remove(index).scopes);
        parent.map_or(Ok(()), |parent| self.release(parent))?;
        Ok(count)
    }

    /// Ends a tree if it has no processes, and none can come to it.
    fn release(&mut self, tree: TreeId) -> Result<(), Stopped> {
        if let Some(index) = self.index_of(tree).filter(|&index| self.trees[index].root_pid().is_some())
            && self.trees.iter().all(|other| other.parent != Some(tree))
            && self.members(tree)?.is_empty()
        {
            self.dissolve(index)?;
        }
        Ok(())
    }

    pub(super) fn members(&self, tree: TreeId) -> Result<Vec<u32>, Stopped> {
        self.engine.call(move |engine| engine.members(tree))
    }

    /// Takes every probe off.
    pub fn close(&mut self) {
        close_all(self.trees.drain(..).flat_map(|tree| tree.scopes));
        self.prober = None;
    }

    /// Does what the engine has found to be needed.
    pub fn meet(&mut self, request: Request) {
        let met = match request {
            Request::For(tree, need) => {
                self.index_of(tree).map_or(Ok(()), |index| self.meet_need(index, need))
            }
            Request::Consider(pid) => self.consider(pid),
            Request::Tick => self.tick(),
        };
        if let Err(error) = met {
            tracing::error!("{error}");
        }
    }

    fn meet_need(&mut self, index: usize, need: Need) -> Result<(), Stopped> {
        let tree = self.trees[index].id;
        match need {
            Need::Probes(file) => self.probe_new_file(index, file)?,
            Need::Unprobe(files) => self.unprobe(index, files)?,
            Need::Libraries(image) => self.probe_libraries(index, image)?,
            Need::Scope(pid, image) => self.add_to_scopes(index, pid, image),
            Need::Introduction(pid, image) => {
                let heap = self.maps.process(pid).map_or(HeapMode::Off, |it| HeapMode::from_code(it.heap));
                self.introduce(Identity::found(image, None, tree, heap, pid), false)?;
                self.note(pid, image, Gap::LostLifecycle);
                self.describe(pid, image)?;
            }
            Need::Expulsion(pid) => self.expel(index, pid)?,
            Need::Close(holder) => self.trees.iter_mut().for_each(|tree| tree.close_events_of(holder)),
            Need::Release => self.release(tree)?,
        }
        Ok(())
    }

    fn tick(&mut self) -> Result<(), Stopped> {
        self.ticks += 1;
        self.make_way_for_writers()?;
        (0..self.trees.len()).try_for_each(|index| self.probe_postponed(index))?;
        let is_due = |tree: &Tree| tree.deadline.is_some_and(|(time, _)| time <= clock::now());
        while let Some(index) = self.trees.iter().position(is_due) {
            match self.trees[index].deadline.take() {
                Some((_, Before::Heap(heap))) => self.set_heap(index, heap, None)?,
                _ => self.dissolve(index)?,
            };
        }
        (0..self.trees.len()).try_for_each(|index| self.review_budget(index))?;
        // A process can change its name or its user with no record.
        if self.ticks.is_multiple_of(10) {
            self.choose_all()?;
        }
        if self.ticks.is_multiple_of(60) {
            for id in self.trees.iter().filter(|tree| tree.root_pid().is_none()).map(|tree| tree.id) {
                self.engine
                    .post(move |engine| engine.expire(id, clock::now().saturating_sub(CHOSEN_ARE_KEPT)));
            }
        }
        Ok(())
    }

    pub(super) fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
