//! Loading the eBPF programs, and starting the tracer's threads.

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use memtrace_core::{HeapMode, process::Gap};

use super::{
    Tracer,
    collector::Collector,
    publisher::{Publisher, Router, SnapshotSink},
};
use crate::{
    bpf::{self, Kernel},
    engine::{Effector, EngineThread, Inbox, LossWatch},
    fast::Fast,
    files::{DebugSources, OpenFiles},
    follow::{self, Follower, Membership, Probing, TreeList},
    linux::{clock, health::Health, memory, worker::Worker},
    probe::{Pins, Prober, Returns},
    snapshot::{Pss, Session},
    symbols::{Names, PerfMaps},
};

pub struct Settings {
    pub heap: HeapMode,
    pub sample_interval: u64,
    /// In percent.
    pub max_overhead: Option<f64>,
    pub max_memory: u64,
    /// See [`bpf::Options::empty_probes`].
    pub empty_probes: bool,
    /// Whether no function is to get a return probe.
    pub safe_returns: bool,
    pub ring_size: u32,
    pub keep_exited: usize,
    pub debug_sources: DebugSources,
    /// Whether [`Tracer::follow_chosen`] will be called.
    pub chooses: bool,
    /// A resident set of this size is an incident, like running out of memory.
    pub rss_threshold: Option<u64>,
    /// Gets a snapshot at each incident.
    pub sink: Option<SnapshotSink>,
}

impl Settings {
    fn for_programs(&self) -> bpf::Options {
        bpf::Options {
            ring_size: self.ring_size,
            sample_interval: self.sample_interval,
            empty_probes: self.empty_probes,
            tasks: !bpf::perf::has_unswappable_scopes(),
            candidates: self.chooses,
            preemption: bpf::support::preempts_itself(),
            counts_skips: bpf::support::counts_skips(),
            spares: bpf::support::preempts_tracepoints(),
        }
    }

    fn for_engine(&self) -> memtrace_core::engine::Settings {
        memtrace_core::engine::Settings {
            keep_ended: self.keep_exited,
            max_memory: self.max_memory,
            sample_interval: self.sample_interval,
            rss_threshold: self.rss_threshold,
            saves_incidents: self.sink.is_some(),
        }
    }
}

pub fn start(mut settings: Settings) -> anyhow::Result<Tracer> {
    let Settings { heap, max_overhead, max_memory, .. } = settings;
    memory::set_thresholds(max_memory);
    let options = settings.for_programs();
    let Kernel { attached, maps, programs, rings, recorder_rings, tasks, skips, no_faults, mut log } =
        bpf::load(&options).context("can't load the eBPF programs")?;
    let maps = Arc::new(maps);
    let ring_bytes = rings.len() as u64 * u64::from(settings.ring_size);
    let prober =
        Prober::new(programs, maps.clone()).context("can't use tracefs, in which the probes are defined")?;
    let files = OpenFiles::new(std::mem::take(&mut settings.debug_sources), {
        let maps = maps.clone();
        move |file| maps.inode_of(file)
    });
    let health = Health::new();
    let session = Arc::new(Session {
        health: health.clone(),
        pods: Default::default(),
        started: clock::now(),
        started_unix: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
        gaps: no_faults
            .map(Gap::NoFaults)
            .into_iter()
            .chain(settings.empty_probes.then_some(Gap::HeapOff))
            .collect(),
        perf_maps: PerfMaps::default(),
    });
    let publisher = Arc::new(Publisher::new(session.clone(), settings.sink.clone()));

    let (inbox, engine) = Inbox::open(rings, recorder_rings, max_memory, &health)?;
    let (follower, follower_inbox) = Worker::new();
    let (symbols, symbols_inbox) = Worker::new();
    let names_weight = Arc::new(AtomicUsize::new(0));

    let router = Router {
        engine: engine.clone(),
        follower: follower.clone(),
        symbols: symbols.clone(),
        publisher: publisher.clone(),
        has_tick: Arc::default(),
    };
    let effector = Effector {
        maps: maps.clone(),
        files: files.clone(),
        perf_maps: session.perf_maps.clone(),
        listener: Box::new(router),
        max_memory,
    };
    let engine_thread = EngineThread::new(settings.for_engine(), inbox, effector, names_weight.clone());
    engine_thread.start(LossWatch::new(skips), health.clone(), move || log.flush())?;

    let names = Names::new(max_memory, files.clone(), names_weight);
    symbols_inbox.start("symbols", &health, || names)?;

    let report_unpinned = {
        let engine = engine.clone();
        move |image| engine.post(move |engine| engine.add_gap(image, Gap::UnreliableKernel))
    };
    let pins = options.tasks.then(|| Pins::start(tasks, report_unpinned, &health)).transpose()?;
    let members = Membership::new(maps.clone(), engine.clone(), files);
    let probing =
        Probing::new(prober, if settings.safe_returns { Returns::AtInstructions } else { Returns::ByProbe });
    let trees = TreeList::default();
    let list = trees.clone();
    let for_follower = follow::Settings { heap, max_overhead, pins };
    follower_inbox.start("follow", &health, || Follower::new(for_follower, members, probing, list))?;

    // Parsing the kernel's BTF has left tens of megabytes free.
    memory::trim();
    let fast = Fast::new(maps.clone(), health);
    let collector = Collector { engine, follower, maps, session };
    Ok(Tracer {
        collector,
        fast,
        symbols,
        publisher,
        trees,
        pss: Pss::default(),
        nvml: Arc::default(),
        listing: Default::default(),
        heap,
        max_memory,
        ring_bytes,
        attached,
    })
}
