//! Attaching the programs of tracepoints, and counting the runs that the kernel skips.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use aya::{Ebpf, programs::RawTracePoint};

use super::{Options, Tracefs, command, descriptor, perf, program};

/// Added to a program's name, it gives that of the one that goes ahead of it where tracepoints can be preempted.
/// `preemption.rs`, among the programs, says why.
pub const FIRST: &str = "_first";

/// When it counts as a loss that the kernel has skipped an event.
#[derive(Clone, Copy)]
enum Counted {
    Always,
    /// Otherwise it only happens for the pages that interrupts allocate.
    IfPreemptible,
    /// Something else notices it, or makes up for it.
    Never,
}

pub(super) struct Attachment {
    program: &'static str,
    pub tracepoint: &'static str,
    /// The group of its perf event, if it can be preempted and that matters.
    group: Option<&'static str>,
    counted: Counted,
}

const fn on(
    tracepoint: &'static str,
    program: &'static str,
    group: Option<&'static str>,
    counted: Counted,
) -> Attachment {
    Attachment { program, tracepoint, group, counted }
}

/// A call's end comes after its start, which it needs.
const REQUIRED: &[Attachment] = &[
    on("task_newtask", "task_created", Some("task"), Counted::Always),
    on("sched_process_exec", "program_replaced", Some("sched"), Counted::Always),
    on("sched_process_exit", "task_ended", Some("sched"), Counted::Always),
    on("mark_victim", "victim_chosen", None, Counted::Always),
    on("sys_enter", "syscall_entered", Some("raw_syscalls"), Counted::Never),
    on("sys_exit", "syscall_returned", Some("raw_syscalls"), Counted::Always),
];

pub(super) const FAULTS: &[Attachment] = &[
    on("page_fault_user", "page_faulted", None, Counted::Never),
    on("page_fault_kernel", "page_faulted", None, Counted::Never),
    on("mm_page_alloc", "page_allocated", Some("kmem"), Counted::IfPreemptible),
];

const CANDIDATES: &[Attachment] = &[on("cgroup_attach_task", "cgroup_changed", None, Counted::Never)];

/// A program, and how often it had been skipped at the last count.
struct Program(OwnedFd, u64);

impl Program {
    fn new_skips(&mut self) -> u64 {
        let now = command::skipped_runs(&self.0).unwrap_or(self.1);
        now - std::mem::replace(&mut self.1, now)
    }
}

/// Counts the events on this machine that no program has seen. The kernel doesn't say whose they were.
#[derive(Default)]
pub struct Skips {
    /// The programs of each tracepoint. An event is only missed if all of them are skipped.
    counted: Vec<Vec<Program>>,
    /// Closing these detaches the programs of perf events.
    links: Vec<OwnedFd>,
}

impl Skips {
    /// At most this many events have been missed since the last call.
    pub fn count_new(&mut self) -> u64 {
        self.counted.iter_mut().filter_map(|programs| programs.iter_mut().map(Program::new_skips).min()).sum()
    }

    fn attach(&mut self, ebpf: &mut Ebpf, attachments: &[Attachment], spares: bool) -> anyhow::Result<()> {
        attachments.iter().try_for_each(|attachment| {
            self.attach_one(ebpf, attachment, spares)
                .with_context(|| format!("can't attach to the tracepoint {}", attachment.tracepoint))
        })
    }

    /// The kernel runs a tracepoint's programs in the order in which they were attached.
    fn attach_one(&mut self, ebpf: &mut Ebpf, attachment: &Attachment, spares: bool) -> anyhow::Result<()> {
        let &Attachment { program, tracepoint, group, counted } = attachment;
        let mut programs = Vec::new();
        if let Some(group) = group.filter(|_| spares) {
            let first = descriptor(ebpf, &format!("{program}{FIRST}"))?;
            let event = Tracefs::open()?.id_in(group, tracepoint)?;
            self.links.push(perf::attach_program(event, first.as_fd(), 0)?);
            programs.push(Program(first, 0));
        }
        programs.push(attach_raw(ebpf, program, tracepoint)?);
        if matches!((counted, spares), (Counted::Always, _) | (Counted::IfPreemptible, true)) {
            self.counted.push(programs);
        }
        Ok(())
    }
}

fn attach_raw(ebpf: &mut Ebpf, name: &str, tracepoint: &str) -> anyhow::Result<Program> {
    <&mut RawTracePoint>::try_from(program(ebpf, name)?)?.attach(tracepoint)?;
    Ok(Program(descriptor(ebpf, name)?, 0))
}

/// Also returns why page faults can't be traced, if they can't.
pub(super) fn attach_all(
    ebpf: &mut Ebpf,
    options: &Options,
) -> anyhow::Result<(Skips, Option<anyhow::Error>)> {
    let mut skips = Skips::default();
    skips.attach(ebpf, REQUIRED, options.spares)?;
    let no_faults = skips.attach(ebpf, FAULTS, options.spares).err();
    if options.candidates {
        skips.attach(ebpf, CANDIDATES, options.spares)?;
    }
    // Nothing is followed yet.
    skips.count_new();
    Ok((skips, no_faults))
}
