//! Choosing where the programs of system calls are attached. `syscall_hooks.rs`, among the programs, compares the places.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use aya::{Btf, Ebpf};
use memtrace_common::maps::Tracepoint;

use super::{
    Options, Tracefs,
    functions::{Functions, is_for_functions},
    perf,
    programs::descriptor,
    skips::Programs,
};

/// The calls whose start is needed, and those whose end is.
const STARTS: [&str; 6] = ["munmap", "mremap", "brk", "madvise", "shmdt", "exit_group"];
const ENDS: [&str; 9] =
    ["munmap", "mremap", "brk", "madvise", "shmdt", "mmap", "shmat", "mprotect", "pkey_mprotect"];

/// Where the programs go, cheapest first.
pub(super) enum Hooks {
    /// The kernel's function for each call.
    Functions(Box<Functions>),
    /// The tracepoints of each call, by the ids of their events: those of [`STARTS`], and those of [`ENDS`].
    SingleCalls([Vec<u64>; 2]),
    /// The two tracepoints that every call passes.
    EveryCall,
}

fn single_events() -> std::io::Result<[Vec<u64>; 2]> {
    let tracefs = Tracefs::open()?;
    let ids = |side: &str, calls: &[&str]| -> std::io::Result<_> {
        calls.iter().map(|call| tracefs.id_in("syscalls", &format!("sys_{side}_{call}"))).collect()
    };
    Ok([ids("enter", &STARTS)?, ids("exit", &ENDS)?])
}

impl Hooks {
    /// The kernel's types, if [`Self::choose`] needs them.
    pub fn read_types(options: &Options) -> Option<Btf> {
        if options.preemption { None } else { Btf::from_sys_fs().ok() }
    }

    pub fn choose(ebpf: &mut Ebpf, types: Option<Btf>, options: &Options) -> Self {
        if options.preemption {
            return Self::EveryCall;
        }
        let types = types.context("aya can't read this kernel's types");
        match types.and_then(|types| Functions::attach(ebpf, types, &STARTS, &ENDS)) {
            Ok(functions) => return Self::Functions(functions.into()),
            Err(error) => tracing::debug!("can't use fentry: {error:#}"),
        }
        match single_events() {
            Ok(events) if options.counts_skips => Self::SingleCalls(events),
            _ => Self::EveryCall,
        }
    }

    /// For the user.
    pub fn describe(&self) -> &'static str {
        match self {
            Self::Functions(_) => "fentry",
            Self::SingleCalls(_) => "the tracepoints of single calls",
            Self::EveryCall => "the tracepoints of all calls",
        }
    }

    /// Whether the program is to be loaded, if it is one of those for system calls.
    pub fn needs(&self, program: &str, spares: bool) -> Option<bool> {
        let is_every_call = matches!(self, Self::EveryCall);
        match program {
            "syscall_entered_first" | "syscall_returned_first" => {
                Some(matches!(self, Self::SingleCalls(_)) || (is_every_call && spares))
            }
            "syscall_entered" | "syscall_returned" => Some(is_every_call),
            _ => is_for_functions(program).then_some(matches!(self, Self::Functions(_))),
        }
    }

    /// Has the loaded programs run, with the starts before the ends that need them, and returns those whose skipped runs are a
    /// loss. `None` for [`Self::EveryCall`], which is attached like any other tracepoint.
    pub fn attach(&mut self, ebpf: &mut Ebpf, links: &mut Vec<OwnedFd>) -> anyhow::Result<Option<Programs>> {
        let last = match self {
            Self::Functions(functions) => functions.connect(ebpf)?,
            Self::SingleCalls([starts, ends]) => {
                let on_start = descriptor(ebpf, "syscall_entered_first")?;
                let on_end = descriptor(ebpf, "syscall_returned_first")?;
                for (events, program) in [(starts, &on_start), (ends, &on_end)] {
                    for &event in &*events {
                        links.push(perf::attach_program(event, program.as_fd(), 0)?);
                    }
                }
                vec![on_end]
            }
            Self::EveryCall => return Ok(None),
        };
        Ok(Some(Programs { tracepoint: Tracepoint::SystemCallEnd, first: None, last }))
    }
}
