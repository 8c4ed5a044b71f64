//! The whole tracer behind one handle, for the service and the daemon's main thread.

mod collector;
mod publisher;
mod start;
mod subset;

use std::sync::{Arc, Mutex};

pub use memtrace_core::engine::Query;
use memtrace_core::{
    HeapMode,
    process::{Capture, Summary},
};
use memtrace_proto::{self as proto, FollowResponse, Packed, Snapshot, Status, event::Kind};
use tokio::sync::broadcast;

pub use self::{
    collector::SnapshotError,
    publisher::{Published, SnapshotSink},
    start::Settings,
    subset::Subset,
};
use self::{
    collector::{BRIEFLY, Collector, FOLLOWER_PATIENCE},
    publisher::Publisher,
};
use crate::{
    VERSION,
    bpf::Attachments,
    engine::Wait,
    fast::Fast,
    follow::{FollowError, Follower, Order, Selector, TreeList},
    gpu::{Nvml, PhysicalGpu, add_driver_figures},
    linux::{
        clock,
        health::Health,
        memory,
        worker::{Stopped, Worker},
    },
    snapshot::{Pss, await_debug_files},
    symbols::Names,
};

/// The part of `--max-memory` that a snapshot with flat stacks may take.
const FLAT_SHARE: u64 = 3;

/// How a snapshot is made.
#[derive(Clone, Copy, Default)]
pub struct Form {
    /// If its stacks would take too much memory once they are flat, the smallest are merged.
    pub is_for_unpacking: bool,
    /// Its times count from the start of its first process.
    pub from_first_process: bool,
}

pub struct Tracer {
    collector: Collector,
    fast: Fast,
    symbols: Worker<Names>,
    publisher: Arc<Publisher>,
    trees: TreeList,
    pss: Pss,
    nvml: Arc<Nvml>,
    /// Held during a listing, so that many clients at once don't each make a copy of the books.
    listing: Mutex<()>,
    heap: HeapMode,
    max_memory: u64,
    ring_bytes: u64,
    attached: Attachments,
}

/// The machine's GPUs, with their users if a running process of the capture may be among them.
fn physical_gpus(nvml: &Arc<Nvml>, capture: &Capture) -> Vec<PhysicalGpu> {
    let uses_one = |it: &Summary| it.end.is_none() && (it.may_have_unseen_gpus || !it.gpus.is_empty());
    if capture.images.iter().any(|it| uses_one(it)) { nvml.read() } else { nvml.remembered() }
}

impl Tracer {
    pub fn start(settings: Settings) -> anyhow::Result<Self> {
        start::start(settings)
    }

