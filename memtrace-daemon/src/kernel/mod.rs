//! The eBPF programs: loading them, their maps, and getting their records out in order.

mod btf;
mod drain;
mod event;
mod maps;
mod merge;
mod ring;
pub mod support;

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::Context;
use aya::{
    Ebpf, EbpfLoader,
    programs::{Program, RawTracePoint, UProbe},
};
use aya_log::EbpfLogger;

pub use self::{
    drain::{Delivery, Drain},
    event::{Event, Record},
    maps::Maps,
    merge::Merge,
};
use self::{maps::Plain, ring::Ring};

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("MEMTRACE_EBPF_OBJECT"));

/// The programs that uprobes run.
pub struct ProbePrograms {
    pub entry: OwnedFd,
    pub exit: OwnedFd,
}

/// Everything that was loaded.
pub struct Kernel {
    /// Dropping this detaches the probes on fork, exec, exit and mmap.
    pub attached: Ebpf,
    pub maps: Maps,
    pub programs: ProbePrograms,
    pub rings: Vec<Ring>,
    pub log: EbpfLogger<&'static dyn log::Log>,
}

/// The size of each CPU's ring unless the user says otherwise: 64 MiB shared out, within limits.
pub fn default_ring_size() -> u32 {
    let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len() as u32);
    ((64 << 20) / cpus.next_power_of_two()).clamp(4 << 20, 16 << 20)
}

/// Loads the programs and attaches those that follow the process tree. With `idle_probes`, uprobes get a
/// program that does nothing.
pub fn load(ring_size: u32, idle_probes: bool) -> anyhow::Result<Kernel> {
    let offsets = Plain(btf::kernel_offsets()?);
    let mut ebpf = EbpfLoader::new()
        .btf(None)
        .override_global("OFFSETS", &offsets, true)
        .override_global("RING_SIZE", &u64::from(ring_size), true)
        .load(OBJECT)?;
    let rings =
        ring::create(&mut ebpf, ring_size).context("can't make the rings; try a smaller --ring-size")?;

    for (name, tracepoint) in [
        ("task_created", "task_newtask"),
        ("program_replaced", "sched_process_exec"),
        ("task_ended", "sched_process_exit"),
        ("syscall_returned", "sys_exit"),
    ] {
        let program: &mut RawTracePoint = program(&mut ebpf, name)?;
        program.load().with_context(|| refused(name))?;
        program.attach(tracepoint)?;
    }

    let programs = if idle_probes {
        let entry = load_uprobe(&mut ebpf, "do_nothing")?;
        ProbePrograms { exit: entry.try_clone()?, entry }
    } else {
        ProbePrograms {
            entry: load_uprobe(&mut ebpf, "call_entered")?,
            exit: load_uprobe(&mut ebpf, "call_returned")?,
        }
    };
    let log = EbpfLogger::init(&mut ebpf)?;
    Ok(Kernel { maps: Maps::take(&mut ebpf)?, programs, rings, log, attached: ebpf })
}

fn refused(name: &str) -> String {
    format!("the kernel refused the program {name}")
}

fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = aya::programs::ProgramError>,
{
    Ok(ebpf.program_mut(name).ok_or_else(|| io::Error::other(format!("no program {name}")))?.try_into()?)
}

fn load_uprobe(ebpf: &mut Ebpf, name: &str) -> anyhow::Result<OwnedFd> {
    let program: &mut UProbe = program(ebpf, name)?;
    program.load().with_context(|| refused(name))?;
    Ok(program.fd()?.as_fd().try_clone_to_owned()?)
}
