//! Copying the rest of a stack to the daemon, which has the unwind information that the kernel lacks.

use memtrace_common::{
    MAX_STACK_COPY, PAGE_SIZE,
    arch::{Memory, ucontext},
};

use crate::{
    kernel::{CONTINUE, STOP, current_task, field, find_vma, repeat, untyped},
    ring::{Priority, Ring, Wake},
    thread::{CopyRange, Thread},
};

const PAGE: u64 = PAGE_SIZE as u64;

/// A leaf function can save registers this far below the stack pointer.
const RED_ZONE: u64 = 128;

/// Sends the pages above the walk's last frame. False if the ring can't spare the room.
#[inline(never)]
pub fn send_pages(thread: &mut Thread) -> bool {
    let sp = thread.stack.walk.registers.sp;
    let task = current_task();
    let start = field!(task, task_signal_stack);
    let size = field!(task, task_signal_stack_size);
    if sp.wrapping_sub(start) >= size {
        return send_stack(thread, sp, u64::MAX);
    }
    // A handler on the alternate signal stack has its callers on another stack.
    thread.span =
        CopyRange { next: sp & !15, end: start + size, signal_stack: [start, size], interrupted: 0 };
    repeat((MAX_STACK_COPY / 16) as u32, check_signal_context, &mut &mut *thread);
    let interrupted = thread.span.interrupted;
    send_stack(thread, sp, start + size) && (interrupted == 0 || send_stack(thread, interrupted, u64::MAX))
}

/// Sends the pages from `sp` up to `limit` or the end of the stack, whichever comes first.
#[inline(never)]
fn send_stack(thread: &mut Thread, sp: u64, limit: u64) -> bool {
    thread.span.next = sp.saturating_sub(RED_ZONE) & !7;
    thread.span.end = limit.min(sp.saturating_add(MAX_STACK_COPY as u64));
    // If the mapping can't be looked up just now, we copy more than we need.
    find_vma(sp, stop_at_end_of_mapping, &mut &mut *thread);
    // The main thread's frames end at the program's arguments, and its environment can take many pages.
    let arguments = field!(field!(current_task(), task_mm), mm_start_stack);
    if sp <= arguments {
        thread.span.end = thread.span.end.min(arguments + 16);
    }
    let len = thread.span.end.wrapping_sub(thread.span.next);
    if Ring::with_room(len, Priority::StackCopy, Wake::WhenFilling).is_none() {
        return false;
    }
    repeat((len / PAGE + 2) as u32, send_page, &mut &mut *thread);
    thread.span.next >= thread.span.end
}

#[inline(never)]
extern "C" fn stop_at_end_of_mapping(_task: u64, vma: u64, thread: &mut &mut Thread) -> i64 {
    thread.span.end = thread.span.end.min(field!(untyped(vma), vma_end));
    0
}

#[inline(always)]
fn send_page(_: u64, thread: &mut &mut Thread) -> i64 {
    let Thread { span, window, stack, .. } = &mut **thread;
    let end = ((span.next | (PAGE - 1)) + 1).min(span.end);
    if span.next >= end || !window.send(&stack.walk.header, span.next, end - span.next) {
        return STOP;
    }
    span.next = end;
    CONTINUE
}

/// Checks one address for the `ucontext_t` of the signal that switched stacks. The kernel records the
/// alternate stack in it, which makes it easy to recognize.
#[inline(always)]
fn check_signal_context(_: u64, thread: &mut &mut Thread) -> i64 {
    let Thread { span, window, .. } = &mut **thread;
    let context = span.next;
    span.next = context + 16;
    let [start, size] = span.signal_stack;
    if window.word(context + ucontext::SIGNAL_STACK) == Some(start)
        && window.word(context + ucontext::SIGNAL_STACK_SIZE) == Some(size)
        && let Some(sp) = window.word(context + ucontext::SP)
        && sp.wrapping_sub(start) >= size
    {
        // The outermost frame is the true one: those below it may be left over from earlier signals.
        span.interrupted = sp;
    }
    if span.next < span.end { CONTINUE } else { STOP }
}