    /// Has the follower carry out an order, and then what the engine has asked of it because of that.
    fn order<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Follower) -> R + Send + 'static,
    ) -> Result<R, Stopped> {
        let result = self.collector.follower.call(work)?;
        self.collector.follower.call(|follower| follower.publish())?;
        Ok(result)
    }

    /// See [`Follower::follow`]. Returns once any allocator besides the host's libc is probed too.
    pub fn follow(&self, pid: u32, order: Order) -> Result<FollowResponse, FollowError> {
        let prepared =
            order.fast.then(|| self.fast.prepare()).transpose().map_err(FollowError::NoRecorder)?;
        let (library, recorder) = prepared.unzip();
        let is_attach = order.launching.is_empty();
        let response = self.order(move |follower| {
            let processes = follower.follow(pid, order, library)?;
            Ok(FollowResponse {
                processes,
                tree_id: follower.tree_of(pid).map_or(0, |tree| tree.0),
                recorder,
            })
        })?;
        // A job that hangs may be killed before anybody asks for a snapshot.
        if is_attach && response.is_ok() {
            let _ = self.collector.look_up_torch(Query::default());
        }
        response
    }

    /// See [`Follower::follow_chosen`].
    pub fn follow_chosen(&self, selector: Selector) -> anyhow::Result<u32> {
        let count = self.order(move |follower| follower.follow_chosen(selector))??;
        self.collector.look_up_torch(Query::default())?;
        Ok(count)
    }

    /// `requester` is the user who asks, unless that is root.
    pub fn unfollow(&self, pid: u32, requester: Option<u32>) -> Result<u32, FollowError> {
        self.order(move |follower| follower.unfollow(pid, requester))?
    }

    /// The books that `query` asks for, with all that has happened so far.
    pub fn snapshot(&self, query: Query, subset: Subset) -> Result<Packed, SnapshotError> {
        self.snapshot_with(Form::default(), query, subset)
    }

    /// The same with flat stacks, to write a report from. If those would take too much memory, the smallest are merged.
    pub fn flat_snapshot(&self, query: Query, subset: Subset) -> Result<Snapshot, SnapshotError> {
        Ok(self.snapshot_with(Form { is_for_unpacking: true, ..Form::default() }, query, subset)?.unpack())
    }

    /// The most memory that a snapshot with flat stacks may take.
    pub fn flat_room(&self) -> u64 {
        self.max_memory / FLAT_SHARE
    }

    pub fn snapshot_with(&self, form: Form, query: Query, subset: Subset) -> Result<Packed, SnapshotError> {
        let collector = self.collector.clone();
        let nvml = self.nvml.clone();
        let room = form.is_for_unpacking.then(|| self.flat_room() as usize);
        // On that thread, so that only one copy of the books is made at a time.
        let mut snapshot = self.symbols.call(move |names| {
            let snapshot = collector.capture(query, subset).map(|mut capture| {
                // At once, so that both are figures of the same moment.
                let physical = physical_gpus(&nvml, &capture);
                room.into_iter().for_each(|room| capture.fit_flat(room));
                await_debug_files(&capture.images, names);
                let later = form.from_first_process.then(|| collector.session.since_first_process(&capture));
                let mut snapshot = later.as_ref().unwrap_or(&collector.session).snapshot(capture, names);
                add_driver_figures(&mut snapshot.processes, &physical);
                snapshot
            });
            names.shrink();
            snapshot
        })??;
        self.pss.fill(&mut snapshot.processes);
        Ok(snapshot)
    }

    /// The same with no stacks.
    pub fn listing(&self, query: Query) -> Result<Snapshot, SnapshotError> {
        let _turn = self.listing.lock();
        let capture = self.collector.capture(query, Subset::All)?;
        let physical = physical_gpus(&self.nvml, &capture);
        let mut listing = self.collector.session.listing(capture);
        add_driver_figures(&mut listing.processes, &physical);
        Ok(listing)
    }

    /// The running processes, with what the metrics need. No account is copied for this.
    pub fn totals(&self) -> Result<Vec<proto::Process>, Stopped> {
        let totals = self.collector.totals()?;
        let uses_gpus = totals.iter().any(|it| it.may_have_unseen_gpus || !it.gpus.is_empty());
        let physical = if uses_gpus { self.nvml.read_sparingly() } else { Vec::new() };
        let mut processes = Vec::from_iter(totals.into_iter().map(|it| self.collector.session.totals(it)));
        add_driver_figures(&mut processes, &physical);
        Ok(processes)
    }

    pub fn health(&self) -> &Health {
        &self.collector.session.health
    }

    /// The events from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<Published> {
        self.publisher.subscribe()
    }

    /// How many incidents of each kind there have been.
    pub fn incidents(&self) -> impl Iterator<Item = (Kind, u64)> {
        self.publisher.incident_counts()
    }

    /// How many processes are running in the tree that began with `root`.
    pub fn tree_size(&self, root: u32) -> Result<usize, Stopped> {
        let Some(tree) = self.trees.get().into_iter().find(|tree| tree.root_pid == Some(root)) else {
            return Ok(0);
        };
        self.collector.engine.call(Wait::Tree(tree.id), move |engine| engine.tree_size(tree.id))
    }

    /// A `viewer` who is not root is only told of their own trees.
    pub fn status(&self, viewer: Option<u32>) -> Result<Status, Stopped> {
        self.collector.let_follower_catch_up();
        let mut trees = self.trees.get();
        trees.retain(|tree| viewer.is_none() || viewer == tree.requester);
        let followed_pids = trees.iter().filter_map(|tree| tree.root_pid).collect();
        let (counts, trees) = self.collector.engine.call(BRIEFLY, move |engine| {
            let trees = trees.into_iter().map(|tree| proto::Tree {
                pid: tree.root_pid.unwrap_or(0),
                heap_mode: tree.heap.name().into(),
                overhead_percent: tree.overhead_percent,
                processes: engine.tree_size(tree.id) as u32,
                remaining_ns: tree.deadline.map(|time| time.saturating_sub(clock::now())),
            });
            (engine.counts(), trees.collect())
        })?;
        Ok(Status {
            version: VERSION.into(),
            pid: std::process::id(),
            uptime_ns: clock::now() - self.collector.session.started,
            heap_mode: self.heap.name().into(),
            ring_bytes: self.ring_bytes,
            memory_bytes: memory::used(),
            max_memory_bytes: self.max_memory,
            followed_pids,
            trees,
            running_processes: counts.running_processes,
            ended_processes: counts.ended_processes,
            folded_processes: counts.folded_processes,
            events: counts.events,
            lost_events: counts.lost_events,
            copied_stacks: counts.copied_stacks,
            stacks: counts.stacks,
            live_blocks: counts.live_blocks,
            times_detail_dropped: counts.reliefs,
        })
    }

    /// Takes every probe off, removes their definitions, and waits until the last incident has been saved.
    pub fn close(&self) {
        self.fast.close();
        // If this is not done, the probes go with the daemon's descriptors, and the next daemon removes the definitions.
        self.attached.close_during(|| {
            self.collector.follower.call_within(FOLLOWER_PATIENCE, |follower| {
                follower.close();
                follower.publish();
            });
        });
        let _ = self.collector.engine.call(Wait::AllTrees, |_| ());
        // The call returns once the effects of this have been carried out.
        self.collector.engine.post(|engine| engine.report_incidents());
        if self.collector.engine.call(Wait::Nothing, |_| ()).is_ok() && self.publisher.has_unsaved_incidents()
        {
            let _ = self.symbols.call(|_| ());
        }
    }
}
