//! Probes on the pages that the kernel allocates to meet page faults.
//!
//! A fault alone doesn't say what it costs: it may map the zero page, reuse a page that is no longer shared, or
//! take a huge one. The allocation that follows it does.

use aya_ebpf::{EbpfContext, macros::raw_tracepoint, programs::RawTracePointContext};
use memtrace_common::{
    maps::Tracepoint,
    paging::{WINDOW, sampled_page},
    record::{action, backing},
};

use crate::{
    arch::{Syscall, page_shift, syscall},
    fault::{self, Fault},
    kernel::{NOT_MAPPED, field, find_vma, now, offset, untyped},
    maps::{current_ids, followed},
    paging::{self, PageChange, VM_MAYSHARE, backing_of},
    preemption::{Program, first_program},
    ring::deliver_wake,
};

/// `__GFP_HIGHMEM | __GFP_MOVABLE`, as for the pages of processes and of files, and not the kernel's own.
const GFP_USER_PAGE: u32 = 0x0a;
const GFP_ZERO: u32 = 0x100;

first_program!(page_allocated_first, |context| {
    let event = untyped(context.as_ptr() as u64);
    let flags = field!(event, new_page_flags as u32);
    Program::First.count_event(Tracepoint::NewPage, flags);
    if is_user_page(flags) && field!(event, new_page_number) != u64::MAX {
        on_new_page(field!(event, new_page_order as u32), flags);
        deliver_wake();
    }
});

#[raw_tracepoint(tracepoint = "mm_page_alloc")]
fn page_allocated(context: RawTracePointContext) -> u32 {
    let (page, order, flags): (u64, u32, u32) = (context.arg(0), context.arg(1), context.arg(2));
    Program::Spare.count_event(Tracepoint::NewPage, flags);
    if page != 0 && is_user_page(flags) { on_new_page(order, flags) } else { 0 }
}

#[inline(always)]
fn is_user_page(flags: u32) -> bool {
    flags & GFP_USER_PAGE == GFP_USER_PAGE
}

/// Reports a new page, if it is for the thread's last fault and holds a sampled one.
///
/// The first and the spare program may both call this: whichever comes first takes the fault.
#[inline(always)]
fn on_new_page(order: u32, flags: u32) -> u32 {
    let (pid, tid) = current_ids();
    let Some(fault) = fault::take(tid) else { return 0 };
    let len = 1 << page_shift() << (order % 32);
    let address = fault.address & !(len - 1);
    if len < WINDOW && sampled_page(address).wrapping_sub(address) >= len {
        return 0;
    }
    let Some(process) = followed(pid) else { return 0 };
    let mut change =
        PageChange { address, len, began: now(), action: action::TOUCH, backing: 0, wants_stack: true };
    if describe(&fault, flags, &mut change) {
        paging::report(process, tid, &change, change.began);
    }
    0
}

/// Fills in what backs the page, and trims `change` to its mapping. False if the page was not allocated for the
/// fault, or belongs to the page cache.
#[inline(never)]
fn describe(fault: &Fault, flags: u32, change: &mut PageChange) -> bool {
    let entry = Syscall::current();
    let writes = fault.error & fault::WRITE != 0;
    // A fault that needed no page is still in its slot when a later system call allocates for the page cache.
    let is_current = match entry.number() {
        syscall::NONE => fault.error & fault::USER != 0,
        // The registers are still those of the old program.
        syscall::EXECVE | syscall::EXECVEAT => false,
        _ => fault.error & fault::USER == 0 && writes,
    };
    if !is_current || !entry.is_64_bit() {
        return false;
    }
    let mut found = VmaContext { change, shared: false, may_copy: true };
    match find_vma(fault.address, read_vma, &mut found) {
        0 => {}
        NOT_MAPPED => return false,
        // Another thread is changing the mappings. Nearly all such faults are on private memory.
        _ if writes => {}
        _ => return false,
    }
    let shared = found.shared;
    let was_present =
        fault.error & fault::PRESENT != 0 || (fault.error & fault::MAYBE_PRESENT != 0 && found.may_copy);
    let copies = was_present && flags & GFP_ZERO == 0;
    change.backing = match change.backing {
        backing::FILE if shared || !writes => return false,
        backing::FILE => backing::COPIED,
        backing::ANONYMOUS if copies && change.len == 1 << page_shift() => backing::COPIED,
        other => other,
    };
    true
}

struct VmaContext<'a> {
    change: &'a mut PageChange,
    shared: bool,
    /// Whether a fork has given its private pages to another process too.
    may_copy: bool,
}

#[inline(never)]
extern "C" fn read_vma(_task: u64, vma: u64, found: &mut VmaContext) -> i64 {
    let vma = untyped(vma);
    found.shared = field!(vma, vma_flags) & VM_MAYSHARE != 0;
    // A mapping that was never forked is its own parent, and its only child.
    let family = field!(vma, vma_family);
    found.may_copy = offset!(family_children) == 0
        || field!(family, family_parent) != family
        || field!(family, family_children) > 1;
    let change = &mut *found.change;
    let end = (change.address + change.len).min(field!(vma, vma_end));
    change.address = change.address.max(field!(vma, vma_start));
    change.len = end - change.address;
    change.backing = backing_of(field!(vma, vma_file), found.shared);
    0
}
