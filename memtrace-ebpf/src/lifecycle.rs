//! Probes on fork, exec, exit and the out-of-memory killer. They keep the set of followed processes with no help from the daemon, so a
//! child is a member before its first instruction.

use aya_ebpf::{Global, bindings::BPF_ANY, macros::raw_tracepoint, programs::RawTracePointContext};
use aya_log_ebpf::warn;
use memtrace_common::{
    maps::{Loss, Process, heap},
    record::{Exec, Exit, Fork, Header, Standing, flag, kind},
};

use crate::{
    kernel::{current_task, field, opaque},
    mapping,
    maps::{PROCESSES, count_loss, current_ids, followed, new_id},
    preemption::{Turn, with_spare},
    python,
    ring::{Ring, Share, Wake, emit, header, wake_soon},
    tasks,
    thread::{self, read_user},
};

const CLONE_VM: u64 = 0x100;
const CLONE_THREAD: u64 = 0x1_0000;

/// Not 0 if the daemon chooses processes by their names, users or cgroups.
#[unsafe(no_mangle)]
static SENDS_CANDIDATES: Global<u64> = Global::new(0);

#[inline(always)]
fn standing(process: &Process) -> Standing {
    Standing { tree: process.tree, heap: process.heap.into() }
}

/// A set-uid exec drops a task's perf events, and a fork that races with an attach may not inherit them.
#[inline(always)]
fn scope_flag(task: u64) -> u16 {
    if field!(task, task_perf_context) == 0 { flag::OUT_OF_SCOPE } else { 0 }
}

with_spare!(task_created, task_created_spare = note_fork);
with_spare!(program_replaced, program_replaced_spare = note_exec);
with_spare!(task_ended, task_ended_spare = note_exit);

#[inline(always)]
fn note_fork(context: RawTracePointContext, turn: Turn) -> u32 {
    let (task, clone_flags): (u64, u64) = (context.arg(0), context.arg(1));
    if !turn.takes(|| field!(task, task_tid as u32).into()) {
        return 0;
    }
    let (parent_pid, tid) = current_ids();
    let Some(parent) = followed(parent_pid) else { return 0 };
    if clone_flags & CLONE_THREAD != 0 {
        tasks::send(kind::FORK, parent, [parent_pid, field!(task, task_tid as u32), tid]);
        return 0;
    }

    let (pid, image) = (field!(task, task_tgid as u32), new_id());
    let (books, heap_so_far, shares) = match clone_flags & CLONE_VM {
        0 => (image, parent.heap, 0),
        _ => (parent.books, parent.heap_so_far, flag::SHARES_MEMORY),
    };
    let header = header(kind::FORK, shares | scope_flag(task), parent.image, tid);
    let python = python::loaded_in(parent);
    let child = Process { image, books, heap_so_far, since: header.time, python, ..*parent };
    if let Err(error) = PROCESSES.insert(pid, child, BPF_ANY.into()) {
        warn!(&context, "can't follow the new process {}: error {}", pid, error);
        count_loss(parent.image, Loss::ProcessesFull);
        return 0;
    }
    emit(parent.image, Share::Lifecycle, Wake::WhenFilling, |record| {
        *record = Fork { header, child: image, pid: pid.into(), standing: standing(&child) };
    });
    tasks::send(kind::FORK, &child, [pid, pid, tid]);
    0
}

/// `BINPRM_FLAGS_ENFORCE_NONDUMP`: the user may run the file, and not read it.
const UNREADABLE_PROGRAM: u32 = 1;

#[repr(C)]
struct ExecRecord<const CAPACITY: usize> {
    exec: Exec,
    arguments: [u8; CAPACITY],
}

#[inline(always)]
fn note_exec(context: RawTracePointContext, turn: Turn) -> u32 {
    if !turn.takes(|| field!(current_task(), task_mm)) {
        return 0;
    }
    let (pid, tid) = current_ids();
    // A thread that execs takes over the process's id.
    thread::forget(context.arg::<u32>(1));
    let Some(process) = followed(pid) else { return offer(pid) };

    let task = current_task();
    let mm = field!(task, task_mm);
    let start = field!(mm, mm_arg_start);
    let credentials = field!(task, task_credentials);
    let uid = field!(credentials, credentials_uid as u32);
    let privileged = uid != field!(credentials, credentials_effective_uid as u32)
        || field!(credentials, credentials_gid as u32)
            != field!(credentials, credentials_effective_gid as u32)
        || field!(credentials, credentials_capabilities) != 0
        || field!(context.arg::<u64>(2), exec_flags as u32) & UNREADABLE_PROGRAM != 0;
    let exec = Exec {
        uid,
        privileged: privileged.into(),
        header: header(kind::EXEC, scope_flag(task), process.image, tid),
        next: new_id(),
        standing: standing(process),
        arguments_len: field!(mm, mm_arg_end).wrapping_sub(start),
    };
    (process.image, process.books, process.space) = (exec.next, exec.next, exec.next);
    (process.python.file_key, process.heap_so_far) = (0, process.heap);
    tasks::send(kind::EXEC, process, [pid, tid, context.arg(1)]);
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

#[inline(always)]
fn note_exit(_: RawTracePointContext, turn: Turn) -> u32 {
    if !turn.takes(current_task) {
        return 0;
    }
    let (pid, tid) = current_ids();
    let had_state = thread::forget(tid);
    let Some(process) = followed(pid) else { return 0 };
    let Process { image, books, .. } = *process;
    tasks::send(kind::EXIT, process, [pid, tid, 0]);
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

#[raw_tracepoint(tracepoint = "mark_victim")]
fn victim_chosen(context: RawTracePointContext) -> u32 {
    // It was a thread's id until Linux 6.9, and is its task since.
    let victim: u64 = context.arg(0);
    let pid = if victim >> 32 == 0 { victim as u32 } else { field!(victim, task_tgid as u32) };
    if let Some(&mut Process { books, .. }) = followed(pid) {
        emit(books, Share::Lifecycle, Wake::Now, |record: &mut Header| {
            *record = header(kind::OOM_KILL, 0, books, pid);
        });
    }
    0
}

#[raw_tracepoint(tracepoint = "cgroup_attach_task")]
fn cgroup_changed(context: RawTracePointContext) -> u32 {
    let pid = field!(context.arg::<u64>(2), task_tgid as u32);
    if followed(pid).is_none() { offer(pid) } else { 0 }
}

/// If the ring is full, the daemon finds the process at its next round.
#[inline(never)]
fn offer(pid: u32) -> u32 {
    if SENDS_CANDIDATES.load() != 0
        && let Some(ring) = Ring::with_room(size_of::<Header>() as u64, Share::Allocation, Wake::WhenFilling)
    {
        ring.send(&header(kind::CANDIDATE, 0, 0, pid), size_of::<Header>() as u64);
        wake_soon();
    }
    0
}

/// Not attached: the daemon runs it to give a process another tree or mode. Replacing the whole entry from outside
/// could undo an exec.
#[raw_tracepoint]
fn reassign(context: RawTracePointContext) -> u32 {
    let (pid, tree, heap): (u32, u64, u32) = (context.arg(0), context.arg(1), context.arg(2));
    if let Some(process) = followed(pid) {
        process.heap_so_far = heap | if process.heap == heap::OFF { 0 } else { process.heap_so_far };
        (process.tree, process.heap) = (tree, heap);
    }
    0
}
