//! Starting and stopping the tracing of process trees.
//!
//! Once a process is a member and its threads are in scope, the kernel carries both on to all that it starts.
//! This module only deals with what was there before, and with the few things that break that chain.

use std::{io, path::PathBuf, sync::Arc};

use memtrace_common::maps::{DAEMON_ID_BIT, Process};

use super::{
    inspect::{Finding, inspect},
    set::{ProbeSet, Prober},
    tree::{Scope, Tree, each_once},
};
use crate::{
    clock,
    engine::{EngineHandle, Need},
    kernel::Maps,
    process::{Identity, ImageId, MappedFile, Probing, TreeId, gap::Gap, open_regular, running},
    worker::Stopped,
};

/// Each probed file makes every fork in its tree slower.
const MAX_FILES_PER_TREE: usize = 32;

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
    #[error("can't trace process {0}: {1}")]
    Refused(u32, io::Error),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

pub struct Follower {
    maps: Arc<Maps>,
    engine: EngineHandle,
    /// `None` once it is closed.
    prober: Option<Arc<Prober>>,
    /// Probed before anyone maps them: our own libraries, since nearly every process uses the same libc, and the
    /// program that we launch, with its libraries.
    early_files: Vec<Arc<MappedFile>>,
    trees: Vec<Tree>,
    last_id: u64,
}

impl Follower {
    pub fn new(maps: Arc<Maps>, engine: EngineHandle, prober: Prober) -> Self {
        let ours = running::executable_mappings(std::process::id()).into_iter().map(|mapping| mapping.source);
        let early_files = engine.call(|engine| engine.adopt_files(ours)).unwrap_or_default();
        Self {
            maps,
            engine,
            prober: Some(Arc::new(prober)),
            early_files,
            trees: Vec::new(),
            last_id: DAEMON_ID_BIT,
        }
    }

    /// Has files that are about to be mapped inspected, and probed if need be, before that.
    pub fn expect(&mut self, paths: Vec<PathBuf>) -> Result<(), Stopped> {
        let open = |path: PathBuf| open_regular(&path).map(|handle| running::Source::File(path, handle));
        let sources: Vec<_> = paths.into_iter().filter_map(open).collect();
        self.early_files.extend(self.engine.call(|engine| engine.adopt_files(sources))?);
        Ok(())
    }

    pub fn roots(&self) -> Vec<u32> {
        self.trees.iter().map(|tree| tree.root).collect()
    }

    pub fn tree_size(&self, root: u32) -> Result<usize, Stopped> {
        let tree = self.trees.iter().find(|tree| tree.root == root);
        tree.map_or(Ok(0), |tree| Ok(self.members(tree.id)?.len()))
    }

    /// Follows `pid` and its descendants, and says how many they were. A `launcher` is a child of ours that has
    /// done nothing yet but wait to exec.
    pub fn follow(&mut self, pid: u32, launcher: bool) -> Result<u32, FollowError> {
        match running::process_of(pid) {
            None => return Err(FollowError::NoSuchProcess(pid)),
            Some(process) if process == std::process::id() => return Err(FollowError::Ourselves(pid)),
            Some(process) if process != pid => return Err(FollowError::Thread(pid, process)),
            Some(_) if !running::has_memory(pid) => return Err(FollowError::NoProgram(pid)),
            Some(_) if self.maps.process(pid).is_some() => return Ok(0),
            Some(_) => {}
        }
        let mut tree = Tree { id: TreeId(self.new_id()), root: pid, scopes: Vec::new() };
        for file in self.early_files.clone() {
            if let Some(set) = self.probes_for(&file).map_err(|error| FollowError::Refused(pid, error))? {
                tree.add_scope(Scope::new(set, file), 0);
            }
        }
        if !tree.scopes.is_empty() {
            self.note_scoped(tree.id);
        }
        let followed = self.adopt_all(&mut tree, launcher);
        if followed.is_err() {
            self.remove_members(tree.id)?;
        } else {
            self.trees.push(tree);
        }
        followed
    }

    /// Goes down the tree one generation at a time. A child that is forked after its parent is done needs nothing.
    fn adopt_all(&mut self, tree: &mut Tree, launcher: bool) -> Result<u32, FollowError> {
        let root = tree.root;
        let image = self.adopt(tree, root, None, launcher)?.ok_or(FollowError::NoSuchProcess(root))?;
        let (mut generation, mut count) = (vec![(root, image, clock::now())], 1);
        while !generation.is_empty() && !launcher {
            let children = running::children();
            for (parent, parent_image, done) in std::mem::take(&mut generation) {
                for &child in children.get(&parent).into_iter().flatten() {
                    let member = self.maps.process(child);
                    if child == std::process::id()
                        || member.is_some_and(|it| it.tree != tree.id.0 || it.forked_at > done)
                    {
                        continue;
                    }
                    if let Some(image) = self.adopt(tree, child, Some(parent_image), false)? {
                        generation.push((child, image, clock::now()));
                        count += 1;
                    }
                }
            }
        }
        Ok(count)
    }

