//! Loading the eBPF programs into the kernel.

use std::{
    os::fd::OwnedFd,
    sync::{Mutex, PoisonError},
    thread,
};

use anyhow::{Context, anyhow};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapData, RingBuf},
    programs::{Program, ProgramError},
};
use aya_log::EbpfLogger;
use memtrace_common::arch::{ADDRESS_LIMIT, unsigned};

use super::{
    Maps, Options, Ring, Skips, btf,
    maps::{self, Plain},
    programs::descriptor,
    recorded::{Bulletin, RecorderRings, Recorders},
    ring,
    syscalls::Hooks,
    tracepoints::{self, Attached},
};
use crate::linux::memory;

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("MEMTRACE_EBPF_OBJECT"));

/// The programs that uprobes run.
pub struct ProbePrograms {
    pub entry: OwnedFd,
    pub exit: OwnedFd,
}

/// Dropping this detaches the probes on fork, exec, exit and mmap.
pub struct Attachments {
    _ebpf: Ebpf,
    _hooks: Hooks,
    links: Mutex<Vec<OwnedFd>>,
}

impl Attachments {
    /// Detaches the programs of perf events while `work` runs. Each waits for the kernel as it goes, so they go together.
    pub fn close_during(&self, work: impl FnOnce()) {
        let links = std::mem::take(&mut *self.links.lock().unwrap_or_else(PoisonError::into_inner));
        thread::scope(|scope| {
            for link in links {
                let _ = thread::Builder::new().spawn_scoped(scope, || drop(link));
            }
            work();
        });
    }
}

/// Everything that was loaded.
pub struct Kernel {
    pub attached: Attachments,
    pub maps: Maps,
    pub programs: ProbePrograms,
    pub rings: Vec<Ring>,
    pub recorder_rings: RecorderRings,
    /// See [`Options::tasks`].
    pub tasks: RingBuf<MapData>,
    pub skips: Skips,
    /// Why page faults can't be traced, if they can't.
    pub no_faults: Option<String>,
    pub log: EbpfLogger<&'static dyn log::Log>,
}

/// Loads the programs, and has none of them run yet.
pub(super) fn prepare(options: &Options) -> anyhow::Result<(Ebpf, Vec<Ring>, Hooks)> {
    // Each of these three reads the kernel's types, which takes some tens of milliseconds.
    let (offsets, types, mut loader) = thread::scope(|scope| {
        let find_offsets = || btf::kernel_offsets().inspect(|_| memory::trim_own_arena());
        let offsets = thread::Builder::new().spawn_scoped(scope, find_offsets)?;
        let types = Hooks::read_types(options);
        let loader = EbpfLoader::new();
        let offsets = offsets.join().map_err(|_| anyhow!("reading the kernel's types has panicked"))??;
        anyhow::Ok((Plain(offsets), types, loader))
    })?;
    let mut ebpf = loader
        .btf(None)
        .override_global("OFFSETS", &offsets, true)
        .override_global("RING_SIZE", &u64::from(options.ring_size), true)
        .override_global("SAMPLE_INTERVAL", &options.sample_interval, true)
        .override_global("SENDS_TASKS", &u64::from(options.tasks), true)
        .override_global("SENDS_CANDIDATES", &u64::from(options.candidates), true)
        // Only the programs for aarch64 have these two.
        .override_global("PAGE_SHIFT", &procfs::page_size().ilog2(), false)
        .override_global("ADDRESS_MASK", &unsigned(ADDRESS_LIMIT - 1), false)
        .override_global("HAS_SPARES", &u64::from(options.spares), true)
        .load(OBJECT)?;
    let rings = ring::create(&mut ebpf, options.ring_size)
        .context("can't make the rings; try a smaller --ring-size")?;
    let hooks = Hooks::choose(&mut ebpf, types, options);
    verify(&mut ebpf, options.spares, &hooks)?;
    Ok((ebpf, rings, hooks))
}

/// Loads the programs, and attaches all but those of uprobes.
pub fn load(options: &Options) -> anyhow::Result<Kernel> {
    let (mut ebpf, rings, mut hooks) = prepare(options)?;
    let Attached { counted, links, no_faults } = Attached::all(&mut ebpf, options, &mut hooks)?;
    let [entry, exit] =
        if options.empty_probes { ["do_nothing"; 2] } else { ["call_entered", "call_returned"] };
    let programs = ProbePrograms { entry: descriptor(&mut ebpf, entry)?, exit: descriptor(&mut ebpf, exit)? };
    let log = EbpfLogger::init(&mut ebpf)?;
    let Some(Map::Array(counters)) = ebpf.take_map("FOR_RECORDERS") else {
        return Err(anyhow!("no map FOR_RECORDERS"));
    };
    let (recorders, recorder_rings) = Recorders::new(Bulletin::new(counters)?);
    let maps = Maps::take(&mut ebpf, options, recorders)?;
    Ok(Kernel {
        skips: Skips::new(counted, &maps),
        maps,
        tasks: maps::take(&mut ebpf, "TASKS")?,
        no_faults: no_faults.map(|error| error.to_string()),
        programs,
        rings,
        recorder_rings,
        log,
        attached: Attachments { _ebpf: ebpf, _hooks: hooks, links: links.into() },
    })
}

/// The reason is near the end of the verifier's log, which follows on further lines.
fn refusal(name: &str, error: &ProgramError) -> anyhow::Error {
    let ProgramError::LoadError { io_error, verifier_log } = error else {
        return anyhow!("the kernel refused the program {name}: {error}");
    };
    let log = verifier_log.to_string();
    let is_figures = |line: &&str| {
        ["processed ", "verification time", "stack depth"].iter().any(|it| line.starts_with(it))
    };
    match log.lines().rfind(|line| !line.is_empty() && !is_figures(line)) {
        Some(reason) => {
            anyhow!(
                "this kernel's verifier refused the program {name}, which is a fault in memtrace: {reason}\n{log}"
            )
        }
        None => anyhow!("the kernel refused the program {name}: {io_error}"),
    }
}

/// The verifier takes most of the daemon's start, so it gets all the programs at once.
fn verify(ebpf: &mut Ebpf, spares: bool, hooks: &Hooks) -> anyhow::Result<()> {
    let load = |name: &str, program: &mut Program| {
        let loaded = match program {
            Program::RawTracePoint(program) => program.load(),
            Program::TracePoint(program) => program.load(),
            Program::UProbe(program) => program.load(),
            _ => match hooks {
                Hooks::Functions(functions) => functions.load(name, program),
                _ => Ok(()),
            },
        };
        loaded.map_err(|error| refusal(name, &error))
    };
    thread::scope(|scope| {
        let spawn = |(name, program)| thread::Builder::new().spawn_scoped(scope, move || load(name, program));
        let is_needed =
            |name: &str| hooks.needs(name, spares).unwrap_or(spares || !name.ends_with(tracepoints::FIRST));
        let needed = ebpf.programs_mut().filter(|(name, _)| is_needed(name));
        let loading: Vec<_> = needed.map(spawn).collect();
        loading
            .into_iter()
            .try_for_each(|thread| thread?.join().map_err(|_| anyhow!("loading has panicked"))?)
    })
}
