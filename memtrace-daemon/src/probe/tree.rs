//! The perf events that keep one followed tree in the scope of its probes.

use std::{fs::File, io, os::fd::OwnedFd, path::PathBuf, sync::Arc};

use hashbrown::{HashMap, HashSet};

use super::{budget::Budget, choose::Selector, lease::Lease, pins::Pins, set::ProbeSet};
use crate::{
    kernel::perf,
    process::{FileId, HeapMode, ImageId, MappedFile, Part, TreeId, running},
    share,
};

/// A thread that starts while we look may have come from one that we had not reached, so we look again. One that
/// comes from a thread that we had reached needs nothing, so a program that never stops starting them is fine.
pub const MAX_PASSES: usize = 8;

/// The probes of one part of one file, in one tree.
pub struct Scope {
    /// Closing one takes the scope from all that inherited it, so they outlive their threads. Dropped before `set`.
    events: Vec<(Option<ImageId>, OwnedFd)>,
    pub set: Arc<ProbeSet>,
    pub part: Part,
    /// The file as it was when the probes were set, and a descriptor that stays open for as long as they do.
    pub probed: (Arc<MappedFile>, Arc<File>),
    /// The file, under each stamp by which the tree's processes know it.
    pub files: Vec<Arc<MappedFile>>,
    tree: TreeId,
    /// From when it has held the whole tree.
    pub since: u64,
    reach: Reach,
}

/// How a scope is held.
#[derive(Clone)]
pub enum Reach {
    Inherited,
    /// The same, on a kernel that needs more.
    Pinned(Pins),
    Everywhere,
}

impl Scope {
    pub fn new(
        tree: &Tree,
        set: Arc<ProbeSet>,
        probed: (Arc<MappedFile>, Arc<File>),
        part: Part,
    ) -> io::Result<Self> {
        let mut events = Vec::new();
        match &tree.reach {
            Reach::Inherited => {}
            Reach::Pinned(pins) => pins.add(tree.id, &set),
            Reach::Everywhere => events.extend(set.open_everywhere()?.into_iter().map(|event| (None, event))),
        }
        Ok(Self {
            events,
            set,
            part,
            files: vec![probed.0.clone()],
            probed,
            tree: tree.id,
            since: 0,
            reach: tree.reach.clone(),
        })
    }

    /// Whether these probes are on that part of `file`, and still fit its contents.
    pub fn is_on(&self, file: &MappedFile, part: Part) -> bool {
        self.part == part && self.probed.0.shares_inode(file) && self.probed.0.is_unchanged(&self.probed.1)
    }

    /// Whether the file has been overwritten, or is about to be.
    pub fn is_outdated(&self) -> bool {
        let (file, contents) = &self.probed;
        if !file.is_unchanged(contents) {
            return true;
        }
        // A writer may have kept us from it so far.
        let lease = self
            .set
            .lease
            .get()
            .or_else(|| Lease::take(contents).map(|it| self.set.lease.get_or_init(|| it)));
        lease.is_some_and(Lease::is_wanted)
    }

    /// Brings every thread of `pid` into scope. With a `holder`, the events can be closed before the tree ends.
    /// The tree has `others` scopes besides this one.
    pub fn add(&mut self, pid: u32, holder: Option<ImageId>, others: usize) -> io::Result<()> {
        let mut keep = |opened: io::Result<Vec<OwnedFd>>| match opened {
            Ok(events) if !share::is_fair_descriptor(&events[0], || self.events.len() * (others + 1)) => {
                Err(share::exceeded("descriptors"))
            }
            Ok(events) => {
                self.events.extend(events.into_iter().map(|event| (holder, event)));
                Ok(())
            }
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            Err(error) => Err(error),
        };
        match self.reach {
            Reach::Everywhere => return Ok(()),
            Reach::Pinned(_) => {
                each_once(|| running::threads(pid), |tid| keep(perf::open_marker(tid).map(|it| vec![it])))?
            }
            Reach::Inherited => {}
        }
        (0..self.set.steps()).try_for_each(|step| {
            each_once(|| running::threads(pid), |tid| keep(self.set.open_scope(step, tid).map(|it| vec![it])))
        })
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        if let Reach::Pinned(pins) = &self.reach {
            pins.remove(self.tree, &self.set);
        }
    }
}

/// Visits each id in a list that grows meanwhile.
fn each_once<E>(
    mut list: impl FnMut() -> Vec<u32>,
    mut visit: impl FnMut(u32) -> Result<(), E>,
) -> Result<(), E> {
    let mut seen = HashSet::new();
    for _ in 0..MAX_PASSES {
        let before = seen.len();
        list().into_iter().filter(|&id| seen.insert(id)).try_for_each(&mut visit)?;
        if seen.len() == before {
            break;
        }
    }
    Ok(())
}

/// Which processes a tree began with.
pub enum Root {
    Process(u32),
    Chosen(Selector),
}

/// What a tree goes back to when its time is up.
#[derive(Clone, Copy)]
pub enum Before {
    NotFollowed,
    Heap(HeapMode),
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
    pub deadline: Option<(u64, Before)>,
    pub budget: Budget,
    /// Whether one of its files may switch stacks from a signal handler.
    pub preempts: bool,
    /// The libraries of its command's Python environment that hold allocators.
    pub libraries: Vec<PathBuf>,
    /// The files that are to be probed at these times, if they are still open.
    pub postponed: HashMap<FileId, (Arc<MappedFile>, u64)>,
    pub scopes: Vec<Scope>,
}

impl Tree {
    pub fn root_pid(&self) -> Option<u32> {
        if let Root::Process(pid) = self.root { Some(pid) } else { None }
    }

    /// If the tree has probes on this file already, perhaps under another stamp: since when.
    pub fn covers(&mut self, file: &Arc<MappedFile>, part: Part) -> Option<u64> {
        let scope = self.scopes.iter_mut().find(|scope| scope.is_on(file, part))?;
        if scope.files.iter().all(|known| known.id != file.id) {
            scope.files.push(file.clone());
        }
        Some(scope.since)
    }

    /// Brings a running process into every scope.
    pub fn add_process(&mut self, pid: u32, holder: Option<ImageId>) -> io::Result<()> {
        let others = self.scopes.len().saturating_sub(1);
        self.scopes.iter_mut().try_for_each(|scope| scope.add(pid, holder, others))
    }

    pub fn close_events_of(&mut self, holder: ImageId) {
        self.scopes.iter_mut().for_each(|scope| scope.events.retain(|(owner, _)| *owner != Some(holder)));
    }
}

/// Each set waits for the kernel as it goes, so they go together.
pub fn close_all(scopes: impl IntoIterator<Item = Scope>) {
    std::thread::scope(|threads| {
        for scope in scopes {
            let _ = std::thread::Builder::new().spawn_scoped(threads, || drop(scope));
        }
    });
}
