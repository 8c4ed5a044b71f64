//! One followed tree, and the probes that it has.

use std::{io, path::PathBuf, sync::Arc};

use hashbrown::HashMap;
use memtrace_core::{
    FileId, HeapMode, ImageId, TreeId,
    file::{FileInfo, MappedFile, Part},
};

use super::{budget::Budget, selector::Selector};
use crate::probe::{Reach, Scope};

/// Which processes a tree began with.
pub enum Root {
    Process(u32),
    Chosen(Selector),
}

/// When a tree's time is up, and what it goes back to then.
#[derive(Clone, Copy)]
pub struct Deadline {
    pub time: u64,
    /// `None` if it was not followed before.
    pub earlier_heap: Option<HeapMode>,
}

/// The probes on one part of one file, in one tree.
pub struct ProbedFile {
    pub scope: Scope,
    /// Every file of the engine's that has these probes.
    pub files: Vec<Arc<MappedFile>>,
    /// From when they have held the whole tree.
    pub since: u64,
}

pub struct Tree {
    pub id: TreeId,
    pub root: Root,
    pub heap: HeapMode,
    pub reach: Reach,
    /// The tree that its processes were taken from, and go back to.
    pub parent: Option<TreeId>,
    /// The user who asked for it, unless that was root.
    pub requester: Option<u32>,
    pub deadline: Option<Deadline>,
    pub budget: Budget,
    /// Whether one of its files [switches stacks](FileInfo::switches_stacks).
    pub switches_stacks: bool,
    /// The libraries of its command's Python environment that hold allocators.
    pub libraries: Vec<PathBuf>,
    /// The recorder's library, if its command was launched with that.
    pub recorder: Option<PathBuf>,
    /// Whether its command was launched without.
    pub could_be_fast: bool,
    /// The files that are to be probed at these times, if they are still open.
    pub postponed: HashMap<FileId, (Arc<MappedFile>, u64)>,
    pub probed: Vec<ProbedFile>,
}

impl Tree {
    /// One with no members yet.
    pub fn new(id: TreeId, root: Root, heap: HeapMode, reach: Reach, requester: Option<u32>) -> Self {
        Self {
            id,
            root,
            heap,
            reach,
            parent: None,
            requester,
            deadline: None,
            budget: Budget::new(),
            switches_stacks: false,
            libraries: Vec::new(),
            recorder: None,
            could_be_fast: false,
            postponed: HashMap::new(),
            probed: Vec::new(),
        }
    }

    pub fn root_pid(&self) -> Option<u32> {
        if let Root::Process(pid) = self.root { Some(pid) } else { None }
    }

    /// Whether each of its processes needs perf events, its own or inherited, to be in the scope of its probes.
    pub fn needs_events(&self) -> bool {
        !self.probed.is_empty() && !matches!(self.reach, Reach::Everywhere)
    }

    /// If the tree has probes on a part of this file already: since when. `info` is the file's.
    pub fn covers(&mut self, file: &Arc<MappedFile>, info: &FileInfo, part: Part) -> Option<u64> {
        let probed = self.probed.iter_mut().find(|probed| probed.scope.set.is_on(info, part))?;
        if probed.files.iter().all(|known| known.id != file.id) {
            probed.files.push(file.clone());
        }
        Some(probed.since)
    }

    /// Brings a running process into every scope. See [`Scope::add`].
    pub fn add_process(&mut self, pid: u32, image: Option<ImageId>) -> io::Result<()> {
        let scopes = self.probed.len();
        self.probed.iter_mut().try_for_each(|probed| probed.scope.add(pid, image, scopes))
    }

    pub fn close_events_of(&mut self, image: ImageId) {
        self.probed.iter_mut().for_each(|probed| probed.scope.close_events_of(image));
    }
}