    /// Makes a running process a member, if it is not one yet, and probes it. `None` if it has gone.
    fn adopt(
        &mut self,
        tree: &mut Tree,
        pid: u32,
        parent: Option<ImageId>,
        launcher: bool,
    ) -> Result<Option<ImageId>, FollowError> {
        if self.maps.process(pid).is_none() {
            self.add_member(tree.id, pid, parent, launcher)?;
        }
        let Some(image) = self.maps.process(pid).map(|member| ImageId(member.image)) else { return Ok(None) };
        self.describe(pid, image)?;
        tree.scopes
            .iter_mut()
            .try_for_each(|scope| scope.add(pid, None))
            .map_err(|error| FollowError::Refused(pid, error))?;
        if !launcher {
            self.note(pid, image, Gap::AttachedLate);
        }
        Ok(Some(image))
    }

    fn add_member(
        &mut self,
        tree: TreeId,
        pid: u32,
        parent: Option<ImageId>,
        launcher: bool,
    ) -> Result<(), FollowError> {
        let id = self.new_id();
        // The engine must know the image before the kernel sends anything about it.
        self.introduce(Identity::found(ImageId(id), parent, tree, pid), launcher)?;
        let added = self.maps.add_process(
            pid,
            Process {
                image: id,
                books: id,
                space: id,
                forked_at: 0,
                tree: tree.0,
                python: Default::default(),
            },
        );
        // If it exited just before, nothing else would take the entry out, and the pid's next owner would get it.
        if added.is_err() || (!running::has_memory(pid) && self.maps.remove_process(pid)) {
            self.engine.call(move |engine| engine.discard(ImageId(id)))?;
        }
        match added {
            Err(error) if self.maps.process(pid).is_none() => {
                Err(FollowError::Refused(pid, io::Error::other(error)))
            }
            _ => Ok(()),
        }
    }

    fn introduce(&self, identity: Identity, stand_in: bool) -> Result<(), Stopped> {
        self.engine.call(move |engine| engine.introduce(identity, stand_in))
    }

    /// Tells the engine what the process had mapped before the programs were watching.
    fn describe(&self, pid: u32, image: ImageId) -> Result<(), Stopped> {
        let mappings = running::executable_mappings(pid);
        self.engine.call(move |engine| engine.describe(image, mappings))
    }

    /// Notes a gap for `image`, and for the one that the process has moved on to if it has exec'd meanwhile.
    fn note(&self, pid: u32, image: ImageId, gap: Gap) {
        let images = [Some(image), self.maps.process(pid).map(|member| ImageId(member.image))];
        self.engine.post(move |engine| {
            images.into_iter().flatten().for_each(|image| engine.note(image, gap.clone()))
        });
    }

    /// Stops following the tree that began with `pid`, and says how many processes it had.
    pub fn unfollow(&mut self, pid: u32) -> Result<u32, FollowError> {
        let Some(index) = self.trees.iter().position(|tree| tree.root == pid) else {
            let owner = self
                .maps
                .process(pid)
                .and_then(|member| self.trees.iter().find(|tree| tree.id.0 == member.tree));
            return Err(
                owner.map_or(FollowError::NotFollowed(pid), |tree| FollowError::NotRoot(pid, tree.root))
            );
        };
        // Membership goes first, since that stops allocations and frees being counted at the same moment.
        let tree = self.trees.remove(index);
        Ok(self.remove_members(tree.id)?)
    }

    fn remove_members(&self, tree: TreeId) -> Result<u32, Stopped> {
        // A member can fork between our listing and its removal.
        loop {
            let listed = self
                .maps
                .processes()
                .into_iter()
                .filter(|(_, member)| member.tree == tree.0)
                .map(|(pid, _)| pid);
            let pids = listed.chain(self.members(tree)?);
            if pids
                .filter(|&pid| {
                    self.maps.process(pid).is_some_and(|it| it.tree == tree.0)
                        && self.maps.remove_process(pid)
                })
                .count()
                == 0
            {
                return self.engine.call(move |engine| engine.unfollow(tree));
            }
        }
    }

