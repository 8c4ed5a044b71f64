//! The perf events that keep one followed tree in the scope of its probes.

use std::{io, os::fd::OwnedFd, sync::Arc};

use hashbrown::HashSet;

use super::set::ProbeSet;
use crate::process::{ImageId, MappedFile, Probing, TreeId, running};

/// A thread that starts while we look may have come from one that we had not reached, so we look again. One that
/// comes from a thread that we had reached needs nothing, so a program that never stops starting them is fine.
const MAX_PASSES: usize = 8;

/// One file's probes, in one tree.
pub struct Scope {
    /// Closing one takes the scope from all that inherited it, so they outlive their threads. Dropped before `set`.
    events: Vec<(Option<ImageId>, OwnedFd)>,
    pub set: Arc<ProbeSet>,
    pub file: Arc<MappedFile>,
    since: u64,
}

impl Scope {
    pub fn new(set: Arc<ProbeSet>, file: Arc<MappedFile>) -> Self {
        Self { events: Vec::new(), set, file, since: 0 }
    }

    /// Whether these probes are on `file`, and still fit its contents.
    pub fn is_on(&self, file: &MappedFile) -> bool {
        self.file.shares_inode(file) && self.file.contents().is_some()
    }

    /// Brings every thread of `pid` into scope. With a `holder`, the events can be closed before the tree ends.
    pub fn add(&mut self, pid: u32, holder: Option<ImageId>) -> io::Result<()> {
        for step in 0..self.set.steps() {
            each_once(
                || running::threads(pid),
                |tid| match self.set.open_scope(step, tid) {
                    Ok(event) => {
                        self.events.push((holder, event));
                        Ok(())
                    }
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
                    Err(error) => Err(error),
                },
            )?;
        }
        Ok(())
    }
}

/// Visits each id in a list that grows meanwhile.
pub fn each_once<E>(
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

pub struct Tree {
    pub id: TreeId,
    pub root: u32,
    pub scopes: Vec<Scope>,
}

impl Tree {
    /// Adds a scope that has held the whole tree from the time `since`.
    pub fn add_scope(&mut self, scope: Scope, since: u64) {
        self.mark(&scope.file, since);
        self.scopes.push(Scope { since, ..scope });
    }

    fn mark(&self, file: &MappedFile, since: u64) {
        match &mut *file.probing() {
            Probing::Since(trees) => drop(trees.insert(self.id, since)),
            other => *other = Probing::Since([(self.id, since)].into_iter().collect()),
        }
    }

    /// Whether the tree has probes on this file already, under another stamp. If so, the file is marked.
    pub fn covers(&self, file: &MappedFile) -> bool {
        let scope = self.scopes.iter().find(|scope| scope.is_on(file));
        scope.inspect(|scope| self.mark(file, scope.since)).is_some()
    }

    pub fn close_events_of(&mut self, holder: ImageId) {
        self.scopes.iter_mut().for_each(|scope| scope.events.retain(|(owner, _)| *owner != Some(holder)));
    }
}
