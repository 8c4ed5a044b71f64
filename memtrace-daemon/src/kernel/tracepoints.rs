//! Attaching the programs of tracepoints, and counting the runs that the kernel skips.

use std::os::fd::OwnedFd;

use anyhow::Context;
use aya::{Ebpf, programs::RawTracePoint};

use super::{Options, command, descriptor, program};

/// Added to a program's name, it gives that of its spare.
pub const SPARE: &str = "_spare";

/// What it means if the kernel skips a program, because it is already running on that CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfSkipped {
    /// An event may be lost, unless the spare has run.
    Loss,
    /// The same if the program was preempted. It is also skipped, harmlessly, for pages that interrupts allocate.
    LossIfPreempted,
    /// Something else notices or makes up for it, so it has no spare.
    Covered,
}

/// A program, its tracepoints, and what a skipped run means.
pub(super) struct Attachment(&'static str, pub &'static [&'static str], IfSkipped);

/// A call's end comes after its start, which it needs.
const REQUIRED: &[Attachment] = &[
    Attachment("task_created", &["task_newtask"], IfSkipped::Loss),
    Attachment("program_replaced", &["sched_process_exec"], IfSkipped::Loss),
    Attachment("task_ended", &["sched_process_exit"], IfSkipped::Loss),
    Attachment("victim_chosen", &["mark_victim"], IfSkipped::Covered),
    Attachment("syscall_entered", &["sys_enter"], IfSkipped::Covered),
    Attachment("syscall_returned", &["sys_exit"], IfSkipped::Loss),
];

pub(super) const FAULTS: &[Attachment] = &[
    Attachment("page_faulted", &["page_fault_user", "page_fault_kernel"], IfSkipped::Loss),
    Attachment("page_allocated", &["mm_page_alloc"], IfSkipped::LossIfPreempted),
];

const CANDIDATES: &[Attachment] =
    &[Attachment("cgroup_changed", &["cgroup_attach_task"], IfSkipped::Covered)];

const WAKING: &[Attachment] = &[Attachment("wake_daemon", &["sys_exit"], IfSkipped::Covered)];

/// Counts the events on this machine that no program has seen. The kernel doesn't say whose they were.
#[derive(Default)]
pub struct Skips {
    /// Each program with its spare, if it has one, and how often each had been skipped at the last count.
    groups: Vec<Vec<(OwnedFd, u64)>>,
}

impl Skips {
    /// At most this many events have been missed since the last call.
    pub fn count_new(&mut self) -> u64 {
        let since_last = |(program, before): &mut (OwnedFd, u64)| {
            let now = command::skipped_runs(program).unwrap_or(*before);
            now - std::mem::replace(before, now)
        };
        self.groups.iter_mut().filter_map(|group| group.iter_mut().map(since_last).min()).sum()
    }

    fn attach(&mut self, ebpf: &mut Ebpf, attachments: &[Attachment], spares: bool) -> anyhow::Result<()> {
        for &Attachment(name, tracepoints, if_skipped) in attachments {
            let spare = (spares && if_skipped != IfSkipped::Covered).then(|| format!("{name}{SPARE}"));
            let mut group = Vec::new();
            // The kernel runs them in the order in which they were attached.
            for name in [name].into_iter().chain(spare.as_deref()) {
                let program: &mut RawTracePoint = program(ebpf, name)?.try_into()?;
                for tracepoint in tracepoints {
                    program
                        .attach(tracepoint)
                        .with_context(|| format!("can't attach to the tracepoint {tracepoint}"))?;
                }
                group.push((descriptor(ebpf, name)?, 0));
            }
            if if_skipped == IfSkipped::Loss || spare.is_some() {
                self.groups.push(group);
            }
        }
        Ok(())
    }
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
    if options.spares {
        skips.attach(ebpf, WAKING, options.spares)?;
    }
    // Nothing is followed yet.
    skips.count_new();
    Ok((skips, no_faults))
}
