//! Keeping processes in scope on kernels before 6.12.
//!
//! Those swap equal sets of inherited events between related tasks, after which the exit of one takes the other's
//! scope. So a real-time thread gives each new task events of its own, within microseconds. If a relative exits
//! even sooner, the task gets a gap.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use aya::maps::{MapData, RingBuf};
use hashbrown::HashMap;
use memtrace_common::record::{Task, kind};
use memtrace_core::{ImageId, TreeId};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::set::ProbeSet;
use crate::{
    bpf::run_before_other_threads,
    linux::{clock, health::Health, share},
};

/// Later than any time, for a task whose events could not be opened.
const NEVER: u64 = u64::MAX;

struct Pinned {
    image: ImageId,
    tree: TreeId,
    /// When it got its events, or [`NEVER`].
    since: u64,
    /// The tasks that can swap with each other have the same. It is the id of the one that the others came from.
    family: u32,
    /// Each is dropped before its set.
    events: Vec<(Vec<OwnedFd>, Arc<ProbeSet>)>,
}

#[derive(Default)]
struct State {
    sets: HashMap<TreeId, Vec<Arc<ProbeSet>>>,
    /// By thread id.
    tasks: HashMap<u32, Pinned>,
    /// The latest `since`.
    latest: u64,
}

#[derive(Clone, Default)]
pub struct Pins(Arc<Mutex<State>>);

impl Pins {
    /// `report` gets each image that may have lost its probes for a moment.
    pub fn start(
        mut ring: RingBuf<MapData>,
        report: impl Fn(ImageId) + Send + 'static,
        health: &Health,
    ) -> io::Result<Self> {
        let pins = Self::default();
        let shared = pins.clone();
        health.spawn("pin", move || {
            run_before_other_threads();
            loop {
                while let Some(record) = ring.next() {
                    let exposed = shared.state().apply(&bytemuck::pod_read_unaligned(&record));
                    exposed.into_iter().for_each(&report);
                }
                // SAFETY: the ring outlives the call.
                let descriptor = unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) };
                let _ = poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], PollTimeout::NONE);
            }
        })?;
        Ok(pins)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// From now on, the tree's new tasks are pinned to `set`.
    pub fn add(&self, tree: TreeId, set: &Arc<ProbeSet>) {
        self.state().sets.entry(tree).or_default().push(set.clone());
    }

    pub fn remove(&self, tree: TreeId, set: &Arc<ProbeSet>) {
        let mut state = self.state();
        state.sets.entry(tree).or_default().retain(|other| !Arc::ptr_eq(other, set));
        state.sets.retain(|_, sets| !sets.is_empty());
        if state.sets.values().flatten().any(|other| Arc::ptr_eq(other, set)) {
            return;
        }
        let of_set =
            |task: &mut Pinned| Vec::from_iter(task.events.extract_if(.., |it| Arc::ptr_eq(&it.1, set)));
        let events: Vec<_> = state.tasks.values_mut().map(of_set).collect();
        state.tasks.retain(|_, task| !task.events.is_empty());
        // Closing them takes a while.
        drop((state, events));
    }
}

impl State {
    /// Returns the images that may have lost their probes for a moment.
    fn apply(&mut self, task: &Task) -> Vec<ImageId> {
        let tid = task.header.tid;
        let time = task.header.time;
        let image = ImageId(task.header.image);
        match task.header.kind {
            kind::FORK => {
                let tree = TreeId(task.tree);
                let Some(sets) = self.sets.get(&tree) else { return Vec::new() };
                let held = || 2 * sets.len() * self.tasks.values().filter(|it| it.tree == tree).count();
                let pin = |set: &Arc<ProbeSet>| match set.pin(tid)? {
                    events if events.iter().all(|it| share::is_fair_descriptor(it, held)) => {
                        Ok((events, set.clone()))
                    }
                    _ => Err(share::exceeded("descriptors")),
                };
                let events: io::Result<Vec<_>> = sets.iter().map(pin).collect();
                let since = if events.is_ok() { clock::now() } else { NEVER };
                // A task that was found running was pinned as it came into scope.
                let family = self
                    .tasks
                    .get(&task.origin)
                    .filter(|parent| parent.since > time)
                    .map_or(tid, |it| it.family);
                self.latest = self.latest.max(since);
                self.tasks
                    .insert(tid, Pinned { image, tree, since, family, events: events.unwrap_or_default() });
            }
            kind::EXEC => {
                if let Some(pinned) = self.tasks.remove(&task.origin) {
                    self.tasks.insert(tid, Pinned { image, ..pinned });
                }
            }
            _ => {
                if let Some(gone) = self.tasks.remove(&tid).filter(|_| time < self.latest) {
                    self.latest = self.tasks.values().map(|it| it.since).max().unwrap_or(0);
                    let exposed =
                        self.tasks.values().filter(|it| it.family == gone.family && it.since > time);
                    return exposed.map(|it| it.image).collect();
                }
            }
        }
        Vec::new()
    }
}
