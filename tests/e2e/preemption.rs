//! Probes that are preempted, while other tasks run the same ones on that CPU.

use std::{
    fs,
    os::fd::{AsFd, AsRawFd},
};

use aya::programs::{ProgramInfo, loaded_programs};
use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_prog_info, bpf_prog_type};

use crate::support::{Daemon, IS_AARCH64, Sandbox, is_guest, skip};

/// `add r9, gs:[…]`, with which the kernel's compiler finds this CPU's stack. It has no other use for r9.
const FINDS_PRIVATE_STACK: &[u8] = &[0x65, 0x4c, 0x03, 0x0c, 0x25];

fn programs_of(daemon: &Daemon) -> Vec<ProgramInfo> {
    let open = fs::read_dir(format!("/proc/{}/fdinfo", daemon.pid())).unwrap();
    let facts: String = open.filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok()).collect();
    loaded_programs().flatten().filter(|it| facts.contains(&format!("prog_id:\t{}\n", it.id()))).collect()
}

/// Empty if the kernel keeps it to itself.
fn machine_code(program: &ProgramInfo) -> Vec<u8> {
    let descriptor = program.fd().unwrap();
    let mut code = vec![0; program.size_jitted() as usize];
    // SAFETY: all zero is valid for both structures, and what they point to outlives the call.
    unsafe {
        let mut info: bpf_prog_info = std::mem::zeroed();
        info.jited_prog_len = code.len() as u32;
        info.jited_prog_insns = code.as_mut_ptr() as u64;
        let mut attributes: bpf_attr = std::mem::zeroed();
        attributes.info.bpf_fd = descriptor.as_fd().as_raw_fd() as u32;
        attributes.info.info_len = size_of::<bpf_prog_info>() as u32;
        attributes.info.info = &raw mut info as u64;
        let command = bpf_cmd::BPF_OBJ_GET_INFO_BY_FD as i32;
        assert_eq!(libc::syscall(libc::SYS_bpf, command, &raw mut attributes, size_of::<bpf_attr>()), 0);
        if info.jited_prog_insns == 0 { Vec::new() } else { code }
    }
}

#[test]
fn no_uprobe_program_has_a_private_stack() {
    if IS_AARCH64 {
        need!(skip::<()>("it knows only x86-64's machine code"));
    }
    let sandbox = need!(Sandbox::new());
    let daemon = Daemon::start(&sandbox, &[]);
    let mut uprobes = Vec::new();
    let mut others = Vec::new();
    for program in programs_of(&daemon) {
        let code = machine_code(&program);
        if code.is_empty() {
            need!(skip::<()>("the kernel doesn't show its compiled programs; see kernel.kptr_restrict"));
        }
        let is_private = memchr::memmem::find(&code, FINDS_PRIVATE_STACK).is_some();
        let is_uprobe = program.program_type() == bpf_prog_type::BPF_PROG_TYPE_KPROBE;
        if is_uprobe { &mut uprobes } else { &mut others }
            .push((program.name_as_str().unwrap().to_owned(), is_private));
    }
    uprobes.sort();
    assert_eq!(uprobes, ["call_entered", "call_returned", "do_nothing"].map(|name| (name.to_owned(), false)));
    // A tracepoint's program is never run twice at once. In Debian's kernels, it shows that we would know a private
    // stack if we saw one.
    if is_guest() {
        let is_recent = procfs::KernelVersion::current().unwrap() >= procfs::KernelVersion::new(6, 13, 0);
        assert_eq!(others.iter().any(|(_, is_private)| *is_private), is_recent, "{others:?}");
    }
}

mod guest {
    use crate::support::{IS_AARCH64, Process, Report, Sandbox, stdout, succeed};

    const ROUNDS: u64 = 4000;

    /// Each worker of tests/programs/rivals.c, with its number and its function.
    fn workers(report: &Report) -> impl Iterator<Item = (u64, String, &Process)> {
        assert_eq!(report.processes.len(), 5);
        (1..)
            .zip(&report.processes[1..])
            .map(|(number, process)| (number, format!("worker_{number}"), process))
    }

    #[test]
    #[ignore = "needs a guest: cargo xtask vm"]
    fn system_calls_are_traced_with_fentry_unless_it_could_be_preempted() {
        let sandbox = need!(Sandbox::in_guest());
        let options = procfs::cmdline().unwrap();
        let is_preemptive = options.iter().any(|it| matches!(it.trim_end(), "preempt=full" | "preempt=lazy"));
        let found = stdout(&mut sandbox.ctl(&["doctor"]));
        let lacks_fentry =
            IS_AARCH64 && procfs::KernelVersion::current().unwrap() < procfs::KernelVersion::new(6, 4, 0);
        let expected = match (is_preemptive || lacks_fentry, IS_AARCH64) {
            (true, true) => "all calls; page faults with a kprobe",
            (true, false) => "all calls; page faults with tracepoints",
            (false, true) => "with fentry; page faults with fentry",
            (false, false) => "with fentry; page faults with tracepoints",
        };
        assert!(found.contains(expected), "{found}");
    }

    #[test]
    #[ignore = "needs a guest: cargo xtask vm"]
    fn busy_processes_on_one_cpu_keep_their_own_calls_and_stacks() {
        let sandbox = need!(Sandbox::in_guest());
        let program = sandbox.program("rivals");
        let report = sandbox.trace(&[&program, "heap", &ROUNDS.to_string()]);
        for (number, function, process) in workers(&report) {
            let heap = process.heap();
            assert_eq!(heap.counters, process.by(&function), "{heap:?}");
            assert_eq!(
                (heap.counters.allocated_count, heap.counters.live_bytes),
                (ROUNDS, ROUNDS * 10 * number)
            );
            assert!(
                heap.stacks.iter().all(|stack| stack.functions()[1] == "main" && !stack.truncated),
                "{heap:?}"
            );
        }

        // The kernel may skip a tracepoint's program and its spare too. The books are exact, or say so.
        succeed(&mut sandbox.traced(&[], &[&program, "maps", &ROUNDS.to_string()]));
        let report = sandbox.report();
        for (number, function, process) in workers(&report) {
            let mapped = process.domain("mapped", None).under(&function);
            let losses: Vec<_> = process.gaps.iter().filter(|gap| gap.kind == "lost_events").collect();
            assert!(losses.iter().all(|gap| gap.detail.contains("the kernel skipped")), "{losses:?}");
            assert!((ROUNDS * 9 / 10..=ROUNDS).contains(&mapped.allocated_count), "{mapped:?} {losses:?}");
            if losses.is_empty() {
                assert_eq!(
                    (mapped.allocated_count, mapped.live_bytes),
                    (ROUNDS, ROUNDS / 10 * procfs::page_size() * number)
                );
            }
        }
    }
}
