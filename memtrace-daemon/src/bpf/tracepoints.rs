//! Attaching the programs of tracepoints.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use aya::{Ebpf, programs::RawTracePoint};
use memtrace_common::maps::Tracepoint;

use super::{
    Options, Tracefs, faults, perf,
    programs::{descriptor, program},
    skips::Programs,
    syscalls::Hooks,
};

/// Added to a program's name, it gives that of the one that goes ahead of it where tracepoints can be preempted.
/// `preemption.rs`, among the programs, says why.
pub const FIRST: &str = "_first";

pub(super) struct Attachment {
    program: &'static str,
    pub tracepoint: &'static str,
    /// The group of its perf event, if it can be preempted and that matters.
    group: Option<&'static str>,
    /// `None` if something else notices a skipped run, or makes up for it.
    counted: Option<Tracepoint>,
}

const fn on(
    tracepoint: &'static str,
    program: &'static str,
    group: Option<&'static str>,
    counted: Option<Tracepoint>,
) -> Attachment {
    Attachment { program, tracepoint, group, counted }
}

const REQUIRED: &[Attachment] = &[
    on("task_newtask", "task_created", Some("task"), Some(Tracepoint::Fork)),
    on("sched_process_exec", "program_replaced", Some("sched"), Some(Tracepoint::Exec)),
    on("sched_process_exit", "task_ended", Some("sched"), Some(Tracepoint::Exit)),
    on("mark_victim", "victim_chosen", None, None),
];

/// A call's end comes after its start, which it needs.
const EVERY_CALL: &[Attachment] = &[
    on("sys_enter", "syscall_entered", Some("raw_syscalls"), None),
    on("sys_exit", "syscall_returned", Some("raw_syscalls"), Some(Tracepoint::SystemCallEnd)),
];

pub(super) const NEW_PAGES: Attachment =
    on("mm_page_alloc", "page_allocated", Some("kmem"), Some(Tracepoint::NewPage));

const CANDIDATES: &[Attachment] = &[on("cgroup_attach_task", "cgroup_changed", None, None)];

#[derive(Default)]
pub(super) struct Attached {
    /// Those whose skipped runs are a loss.
    pub counted: Vec<Programs>,
    /// Closing these detaches the programs of perf events.
    pub links: Vec<OwnedFd>,
    /// Why page faults can't be traced, if they can't.
    pub no_faults: Option<anyhow::Error>,
}

impl Attached {
    pub fn all(ebpf: &mut Ebpf, options: &Options, hooks: &mut Hooks) -> anyhow::Result<Self> {
        let mut attached = Self::default();
        attached.add_all(ebpf, REQUIRED, options.spares)?;
        let of_calls = hooks.attach(ebpf, &mut attached.links);
        match of_calls.with_context(|| format!("can't trace system calls with {}", hooks.describe()))? {
            Some(programs) => attached.counted.push(programs),
            None => attached.add_all(ebpf, EVERY_CALL, options.spares)?,
        }
        attached.no_faults = faults::attach(ebpf, options)
            .and_then(|_| attached.add_all(ebpf, &[NEW_PAGES], options.spares))
            .err();
        if options.candidates {
            attached.add_all(ebpf, CANDIDATES, options.spares)?;
        }
        Ok(attached)
    }

    fn add_all(&mut self, ebpf: &mut Ebpf, attachments: &[Attachment], spares: bool) -> anyhow::Result<()> {
        attachments.iter().try_for_each(|attachment| {
            self.add(ebpf, attachment, spares)
                .with_context(|| format!("can't attach to the tracepoint {}", attachment.tracepoint))
        })
    }

    /// The kernel runs a tracepoint's programs in the order in which they were attached.
    fn add(&mut self, ebpf: &mut Ebpf, attachment: &Attachment, spares: bool) -> anyhow::Result<()> {
        let &Attachment { program: name, tracepoint, group, counted } = attachment;
        let mut first = None;
        if let Some(group) = group.filter(|_| spares) {
            let event = Tracefs::open()?.id_in(group, tracepoint)?;
            let first = first.insert(descriptor(ebpf, &format!("{name}{FIRST}"))?);
            self.links.push(perf::attach_program(event, first.as_fd(), 0)?);
        }
        <&mut RawTracePoint>::try_from(program(ebpf, name)?)?.attach(tracepoint)?;
        // With no preemption, it is only skipped for the pages that interrupts allocate.
        if let Some(tracepoint) = counted.filter(|&it| spares || it != Tracepoint::NewPage) {
            self.counted.push(Programs { tracepoint, first, last: vec![descriptor(ebpf, name)?] });
        }
        Ok(())
    }
}
