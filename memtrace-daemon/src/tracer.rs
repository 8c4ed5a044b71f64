//! The whole tracer behind one handle: it starts the threads, and joins them up.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use memtrace_proto::{Snapshot, Status};

use crate::{
    VERSION, clock,
    engine::{Engine, EngineHandle},
    kernel::{self, Drain, Kernel},
    probe::{FollowError, Follower, Options, Prober, expected},
    process::gap::Gap,
    snapshot::Session,
    stack::Symbols,
    worker::{Stopped, Worker},
};

/// How the heap is traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum HeapMode {
    /// Every call, with its stack
    Exact,
    /// No probes on malloc
    Off,
    /// Probes whose programs do nothing: the floor that the benchmark measures against
    #[value(hide = true)]
    Floor,
}

pub struct Settings {
    pub heap: HeapMode,
    pub safe_returns: bool,
    pub ring_size: u32,
    pub keep_exited: usize,
    pub debug_folders: Vec<PathBuf>,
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
    symbols: Worker<Symbols>,
    session: Arc<Session>,
    heap: HeapMode,
    ring_bytes: u64,
    _attached: aya::Ebpf,
}

impl Tracer {
    pub fn start(settings: Settings) -> anyhow::Result<Self> {
        let Kernel { attached, maps, programs, rings, mut log } =
            kernel::load(settings.ring_size, settings.heap == HeapMode::Floor)
                .context("can't load the eBPF programs")?;
        let (maps, ring_bytes) = (Arc::new(maps), rings.len() as u64 * u64::from(settings.ring_size));
        let options = Options { skip_heap: settings.heap == HeapMode::Off, by_ret: settings.safe_returns };
        let prober = Prober::new(programs, maps.clone(), options)
            .context("can't use tracefs, in which the probes are defined")?;
        let traces_heap = settings.heap == HeapMode::Exact;
        let session = Arc::new(Session {
            started: clock::now(),
            started_unix: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
            traces_heap,
            gaps: [
                (!prober.is_reliable()).then_some(Gap::UnreliableKernel),
                (!traces_heap).then_some(Gap::HeapOff),
            ]
            .into_iter()
            .flatten()
            .collect(),
        });

        let (drain, deliveries) = Drain::start(rings)?;
        let (engine, (follower, follower_inbox)) = (EngineHandle(drain), Worker::<Follower>::new());
        let asked = follower.clone();
        let ask = move |tree, need| asked.post(Box::new(move |follower| follower.meet(tree, need)));
        Engine::new(maps.clone(), traces_heap, settings.keep_exited, ask)
            .start(deliveries, move || log.flush())?;
        let handle = engine.clone();
        follower_inbox.start("follow", move || Follower::new(maps, handle, prober))?;
        let (symbols, symbols_inbox) = Worker::new();
        symbols_inbox.start("symbols", move || Symbols::new(settings.debug_folders))?;
        // SAFETY: it has no conditions. Parsing the kernel's BTF has left tens of megabytes free.
        unsafe { libc::malloc_trim(0) };
        Ok(Self { engine, follower, symbols, session, heap: settings.heap, ring_bytes, _attached: attached })
    }

    /// See [`Follower::follow`]. Returns once any allocator besides the host's libc is probed too.
    pub fn follow(&self, pid: u32, launcher: bool) -> Result<u32, FollowError> {
        let count = self.follower.call(move |follower| follower.follow(pid, launcher))??;
        self.follower.call(|_| ())?;
        Ok(count)
    }

    /// See [`Follower::expect`].
    pub fn expect(&self, program: &Path) -> Result<(), Stopped> {
        let paths = expected::files(program);
        self.follower.call(|follower| follower.expect(paths))?
    }

    pub fn unfollow(&self, pid: u32) -> Result<u32, FollowError> {
        self.follower.call(move |follower| follower.unfollow(pid))?
    }

    /// The books of the processes `pids`, or of all if it is empty, with all that has happened so far.
    pub fn snapshot(&self, pids: Vec<u32>, with_stacks: bool) -> Result<Snapshot, SnapshotError> {
        let wanted = pids.clone();
        let capture = self.engine.call(move |engine| engine.capture(&wanted))?;
        if let Some(&pid) =
            pids.iter().find(|&&pid| capture.images.iter().all(|image| image.identity.pid != pid))
        {
            return Err(SnapshotError::NoSuchProcess(pid));
        }
        // The gaps depend on what the files that have just been mapped turn out to hold.
        self.follower.call(|_| ())?;
        if !with_stacks {
            return Ok(self.session.snapshot(capture, None));
        }
        let session = self.session.clone();
        Ok(self.symbols.call(move |symbols| session.snapshot(capture, Some(symbols)))?)
    }

    /// How many processes are running in the tree that began with `root`.
    pub fn tree_size(&self, root: u32) -> Result<usize, Stopped> {
        self.follower.call(move |follower| follower.tree_size(root))?
    }

    pub fn status(&self) -> Result<Status, Stopped> {
        let memory = procfs::process::Process::myself().and_then(|me| me.status()).ok();
        Ok(Status {
            version: VERSION.into(),
            pid: std::process::id(),
            uptime_ns: clock::now() - self.session.started,
            heap_mode: format!("{:?}", self.heap).to_lowercase(),
            ring_bytes: self.ring_bytes,
            memory_bytes: memory.and_then(|status| status.rssanon).unwrap_or(0) * 1024,
            followed_pids: self.follower.call(|follower| follower.roots())?,
            ..self.engine.call(|engine| engine.status())?
        })
    }

    /// Takes every probe off, and removes their definitions.
    pub fn close(&self) {
        // A thread that has stopped has dropped them already.
        let _ = self.follower.call(Follower::close);
    }
}
