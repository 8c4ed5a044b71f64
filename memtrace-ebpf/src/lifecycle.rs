//! Probes on fork, exec and exit. They keep the set of followed processes with no help from the daemon, so a
//! child is a member before its first instruction.

use aya_ebpf::{bindings::BPF_ANY, macros::raw_tracepoint, programs::RawTracePointContext};
use aya_log_ebpf::warn;
use memtrace_common::{
    maps::Process,
    record::{Exec, Exit, Fork, Header, flag, kind},
};

use crate::{
    kernel::{current_task, field, opaque},
    mapping,
    maps::{PROCESSES, count_loss, current_ids, followed, new_id},
    python,
    ring::{Share, Wake, emit, header},
    thread::{self, read_user},
};

const CLONE_VM: u64 = 0x100;
const CLONE_THREAD: u64 = 0x1_0000;

/// A set-uid exec drops a task's perf events, and a fork that races with an attach may not inherit them.
#[inline(always)]
fn scope_flag(task: u64) -> u16 {
    if field!(task, task_perf_context) == 0 { flag::OUT_OF_SCOPE } else { 0 }
}

#[raw_tracepoint(tracepoint = "task_newtask")]
fn task_created(context: RawTracePointContext) -> u32 {
    let (task, clone_flags): (u64, u64) = (context.arg(0), context.arg(1));
    if clone_flags & CLONE_THREAD != 0 {
        return 0;
    }
    let (parent_pid, tid) = current_ids();
    let Some(parent) = followed(parent_pid) else { return 0 };

    let (pid, image) = (field!(task, task_tgid as u32), new_id());
    let (books, shares) =
        if clone_flags & CLONE_VM == 0 { (image, 0) } else { (parent.books, flag::SHARES_MEMORY) };
    let header = header(kind::FORK, shares | scope_flag(task), parent.image, tid);
    let child =
        Process { image, books, forked_at: header.time, python: python::loaded_in(parent), ..*parent };
    if let Err(error) = PROCESSES.insert(pid, child, BPF_ANY.into()) {
        warn!(&context, "can't follow the new process {}: error {}", pid, error);
        count_loss(parent.image);
        return 0;
    }
    emit(parent.image, Share::Lifecycle, Wake::WhenFilling, |record| {
        *record = Fork { header, child: image, pid: pid.into() };
    });
    0
}

#[repr(C)]
struct ExecRecord<const CAPACITY: usize> {
    exec: Exec,
    arguments: [u8; CAPACITY],
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn program_replaced(context: RawTracePointContext) -> u32 {
    let (pid, tid) = current_ids();
    // A thread that execs takes over the process's id.
    thread::forget(context.arg::<u32>(1));
    let Some(process) = followed(pid) else { return 0 };

    let task = current_task();
    let mm = field!(task, task_mm);
    let start = field!(mm, mm_arg_start);
    let exec = Exec {
        header: header(kind::EXEC, scope_flag(task), process.image, tid),
        next: new_id(),
        arguments_len: field!(mm, mm_arg_end).wrapping_sub(start),
    };
    (process.image, process.books, process.space) = (exec.next, exec.next, exec.next);
    process.python.file_key = 0;
    if exec.arguments_len <= 1024 {
        send_exec::<1024>(&exec, start);
    } else {
        send_exec::<32_768>(&exec, start);
    }
    mapping::send_loaded(exec.next, mm);
    0
}

#[inline(always)]
fn send_exec<const CAPACITY: usize>(exec: &Exec, arguments: u64) {
    emit(exec.next, Share::Lifecycle, Wake::WhenFilling, |record: &mut ExecRecord<CAPACITY>| {
        record.exec = *exec;
        let len = opaque(exec.arguments_len).min(CAPACITY as u64);
        record.exec.arguments_len =
            if read_user(arguments, &mut record.arguments[..len as usize]) { len } else { 0 };
        if record.exec.arguments_len != exec.arguments_len {
            record.exec.header.flags |= flag::CUT;
        }
    });
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn task_ended(_: RawTracePointContext) -> u32 {
    let (pid, tid) = current_ids();
    let had_state = thread::forget(tid);
    let Some(&mut Process { image, books, .. }) = followed(pid) else { return 0 };
    if had_state {
        emit(books, Share::Lifecycle, Wake::WhenFilling, |record: &mut Header| {
            *record = header(kind::THREAD_EXIT, 0, books, tid);
        });
    }

    let task = current_task();
    let signal = field!(task, task_signal);
    // Several threads can each find that none is left. Only one of them can remove the entry.
    if field!(signal, signal_live as u32) == 0 && PROCESSES.remove(pid).is_ok() {
        let status = match field!(signal, signal_exit_code as u32) {
            0 => field!(task, task_exit_code as u32),
            status => status,
        };
        emit(image, Share::Lifecycle, Wake::WhenFilling, |record| {
            *record = Exit { header: header(kind::EXIT, 0, image, tid), status: status.into() };
        });
    }
    0
}
