//! The perf events that keep one tree's threads in the scope of a set of probes.

use std::{io, os::fd::OwnedFd, sync::Arc};

use hashbrown::HashSet;
use memtrace_core::{ImageId, TreeId};

use super::{Pins, ProbeSet};
use crate::{
    bpf::perf,
    linux::{process, share},
};

/// A thread that starts while we look may have come from one that we had not reached, so we look again. One that
/// comes from a thread that we had reached needs nothing, so a program that never stops starting them is fine.
pub const MAX_PASSES: usize = 8;

/// A set of probes, in one tree.
pub struct Scope {
    /// Each with the image that it was opened for, if it can be closed before the tree ends. Closing one takes the scope
    /// from all that inherited it, so they outlive their threads. Dropped before `set`.
    events: Vec<(Option<ImageId>, OwnedFd)>,
    pub set: Arc<ProbeSet>,
    tree: TreeId,
    reach: Reach,
}

/// How a scope is held.
#[derive(Clone)]
pub enum Reach {
    /// By events on its threads, which their children inherit.
    Inherited,
    /// The same, on a kernel that needs more.
    Pinned(Pins),
    /// By events for the whole machine.
    Everywhere,
}

impl Scope {
    /// It holds no thread yet, unless it reaches everywhere.
    pub fn new(tree: TreeId, reach: Reach, set: Arc<ProbeSet>) -> io::Result<Self> {
        let mut events = Vec::new();
        match &reach {
            Reach::Inherited => {}
            Reach::Pinned(pins) => pins.add(tree, &set),
            Reach::Everywhere => events.extend(set.open_everywhere()?.into_iter().map(|event| (None, event))),
        }
        Ok(Self { events, set, tree, reach })
    }

    pub fn close_events_of(&mut self, image: ImageId) {
        self.events.retain(|(opened_for, _)| *opened_for != Some(image));
    }

    /// Brings every thread of `pid` into scope. Events that are opened for an `image` can be closed before the tree ends.
    /// The tree has `scopes` of these in all.
    pub fn add(&mut self, pid: u32, image: Option<ImageId>, scopes: usize) -> io::Result<()> {
        let mut keep = |opened: io::Result<OwnedFd>| match opened {
            Ok(event) if !share::is_fair_descriptor(&event, || self.events.len() * scopes) => {
                Err(share::exceeded("descriptors"))
            }
            Ok(event) => {
                self.events.push((image, event));
                Ok(())
            }
            // The thread has ended.
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            Err(error) => Err(error),
        };
        match self.reach {
            Reach::Everywhere => return Ok(()),
            Reach::Pinned(_) => each_once(|| process::threads(pid), |tid| keep(perf::open_marker(tid)))?,
            Reach::Inherited => {}
        }
        (0..self.set.steps()).try_for_each(|step| {
            each_once(|| process::threads(pid), |tid| keep(self.set.open_scope(step, tid)))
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

/// Each set waits for the kernel as it goes, so they go together.
pub fn close_all(scopes: impl IntoIterator<Item = Scope>) {
    std::thread::scope(|threads| {
        for scope in scopes {
            let _ = std::thread::Builder::new().spawn_scoped(threads, || drop(scope));
        }
    });
}
