//! The two kinds of perf event through which a uprobe comes to life.
//!
//! The kernel puts a probe's breakpoints into every process in which some task holds an event of it, and runs
//! a program that is attached to any of its events for all of them. So the program goes on an event of its own,
//! and the traced tasks hold events that only mark the scope, and that their children inherit. A program on an
//! inherited event would be detached when the first child exits.

use std::{
    io,
    os::fd::{BorrowedFd, FromRawFd, OwnedFd},
    thread,
};

use perf_event_open_sys::{
    bindings::{
        PERF_COUNT_SW_DUMMY, PERF_FLAG_FD_CLOEXEC, PERF_SAMPLE_READ, PERF_SAMPLE_TID, PERF_TYPE_SOFTWARE,
        PERF_TYPE_TRACEPOINT, perf_event_attr,
    },
    perf_event_open,
};

use super::command;

const EVERY_TASK: u32 = u32::MAX;

fn owned(fd: i32) -> io::Result<OwnedFd> {
    // SAFETY: the callers pass the result of a call that makes a new descriptor.
    if fd < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { OwnedFd::from_raw_fd(fd) }) }
}

fn open(event: u64, tid: u32, adjust: impl FnOnce(&mut perf_event_attr)) -> io::Result<OwnedFd> {
    let size = size_of::<perf_event_attr>() as u32;
    let mut attributes =
        perf_event_attr { size, type_: PERF_TYPE_TRACEPOINT, config: event, ..Default::default() };
    attributes.set_disabled(1);
    adjust(&mut attributes);
    // An event with no task needs a CPU, although its breakpoints are for all.
    let cpu = if tid == EVERY_TASK { 0 } else { -1 };
    // SAFETY: the attributes are initialized and have the size that they say.
    owned(unsafe { perf_event_open(&mut attributes, tid as i32, cpu, -1, PERF_FLAG_FD_CLOEXEC.into()) })
}

/// Brings the thread `tid`, and every thread and process that it goes on to start, into the event's scope.
///
/// The kernel saves work by swapping equal sets of events between a parent and its child, after which the child's
/// exit takes the parent's scope with it. `unswappable` asks for samples of a kind that rules the swap out.
pub fn open_scope(event: u64, tid: u32, unswappable: bool) -> io::Result<OwnedFd> {
    open(event, tid, |attributes| {
        attributes.set_inherit(1);
        if unswappable {
            attributes.sample_type = u64::from(PERF_SAMPLE_READ | PERF_SAMPLE_TID);
        }
    })
}

/// Keeps the thread `tid` in the event's scope whatever becomes of what it has inherited. It is not passed on, which
/// also keeps the events of its later children from being swapped.
pub fn open_pin(event: u64, tid: u32) -> io::Result<OwnedFd> {
    open(event, tid, |_| {})
}

/// Brings every process on the machine into the event's scope.
pub fn open_everywhere(event: u64) -> io::Result<OwnedFd> {
    open(event, EVERY_TASK, |_| {})
}

/// Runs `work` on a thread that then ends. Events that it opens on itself put no process in scope after that.
fn on_passing_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, work)?.join().map_err(|_| io::ErrorKind::Other)?
    })
}

fn open_dummy(tid: u32, adjust: impl FnOnce(&mut perf_event_attr)) -> io::Result<OwnedFd> {
    open(PERF_COUNT_SW_DUMMY.into(), tid, |attributes| {
        attributes.type_ = PERF_TYPE_SOFTWARE;
        adjust(attributes);
    })
}

/// An event that does nothing but, by not being passed on, keep those of the thread's children from being swapped.
pub fn open_marker(tid: u32) -> io::Result<OwnedFd> {
    open_dummy(tid, |_| {})
}

/// Whether [`open_scope`] accepts `unswappable`, as Linux does from 6.12.
pub fn has_unswappable_scopes() -> bool {
    let opened = open_dummy(0, |attributes| {
        attributes.set_inherit(1);
        // So that it can be asked without root.
        attributes.set_exclude_kernel(1);
        attributes.sample_type = u64::from(PERF_SAMPLE_READ | PERF_SAMPLE_TID);
    });
    opened.is_ok()
}

/// Makes `program` run, with `cookie`, for every task in the event's scope, until the result is closed.
pub fn attach_program(event: u64, program: BorrowedFd, cookie: u64) -> io::Result<OwnedFd> {
    on_passing_thread(|| {
        // This flag also keeps the kernel from putting the breakpoints into our own memory meanwhile.
        let holder = open(event, 0, |attributes| attributes.set_enable_on_exec(1))?;
        command::link(program, &holder, cookie)
    })
}
