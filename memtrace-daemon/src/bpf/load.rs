//! Loading the eBPF programs into the kernel.

use std::{os::fd::OwnedFd, thread};

use anyhow::{Context, anyhow};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapData, RingBuf},
    programs::{Program, ProgramError},
};
use aya_log::EbpfLogger;

use super::{
    Maps, Options, Ring, Skips, btf,
    maps::{self, Plain},
    programs::descriptor,
    recorded::{Bulletin, RecorderRings, Recorders},
    ring,
    tracepoints::{self, Attached},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("MEMTRACE_EBPF_OBJECT"));

/// The programs that uprobes run.
pub struct ProbePrograms {
    pub entry: OwnedFd,
    pub exit: OwnedFd,
}

/// Everything that was loaded.
pub struct Kernel {
    /// Dropping this detaches the probes on fork, exec, exit and mmap.
    pub attached: (Ebpf, Vec<OwnedFd>),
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

/// Loads the programs, and attaches none.
pub(super) fn prepare(options: &Options) -> anyhow::Result<(Ebpf, Vec<Ring>)> {
    let offsets = Plain(btf::kernel_offsets()?);
    let mut ebpf = EbpfLoader::new()
        .btf(None)
        .override_global("OFFSETS", &offsets, true)
        .override_global("RING_SIZE", &u64::from(options.ring_size), true)
        .override_global("SAMPLE_INTERVAL", &options.sample_interval, true)
        .override_global("SENDS_TASKS", &u64::from(options.tasks), true)
        .override_global("SENDS_CANDIDATES", &u64::from(options.candidates), true)
        .override_global("HAS_SPARES", &u64::from(options.spares), true)
        .load(OBJECT)?;
    let rings = ring::create(&mut ebpf, options.ring_size)
        .context("can't make the rings; try a smaller --ring-size")?;
    verify(&mut ebpf, options.spares)?;
    Ok((ebpf, rings))
}

/// Loads the programs, and attaches all but those of uprobes.
pub fn load(options: &Options) -> anyhow::Result<Kernel> {
    let (mut ebpf, rings) = prepare(options)?;
    let Attached { counted, links, no_faults } = Attached::all(&mut ebpf, options)?;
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
        attached: (ebpf, links),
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
fn verify(ebpf: &mut Ebpf, spares: bool) -> anyhow::Result<()> {
    let load = |name: &str, program: &mut Program| {
        let loaded = match program {
            Program::RawTracePoint(program) => program.load(),
            Program::TracePoint(program) => program.load(),
            Program::UProbe(program) => program.load(),
            _ => Ok(()),
        };
        loaded.map_err(|error| refusal(name, &error))
    };
    thread::scope(|scope| {
        let spawn = |(name, program)| thread::Builder::new().spawn_scoped(scope, move || load(name, program));
        let needed = ebpf.programs_mut().filter(|(name, _)| spares || !name.ends_with(tracepoints::FIRST));
        let loading: Vec<_> = needed.map(spawn).collect();
        loading
            .into_iter()
            .try_for_each(|thread| thread?.join().map_err(|_| anyhow!("loading has panicked"))?)
    })
}
