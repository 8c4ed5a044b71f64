//! The whole tracer behind one handle: it starts the threads, and joins them up.

mod news;
mod pss;
mod subset;

use std::{
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use memtrace_proto::{FollowResponse, Snapshot, Status, event::Kind};
use tokio::sync::broadcast;

use self::{news::Newsroom, pss::Pss};
pub use self::{
    news::{Keeper, News},
    subset::Subset,
};
pub use crate::engine::Query;
use crate::{
    VERSION, clock,
    engine::{self, Engine, EngineHandle},
    health::Health,
    kernel::{self, Drain, Kernel},
    probe::{self, FollowError, Follower, Order, Pins, Prober, Selector},
    process::{HeapMode, gap::Gap, running},
    snapshot::Session,
    stack::Symbols,
    worker::{Stopped, Worker},
};

/// How many events a subscriber may fall behind.
const MAX_LAG: usize = 4096;

pub struct Settings {
    pub heap: HeapMode,
    pub sample_interval: u64,
    /// In percent.
    pub max_overhead: Option<f64>,
    pub max_memory: u64,
    pub safe_returns: bool,
    pub ring_size: u32,
    pub keep_exited: usize,
    pub debug_folders: Vec<PathBuf>,
    /// Whether [`Tracer::follow_chosen`] will be called.
    pub chooses: bool,
    /// A resident set of this size is an incident, like running out of memory.
    pub rss_threshold: Option<u64>,
    /// Gets a snapshot at each incident.
    pub keeper: Option<Keeper>,
}

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("process {0} is not in the trace. `memtracectl ps` lists those that are")]
    NoSuchProcess(u32),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

pub struct Tracer {
    engine: EngineHandle,
    follower: Worker<Follower>,
    newsroom: Newsroom,
    pss: Pss,
    heap: HeapMode,
    max_memory: u64,
    ring_bytes: u64,
    _attached: (aya::Ebpf, Vec<std::os::fd::OwnedFd>),
}

fn own_memory() -> u64 {
    running::rss(std::process::id()).map_or(0, |rss| rss.private)
}

fn return_free_memory() {
    // SAFETY: it has no conditions.
    unsafe { libc::malloc_trim(0) };
}

impl Tracer {
    pub fn start(settings: Settings) -> anyhow::Result<Self> {
        let Settings { heap, sample_interval, max_overhead, max_memory, ring_size, rss_threshold, .. } =
            settings;
        let idle_probes = heap == HeapMode::Floor;
        let needs_pins = !kernel::perf::has_unswappable_scopes();
        let options = kernel::Options {
            ring_size,
            sample_interval,
            idle_probes,
            tasks: needs_pins,
            candidates: settings.chooses,
            spares: kernel::support::preempts_tracepoints(),
        };
        let Kernel { attached, maps, programs, rings, tasks, skips, no_faults, mut log } =
            kernel::load(&options).context("can't load the eBPF programs")?;
        let maps = Arc::new(maps);
        let ring_bytes = rings.len() as u64 * u64::from(ring_size);
        let prober = Prober::new(programs, maps.clone(), settings.safe_returns)
            .context("can't use tracefs, in which the probes are defined")?;
        let health = Health::new();
        let session = Arc::new(Session {
            health: health.clone(),
            started: clock::now(),
            started_unix: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
            gaps: no_faults
                .map(Gap::NoFaults)
                .into_iter()
                .chain(idle_probes.then_some(Gap::HeapOff))
                .collect(),
        });

        let (symbols, symbols_inbox) = Worker::new();
        symbols_inbox.start("symbols", &health, move || Symbols::new(settings.debug_folders))?;
        let subscribers = broadcast::Sender::new(MAX_LAG);
        let keeper = settings.keeper;
        let newsroom = Newsroom {
            session,
            symbols,
            subscribers,
            keeper,
            waiting: Arc::default(),
            incidents: Arc::default(),
        };

        let (drain, deliveries) = Drain::start(rings, (max_memory / 8) as usize, &health)?;
        let engine = EngineHandle(drain);
        let (follower, follower_inbox) = Worker::<Follower>::new();
        let asked = follower.clone();
        let request = move |request| asked.post(Box::new(move |follower| follower.meet(request)));
        let limits =
            engine::Settings { keep_ended: settings.keep_exited, max_memory, sample_interval, rss_threshold };
        Engine::new(maps.clone(), limits, request, newsroom.clone()).start(
            deliveries,
            skips,
            health.clone(),
            move || log.flush(),
        )?;

        let handle = engine.clone();
        let pins = needs_pins.then(|| Pins::start(tasks, engine.clone(), &health)).transpose()?;
        follower_inbox.start("follow", &health, move || {
            Follower::new(maps, handle, prober, probe::Settings { heap, max_overhead, pins })
        })?;
        // Parsing the kernel's BTF has left tens of megabytes free.
        return_free_memory();
        Ok(Self {
            engine,
            follower,
            newsroom,
            pss: Pss::default(),
            heap,
            max_memory,
            ring_bytes,
            _attached: attached,
        })
    }

