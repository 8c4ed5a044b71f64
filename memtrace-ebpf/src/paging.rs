//! Sending what happens to ranges and pages.

use memtrace_common::{
    PAGE_SIZE,
    maps::{Loss, Process},
    record::{NO_STACK, Paging, backing, kind},
};

use crate::{
    arch::{Syscall, page_shift},
    kernel::{current_task, field, offset},
    maps::count_loss,
    meter,
    ring::{Priority, Wake, emit, header},
    thread::{self, Probe},
    walk,
};

// The magic numbers of the file systems that are held in memory.
const TMPFS: u64 = 0x0102_1994;
const HUGETLBFS: u64 = 0x9584_58f6;

/// The device number of `/dev/zero`, as the kernel holds it.
const DEV_ZERO: u32 = 1 << 20 | 5;

/// In a mapping's flags: it was made with `MAP_SHARED`.
pub const VM_MAYSHARE: u64 = 0x80;

/// See the fields of [`Paging`].
#[derive(Default)]
pub struct PageChange {
    pub address: u64,
    pub len: u64,
    pub began: u64,
    pub action: u16,
    pub backing: u16,
    pub wants_stack: bool,
}

/// The [`backing`] of a mapping. `file` is the address of its `struct file`, or 0 if it has none.
#[inline(never)]
pub fn backing_of(file: u64, shared: bool) -> u16 {
    if file != 0 {
        let inode = field!(file, file_inode);
        let device = field!(inode, inode_device as u32);
        let in_memory =
            matches!(field!(field!(inode, inode_file_system), file_system_magic), TMPFS | HUGETLBFS);
        if device != DEV_ZERO {
            return if shared && in_memory && device == 0 { backing::SHARED } else { backing::FILE };
        }
    }
    if shared { backing::SHARED } else { backing::ANONYMOUS }
}

/// A length, rounded up to the kernel's pages.
#[inline(always)]
pub fn whole_pages(len: u64) -> u64 {
    let last = (1 << page_shift()) - 1;
    len.wrapping_add(last) & !last
}

/// A number of the kernel's pages, in the units of [`PAGE_SIZE`] that records count in.
#[inline(always)]
pub fn small_pages(pages: u64) -> u64 {
    pages << (page_shift() - PAGE_SIZE.ilog2())
}

/// Fills in [`Paging::resident`] from the address of a `struct mm_struct`.
#[inline(always)]
pub fn count_resident(mm: u64, pages: &mut [u32; 3]) {
    let mm = if offset!(mm_private_pages) == 0 { 0 } else { mm };
    // The kernel's counts lag behind each CPU's own, so one can be negative.
    pages[0] = small_pages(field!(mm, mm_private_pages as i64).max(0) as u64) as u32;
    pages[1] = small_pages(field!(mm, mm_shared_pages as i64).max(0) as u64) as u32;
    pages[2] = small_pages(field!(mm, mm_file_pages as i64).max(0) as u64) as u32;
}

/// Sends the change and, if it wants one, the stack from which the thread has entered the kernel. The time since
/// `started` is charged to the process's tree.
#[inline(always)]
pub fn report(process: &Process, tid: u32, change: &PageChange, started: u64) {
    let mut stack = Ok(NO_STACK);
    if change.wants_stack {
        stack = thread::get_or_create(tid).ok_or(Loss::NoThreadState).and_then(|thread| {
            Syscall::current().save_frame(&mut thread.stack.walk.registers);
            walk::capture(thread, process, tid, Probe::Tracepoint).ok_or(Loss::RingFull)
        });
    }
    match stack {
        Ok(stack) => send(process, tid, change, stack),
        Err(cause) => count_loss(process.books, cause),
    }
    meter::charge_since(process, started);
}

#[inline(never)]
pub fn send(process: &Process, tid: u32, change: &PageChange, stack: u64) {
    emit(process.books, Priority::Allocation, Wake::WhenFilling, |record: &mut Paging| {
        record.header = header(kind::PAGING, 0, process.books, tid);
        record.address = change.address;
        record.len = change.len;
        record.began = change.began;
        record.stack = stack;
        record.action = change.action;
        record.backing = change.backing;
        let mm = field!(current_task(), task_mm);
        record.peak_pages = small_pages(field!(mm, mm_peak_pages));
        count_resident(mm, &mut record.resident);
    });
    crate::recorder::note_trap(process);
}