    fn members(&self, tree: TreeId) -> Result<Vec<u32>, Stopped> {
        self.engine.call(move |engine| engine.members(tree))
    }

    /// Takes every probe off.
    pub fn close(&mut self) {
        // Each set waits for the kernel as it goes, so they go together.
        std::thread::scope(|threads| {
            for scope in self.trees.drain(..).flat_map(|tree| tree.scopes) {
                let _ = std::thread::Builder::new().spawn_scoped(threads, || drop(scope));
            }
        });
        self.prober = None;
    }

    /// Does what the engine has found to be needed.
    pub fn meet(&mut self, tree: TreeId, need: Need) {
        let Some(index) = self.trees.iter().position(|known| known.id == tree) else { return };
        let met = match need {
            Need::Probes(file) => self.probe_file(index, file),
            Need::Scope(pid, image) => {
                self.add_to_scopes(index, pid, image);
                Ok(())
            }
            Need::Introduction(pid, image) => {
                self.introduce(Identity::found(image, None, tree, pid), false).and_then(|()| {
                    self.note(pid, image, Gap::LostLifecycle);
                    self.describe(pid, image)
                })
            }
            Need::Close(holder) => {
                self.trees[index].close_events_of(holder);
                Ok(())
            }
            Need::Release => self.members(tree).map(|members| {
                if members.is_empty() {
                    self.trees.remove(index);
                }
            }),
        };
        if let Err(error) = met {
            tracing::error!("{error}");
        }
    }

    fn add_to_scopes(&mut self, tree: usize, pid: u32, image: ImageId) {
        // By now the pid may be somebody else's.
        if self.maps.process(pid).is_none_or(|member| member.tree != self.trees[tree].id.0) {
            return;
        }
        if let Err(error) =
            self.trees[tree].scopes.iter_mut().try_for_each(|scope| scope.add(pid, Some(image)))
        {
            self.note(pid, image, Gap::ProbesRefused(error.to_string()));
        }
    }

    /// Probes the allocator in a file, if it has one, in the whole tree: others are likely to map it too.
    fn probe_file(&mut self, tree: usize, file: Arc<MappedFile>) -> Result<(), Stopped> {
        let id = self.trees[tree].id;
        if !file.awaits_probes(id) {
            return Ok(());
        }
        // A file that has been touched has a new stamp, and the probes that it had.
        if self.trees[tree].covers(&file) {
            return Ok(());
        }
        let scope = self.probes_for(&file).and_then(|set| {
            let Some(set) = set else { return Ok(None) };
            if self.trees[tree].scopes.len() >= MAX_FILES_PER_TREE {
                return Err(io::Error::other(format!("the tree has {MAX_FILES_PER_TREE} other allocators")));
            }
            let mut scope = Scope::new(set, file.clone());
            let is_member = |pid: &u32| self.maps.process(*pid).is_some_and(|member| member.tree == id.0);
            let members = || self.members(id).unwrap_or_default().into_iter().filter(is_member).collect();
            each_once(members, |pid| scope.add(pid, None))?;
            Ok(Some(scope))
        });
        match scope {
            Ok(Some(scope)) => {
                self.trees[tree].add_scope(scope, clock::now());
                self.note_scoped(id);
            }
            Ok(None) => {}
            Err(error) => {
                *file.probing() = Probing::Impossible(format!("its probes could not be set: {error}"))
            }
        }
        Ok(())
    }

    /// The probes on a file: those of another tree, or new ones. If it gets none, the file is marked with the reason.
    fn probes_for(&self, file: &MappedFile) -> io::Result<Option<Arc<ProbeSet>>> {
        let Some(prober) = &self.prober else { return Ok(None) };
        if let Some(scope) = self.trees.iter().flat_map(|tree| &tree.scopes).find(|scope| scope.is_on(file)) {
            return Ok(Some(scope.set.clone()));
        }
        let Some(contents) = file.contents() else {
            *file.probing() = Probing::Needless;
            return Ok(None);
        };
        let Finding { holds, sites, refusal } = inspect(contents, prober.options);
        let _ = file.holds.set(holds);
        *file.probing() = match refusal {
            Some(why) => Probing::Impossible(why.into()),
            None if sites.is_empty() => Probing::Needless,
            None => return Ok(Some(Arc::new(ProbeSet::new(prober, contents, &sites)?))),
        };
        Ok(None)
    }

    fn note_scoped(&self, tree: TreeId) {
        self.engine.post(move |engine| engine.scoped.extend([tree]));
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
