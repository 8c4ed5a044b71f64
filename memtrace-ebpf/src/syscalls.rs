//! Probes on the system calls that map and unmap memory. `syscall_hooks` has the programs that run them.

use aya_ebpf::{bindings::BPF_ANY, macros::map, maps::HashMap};
use memtrace_common::{
    hash::mix,
    maps::{DAEMON_ID_BIT, Loss, Process, Tracepoint},
    record::{NO_STACK, action, backing},
};

use crate::{
    arch::{Syscall, page_shift, syscall},
    kernel::{current_task, field, find_vma, now, open_file, untyped},
    mapping,
    maps::{count_loss, current_ids, followed},
    mman::{
        MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_POPULATE_WRITE, MADV_REMOVE, MAP_ANONYMOUS, MAP_HUGETLB,
        MAP_LOCKED, MAP_POPULATE, MAP_SHARED, MREMAP_DONTUNMAP, PROT_WRITE,
    },
    paging::{self, PageChange, VM_MAYSHARE, backing_of, whole_pages},
    preemption::Program,
};

/// For this many nanoseconds after the daemon finds a running process, a call that returns without a recorded entry
/// is taken to have begun before the trace, and is no loss.
const ATTACH_GRACE: u64 = 1_000_000_000;

/// For each thread that is in a call that can release memory: when it began, and where the break was.
#[map]
static ENTERED: HashMap<u32, [u64; 2]> = HashMap::with_max_entries(16_384, 0);

/// Whether the system call can release memory.
#[inline(always)]
fn releases(number: u64) -> bool {
    matches!(number, syscall::MUNMAP | syscall::MREMAP | syscall::BRK | syscall::MADVISE | syscall::SHMDT)
}

#[inline(always)]
pub fn on_syscall_entry(number: u64, program: Program) -> u32 {
    if !releases(number) && number != syscall::EXIT_GROUP {
        return 0;
    }
    let call = Syscall::current();
    let (pid, tid) = current_ids();
    let Some(process) = followed(pid).filter(|_| call.is_64_bit()) else { return 0 };
    if !program.handles(|| mix(number, call.argument(0))) {
        return 0;
    }
    if number == syscall::EXIT_GROUP {
        paging::send(process, tid, &PageChange { action: action::COUNT, ..PageChange::default() }, NO_STACK);
        return 0;
    }
    // If this fails, the return counts the loss.
    let _ = ENTERED.insert(tid, [now(), field!(field!(current_task(), task_mm), mm_break)], BPF_ANY.into());
    if number == syscall::MREMAP {
        let address = call.argument(0);
        let len = whole_pages(call.argument(1));
        paging::send(
            process,
            tid,
            &PageChange { address, len, action: action::BEGIN_MOVE, ..PageChange::default() },
            NO_STACK,
        );
    }
    0
}

#[inline(always)]
pub fn on_syscall_return(program: Program, result: impl FnOnce(Syscall) -> u64) -> u32 {
    program.count_event(Tracepoint::SystemCallEnd, 0);
    let number = Syscall::current_number();
    if !releases(number)
        && !matches!(number, syscall::MMAP | syscall::SHMAT | syscall::MPROTECT | syscall::PKEY_MPROTECT)
    {
        return 0;
    }
    let call = Syscall::current();
    let result = result(call);
    if !program.handles(|| mix(mix(number, result), call.argument(0))) {
        return 0;
    }
    let (pid, tid) = current_ids();
    let mut change = PageChange::default();
    // The entry is removed whether or not the process is still followed. `change.address` carries the old break to
    // `describe`, which replaces it.
    // SAFETY: the value is copied at once.
    if let Some(&entered) = unsafe { ENTERED.get(tid) } {
        [change.began, change.address] = entered;
        let _ = ENTERED.remove(tid);
    }
    let Some(process) = followed(pid).filter(|_| call.is_64_bit()) else { return 0 };
    let started = now();
    if !has_failed(result) {
        mapping::send_new_code(process, call, number, result);
    }
    if describe(process, call, number, result, &mut change) {
        paging::report(process, tid, &change, started);
    }
    0
}

