//! Probes on fork, exec, exit and the out-of-memory killer. They keep the set of followed processes with no help
//! from the daemon, so a child is followed before its first instruction.

use aya_ebpf::{
    EbpfContext, Global, bindings::BPF_ANY, macros::raw_tracepoint, programs::RawTracePointContext,
};
use aya_log_ebpf::warn;
use memtrace_common::{
    maps::{Loss, Process, Tracepoint, heap},
    record::{Exec, Exit, Fork, Header, Standing, flag, kind},
};

use crate::{
    kernel::{current_task, field, offset, opaque, untyped},
    mapping,
    maps::{PROCESSES, count_loss, current_ids, followed, new_id},
    paging::{count_resident, small_pages},
    preemption::{Program, first_program},
    python,
    ring::{Priority, Ring, Wake, emit, header, wake_soon},
    tasks, thread,
    user::read_user,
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

/// [`flag::OUT_OF_SCOPE`] if the task has no perf events, so that no uprobe fires in it. A set-uid exec drops them,
/// and a fork that races with an attach may not inherit them.
#[inline(always)]
fn scope_flag(task: u64) -> u16 {
    if field!(task, task_perf_context) == 0 { flag::OUT_OF_SCOPE } else { 0 }
}

first_program!(task_created_first, |context| {
    let event = untyped(context.as_ptr() as u64);
    let tid = field!(event, new_task_tid as u32);
    // The event doesn't point to the new task, so look at the running task's youngest child. With CLONE_PARENT the new
    // task is not among those, and the running task stands in for it, since that is whose perf events it inherits.
    let child = field!(current_task(), task_last_child).wrapping_sub(offset!(task_sibling));
    let task = if field!(child, task_tid as u32) == tid { child } else { current_task() };
    on_fork(&context, task, tid, field!(event, new_task_flags), Program::First);
});

#[raw_tracepoint(tracepoint = "task_newtask")]
fn task_created(context: RawTracePointContext) -> u32 {
    let task: u64 = context.arg(0);
    on_fork(&context, task, field!(task, task_tid as u32), context.arg(1), Program::Spare)
}

#[inline(always)]
fn on_fork(context: &impl EbpfContext, task: u64, new_tid: u32, clone_flags: u64, program: Program) -> u32 {
    program.count_event(Tracepoint::Fork, 0);
    if !program.handles(|| new_tid.into()) {
        return 0;
    }
    let (parent_pid, tid) = current_ids();
    let Some(parent) = followed(parent_pid) else { return 0 };
    if clone_flags & CLONE_THREAD != 0 {
        tasks::send(kind::FORK, parent, [parent_pid, new_tid, tid]);
        return 0;
    }

    let pid = new_tid;
    let image = new_id();
    let (books, heap_so_far, shares) = match clone_flags & CLONE_VM {
        0 => (image, parent.heap, 0),
        _ => (parent.books, parent.heap_so_far, flag::SHARES_MEMORY),
    };
    let header = header(kind::FORK, shares | scope_flag(task), parent.image, tid);
    let python = python::loaded_in(parent);
    let child = Process { image, books, heap_so_far, since: header.time, python, ..*parent };
    if let Err(error) = PROCESSES.insert(pid, child, BPF_ANY.into()) {
        warn!(context, "can't follow the new process {}: error {}", pid, error);
        count_loss(parent.image, Loss::ProcessesFull);
        return 0;
    }
    emit(parent.image, Priority::Lifecycle, Wake::WhenFilling, |record: &mut Fork| {
        record.header = header;
        record.child = image;
        record.pid = pid.into();
        record.standing = standing(&child);
        record.padding = 0;
        count_resident(field!(task, task_mm), &mut record.resident);
    });
    tasks::send(kind::FORK, &child, [pid, pid, tid]);
    0
}

/// Whether the task's user may read its memory. They may not if its program is one that they can run but not read.
#[inline(always)]
fn is_dumpable(task: u64, mm: u64) -> bool {
    const BY_OWNER: u32 = 1;
    match offset!(task_exec_state) {
        0 => field!(mm, mm_flags as u32) & 3 == BY_OWNER,
        _ => field!(field!(task, task_exec_state), exec_state_dumpable as u32) == BY_OWNER,
    }
}

/// A reservation in a ring must have a constant size, so there is one for short command lines and one for long.
#[repr(C)]
struct ExecRecord<const CAPACITY: usize> {
    exec: Exec,
    arguments: [u8; CAPACITY],
}

first_program!(program_replaced_first, |context| {
    on_exec(field!(untyped(context.as_ptr() as u64), exec_old_tid as u32), Program::First);
});

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn program_replaced(context: RawTracePointContext) -> u32 {
    on_exec(context.arg(1), Program::Spare)
}

#[inline(always)]
fn on_exec(old_tid: u32, program: Program) -> u32 {
    program.count_event(Tracepoint::Exec, 0);
    if !program.handles(|| field!(current_task(), task_mm)) {
        return 0;
    }
    let (pid, tid) = current_ids();
    // A thread that execs takes over the process's id.
    thread::forget(old_tid);
    let Some(process) = followed(pid) else { return send_candidate(pid) };

    let task = current_task();
    let mm = field!(task, task_mm);
    let start = field!(mm, mm_arg_start);
    let credentials = field!(task, task_credentials);
    let uid = field!(credentials, credentials_uid as u32);
    let privileged = uid != field!(credentials, credentials_effective_uid as u32)
        || field!(credentials, credentials_gid as u32)
            != field!(credentials, credentials_effective_gid as u32)
        || field!(credentials, credentials_capabilities) != 0
        || !is_dumpable(task, mm);
    let exec = Exec {
        uid,
        privileged: privileged.into(),
        header: header(kind::EXEC, scope_flag(task), process.image, tid),
        next: new_id(),
        standing: standing(process),
        peak_pages: small_pages(field!(field!(task, task_signal), signal_peak_pages)),
        arguments_len: field!(mm, mm_arg_end).wrapping_sub(start),
    };
    process.image = exec.next;
    process.books = exec.next;
    process.space = exec.next;
    process.python.file_key = 0;
    process.mark_offset = 0;
    process.heap_so_far = process.heap;
    tasks::send(kind::EXEC, process, [pid, tid, old_tid]);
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
    emit(exec.next, Priority::Lifecycle, Wake::WhenFilling, |record: &mut ExecRecord<CAPACITY>| {
        record.exec = *exec;
        let len = opaque(exec.arguments_len).min(CAPACITY as u64);
        record.exec.arguments_len =
            if read_user(arguments, &mut record.arguments[..len as usize]) { len } else { 0 };
        if record.exec.arguments_len != exec.arguments_len {
            record.exec.header.flags |= flag::CUT;
        }
    });
}

first_program!(task_ended_first, |_| {
    on_exit(Program::First);
});

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn task_ended(_: RawTracePointContext) -> u32 {
    on_exit(Program::Spare)
}

#[inline(always)]
fn on_exit(program: Program) -> u32 {
    program.count_event(Tracepoint::Exit, 0);
    if !program.handles(current_task) {
        return 0;
    }
    let (pid, tid) = current_ids();
    let had_state = thread::forget(tid);
    let Some(process) = followed(pid) else { return 0 };
    let Process { image, books, .. } = *process;
    tasks::send(kind::EXIT, process, [pid, tid, 0]);
    if had_state {
        emit(books, Priority::Lifecycle, Wake::WhenFilling, |record: &mut Header| {
            *record = header(kind::THREAD_EXIT, 0, books, tid);
        });
    }

    let task = current_task();
    let signal = field!(task, task_signal);
    // Several exiting threads can each see that no thread is alive. Only the one that removes the entry reports the exit.
    if field!(signal, signal_live as u32) == 0 && PROCESSES.remove(pid).is_ok() {
        let status = match field!(signal, signal_exit_code as u32) {
            0 => field!(task, task_exit_code as u32),
            status => status,
        };
        emit(image, Priority::Lifecycle, Wake::WhenFilling, |record| {
            let peak_pages = small_pages(field!(signal, signal_peak_pages));
            *record = Exit { header: header(kind::EXIT, 0, image, tid), status: status.into(), peak_pages };
        });
    }
    0
}

#[raw_tracepoint(tracepoint = "mark_victim")]
fn victim_chosen(context: RawTracePointContext) -> u32 {
    // The argument was a thread id until Linux 6.9, and is a pointer to its `task_struct` since.
    let victim: u64 = context.arg(0);
    let pid = if victim >> 32 == 0 { victim as u32 } else { field!(victim, task_tgid as u32) };
    if let Some(&mut Process { books, .. }) = followed(pid) {
        emit(books, Priority::Lifecycle, Wake::Now, |record: &mut Header| {
            *record = header(kind::OOM_KILL, 0, books, pid);
        });
    }
    0
}

#[raw_tracepoint(tracepoint = "cgroup_attach_task")]
fn cgroup_changed(context: RawTracePointContext) -> u32 {
    let pid = field!(context.arg::<u64>(2), task_tgid as u32);
    if followed(pid).is_none() { send_candidate(pid) } else { 0 }
}

/// Tells the daemon of a process that is not followed, and may now match its selection. If the ring is full, the
/// daemon finds the process when it next scans `/proc`.
#[inline(never)]
fn send_candidate(pid: u32) -> u32 {
    if SENDS_CANDIDATES.load() != 0
        && let Some(ring) =
            Ring::with_room(size_of::<Header>() as u64, Priority::Allocation, Wake::WhenFilling)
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
        process.tree = tree;
        process.heap = heap;
    }
    0
}