    /// See [`Follower::follow`]. Returns once any allocator besides the host's libc is probed too.
    pub fn follow(&self, pid: u32, order: Order) -> Result<FollowResponse, FollowError> {
        let (processes, tree) = self.follower.call(move |follower| {
            follower.follow(pid, order).map(|count| (count, follower.tree_id(pid)))
        })??;
        self.follower.call(|_| ())?;
        Ok(FollowResponse { processes, tree_id: tree.map_or(0, |tree| tree.0) })
    }

    /// See [`Follower::follow_chosen`].
    pub fn follow_chosen(&self, selector: Selector) -> anyhow::Result<u32> {
        let count = self.follower.call(move |follower| follower.follow_chosen(selector))??;
        self.follower.call(|_| ())?;
        Ok(count)
    }

    /// `requester` is the user who asks, unless that is root.
    pub fn unfollow(&self, pid: u32, requester: Option<u32>) -> Result<u32, FollowError> {
        self.follower.call(move |follower| follower.unfollow(pid, requester))?
    }

    /// The books that `query` asks for, with all that has happened so far.
    pub fn snapshot(
        &self,
        query: Query,
        subset: Subset,
        with_stacks: bool,
    ) -> Result<Snapshot, SnapshotError> {
        let engine = self.engine.clone();
        let follower = self.follower.clone();
        let session = self.newsroom.session.clone();
        let take = move |symbols: Option<&mut Symbols>| {
            let pids = query.pids.clone();
            // What the processes have mapped so far gets its probes first, or would show as not yet probed.
            engine.call(|_| ())?;
            follower.call(|_| ())?;
            let mut capture = engine.call(move |engine| engine.capture(&query))?;
            subset.narrow(&mut capture);
            if let Some(&pid) =
                pids.iter().find(|&&pid| capture.images.iter().all(|image| image.identity.pid != pid))
            {
                return Err(SnapshotError::NoSuchProcess(pid));
            }
            // The gaps depend on what the files that have just been mapped turn out to hold.
            follower.call(|_| ())?;
            Ok(session.snapshot(capture, symbols))
        };
        if !with_stacks {
            return take(None);
        }
        // On that thread, so that only one copy of the books is made at a time.
        let max_memory = self.max_memory;
        let mut snapshot = self.newsroom.symbols.call(move |symbols| {
            let snapshot = take(Some(symbols));
            if own_memory() > max_memory / 2 {
                symbols.clear();
                return_free_memory();
            }
            snapshot
        })??;
        self.pss.fill(&mut snapshot);
        Ok(snapshot)
    }

    pub fn health(&self) -> &Health {
        &self.newsroom.session.health
    }

    /// The events from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<News> {
        self.newsroom.subscribers.subscribe()
    }

    /// How many incidents of each kind there have been.
    pub fn incidents(&self) -> impl Iterator<Item = (Kind, u64)> {
        news::INCIDENTS.into_iter().zip(self.newsroom.incidents.iter().map(|it| it.load(Ordering::Relaxed)))
    }

    /// How many processes are running in the tree that began with `root`.
    pub fn tree_size(&self, root: u32) -> Result<usize, Stopped> {
        self.follower.call(move |follower| follower.tree_size(root))?
    }

    /// A `viewer` who is not root is only told of their own trees.
    pub fn status(&self, viewer: Option<u32>) -> Result<Status, Stopped> {
        let trees = self.follower.call(move |follower| follower.describe_trees(viewer))??;
        Ok(Status {
            version: VERSION.into(),
            pid: std::process::id(),
            uptime_ns: clock::now() - self.newsroom.session.started,
            heap_mode: self.heap.name().into(),
            ring_bytes: self.ring_bytes,
            memory_bytes: own_memory(),
            followed_pids: trees.iter().map(|tree| tree.pid).filter(|&pid| pid != 0).collect(),
            trees,
            ..self
                .engine
                .call(|engine| Status { folded_processes: engine.folded_count(), ..engine.status() })?
        })
    }

    /// Takes every probe off, removes their definitions, and waits until the last incident has been kept.
    pub fn close(&self) {
        // A thread that has stopped has dropped them already.
        let _ = self.follower.call(Follower::close);
        if self.engine.call(|engine| engine.report_incidents(true)).is_ok() && self.newsroom.is_busy() {
            let _ = self.newsroom.symbols.call(|_| ());
        }
    }
}