#[inline(always)]
fn has_failed(result: u64) -> bool {
    result > -4096i64 as u64
}

/// Fills in `change` from a system call that has returned. False if it has changed nothing that we count.
#[inline(never)]
fn describe(process: &Process, call: Syscall, number: u64, result: u64, change: &mut PageChange) -> bool {
    if releases(number) && change.began == 0 {
        // A call that was under way when the process was first followed is older than the trace.
        if process.image & DAEMON_ID_BIT == 0 || now() > process.since + ATTACH_GRACE {
            count_loss(process.books, Loss::Skipped);
        }
        return false;
    }
    let old_break = whole_pages(change.address);
    change.address = call.argument(0);
    change.len = whole_pages(call.argument(1));
    change.action = match number {
        syscall::MMAP | syscall::MREMAP | syscall::SHMAT if has_failed(result) => action::FAIL,
        _ if has_failed(result) => return false,
        syscall::MMAP => describe_mmap(call, result, change),
        syscall::MREMAP => {
            find_vma(result, read_vma, change);
            change.address = result;
            change.len = whole_pages(call.argument(2));
            if call.argument(3) & MREMAP_DONTUNMAP == 0 { action::MOVE } else { action::MOVE_PAGES }
        }
        syscall::SHMAT if find_vma(result, read_vma, change) == 0 => {
            change.address = result;
            action::MAP
        }
        syscall::SHMAT => {
            count_loss(process.books, Loss::Unreadable);
            return false;
        }
        syscall::MUNMAP => action::UNMAP,
        syscall::SHMDT => {
            change.len = 0;
            action::UNMAP
        }
        // brk fails by returning the old break.
        syscall::BRK if change.address > result => action::FAIL,
        syscall::BRK => {
            let new_break = whole_pages(result);
            change.address = old_break.min(new_break);
            change.len = old_break.abs_diff(new_break);
            if change.len == 0 {
                return false;
            }
            if new_break > old_break { action::MAP } else { action::UNMAP }
        }
        syscall::MADVISE => match call.argument(2) as u32 {
            MADV_DONTNEED | MADV_REMOVE | MADV_DONTNEED_LOCKED => action::DISCARD,
            MADV_POPULATE_WRITE => action::TOUCH,
            _ => return false,
        },
        _ => return false,
    };
    change.wants_stack = !matches!(change.action, action::UNMAP | action::DISCARD);
    true
}

#[inline(always)]
fn describe_mmap(call: Syscall, result: u64, change: &mut PageChange) -> u16 {
    let flags = call.argument(3);
    // By its descriptor, since looking up the mapping fails while another thread is making one.
    let file = if flags & MAP_ANONYMOUS == 0 { open_file(call.argument(4)) } else { 0 };
    change.address = result;
    change.backing = backing_of(file, flags & MAP_SHARED != 0);
    if flags & MAP_HUGETLB != 0 {
        // The top bits of the flags are the logarithm of the huge page's size, or 0 for the default: what one
        // page table maps.
        let shift = if flags >> 26 & 63 == 0 { u64::from(2 * page_shift() - 3) } else { flags >> 26 & 63 };
        let last = (1 << shift) - 1;
        change.len = (change.len + last) & !last;
        return action::MAP;
    }
    // Reading private memory makes no pages.
    let makes_pages = change.backing == backing::SHARED
        || (change.backing == backing::ANONYMOUS && call.argument(2) & PROT_WRITE != 0);
    if makes_pages && flags & (MAP_POPULATE | MAP_LOCKED) != 0 { action::MAP_POPULATED } else { action::MAP }
}

#[inline(never)]
extern "C" fn read_vma(_task: u64, vma: u64, change: &mut PageChange) -> i64 {
    let vma = untyped(vma);
    change.len = field!(vma, vma_end) - field!(vma, vma_start);
    change.backing = backing_of(field!(vma, vma_file), field!(vma, vma_flags) & VM_MAYSHARE != 0);
    0
}
