//! Probes on the system calls that map and unmap memory.
//!
//! They sit on the tracepoints that every system call passes. fentry would spare other calls that cost, but not
//! every kernel permits it; and the tracepoints of single calls are skipped while a CPU is in the bpf call.

use aya_ebpf::{
    bindings::BPF_ANY,
    macros::{map, raw_tracepoint},
    maps::HashMap,
    programs::RawTracePointContext,
};
use memtrace_common::{
    PAGE_SIZE,
    hash::mix,
    maps::{DAEMON_ID_BIT, Loss, Process, Tracepoint},
    record::{NO_STACK, action, backing},
};

use crate::{
    kernel::{current_task, field, find_vma, now, open_file, untyped},
    mapping,
    maps::{count_loss, current_ids, followed},
    paging::{self, Change, VM_MAYSHARE, backing_of},
    preemption::{Turn, first_program},
    ring::deliver_wake,
    x86_64::{Syscall, syscall},
};

const PROT_WRITE: u64 = 2;
const MAP_SHARED: u64 = 1;
pub const MAP_ANONYMOUS: u64 = 0x20;
const MAP_LOCKED: u64 = 0x2000;
const MAP_POPULATE: u64 = 0x8000;
const MAP_HUGETLB: u64 = 0x4_0000;
const MREMAP_DONTUNMAP: u64 = 4;
const MADV_DONTNEED: u32 = 4;
const MADV_REMOVE: u32 = 9;
const MADV_POPULATE_WRITE: u32 = 23;
const MADV_DONTNEED_LOCKED: u32 = 24;

/// In nanoseconds.
const LONGEST_CALL: u64 = 1_000_000_000;

/// For each thread that is in a call that can release memory: when it began, and where the break was.
#[map]
static ENTERED: HashMap<u32, [u64; 2]> = HashMap::with_max_entries(16_384, 0);

#[inline(always)]
fn whole_pages(len: u64) -> u64 {
    len.wrapping_add(PAGE_SIZE as u64 - 1) & !(PAGE_SIZE as u64 - 1)
}

#[inline(always)]
fn releases(number: u64) -> bool {
    matches!(number, syscall::MUNMAP | syscall::MREMAP | syscall::BRK | syscall::MADVISE | syscall::SHMDT)
}

first_program!(syscall_entered_first, |_| {
    note_entry(Syscall::current_number(), Turn::First);
});

#[raw_tracepoint(tracepoint = "sys_enter")]
fn syscall_entered(context: RawTracePointContext) -> u32 {
    note_entry(context.arg(1), Turn::Spare)
}

#[inline(always)]
fn note_entry(number: u64, turn: Turn) -> u32 {
    if !releases(number) && number != syscall::EXIT_GROUP {
        return 0;
    }
    let call = Syscall::current();
    let (pid, tid) = current_ids();
    let Some(process) = followed(pid).filter(|_| call.is_64_bit()) else { return 0 };
    if !turn.takes(|| mix(number, call.argument(0))) {
        return 0;
    }
    if number == syscall::EXIT_GROUP {
        paging::send(process, tid, &Change { action: action::COUNT, ..Change::default() }, NO_STACK);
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
            &Change { address, len, action: action::BEGIN_MOVE, ..Change::default() },
            NO_STACK,
        );
    }
    0
}

first_program!(syscall_returned_first, |_| {
    note_return(Turn::First);
    deliver_wake();
});

#[raw_tracepoint(tracepoint = "sys_exit")]
fn syscall_returned(_: RawTracePointContext) -> u32 {
    note_return(Turn::Spare)
}

#[inline(always)]
fn note_return(turn: Turn) -> u32 {
    turn.begin(Tracepoint::SystemCallEnd, 0);
    let number = Syscall::current_number();
    if !releases(number)
        && !matches!(number, syscall::MMAP | syscall::SHMAT | syscall::MPROTECT | syscall::PKEY_MPROTECT)
    {
        return 0;
    }
    let call = Syscall::current();
    let result = call.result();
    if !turn.takes(|| mix(mix(number, result), call.argument(0))) {
        return 0;
    }
    let (pid, tid) = current_ids();
    let mut change = Change::default();
    // Whether or not the process is still followed. Until it is worked out, the range starts at the old break.
    // SAFETY: the value is copied at once.
    if let Some(&entered) = unsafe { ENTERED.get(tid) } {
        [change.began, change.address] = entered;
        let _ = ENTERED.remove(tid);
    }
    let Some(process) = followed(pid).filter(|_| call.is_64_bit()) else { return 0 };
    let started = now();
    if !has_failed(result) {
        mapping::note_call(process, call, number, result);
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

/// False if the call has changed nothing that we count.
#[inline(never)]
fn describe(process: &Process, call: Syscall, number: u64, result: u64, change: &mut Change) -> bool {
    if releases(number) && change.began == 0 {
        // A call that was under way when the process was first followed is older than the trace.
        if process.image & DAEMON_ID_BIT == 0 || now() > process.since + LONGEST_CALL {
            count_loss(process.books, Loss::Skipped);
        }
        return false;
    }
    let old_break = whole_pages(change.address);
    (change.address, change.len) = (call.argument(0), whole_pages(call.argument(1)));
    change.action = match number {
        syscall::MMAP | syscall::MREMAP | syscall::SHMAT if has_failed(result) => action::FAIL,
        _ if has_failed(result) => return false,
        syscall::MMAP => describe_mmap(call, result, change),
        syscall::MREMAP => {
            find_vma(result, note_mapping, change);
            (change.address, change.len) = (result, whole_pages(call.argument(2)));
            if call.argument(3) & MREMAP_DONTUNMAP == 0 { action::MOVE } else { action::MOVE_PAGES }
        }
        syscall::SHMAT if find_vma(result, note_mapping, change) == 0 => {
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
        // It answers a request that it can't meet with the old break.
        syscall::BRK if change.address > result => action::FAIL,
        syscall::BRK => {
            let new_break = whole_pages(result);
            (change.address, change.len) = (old_break.min(new_break), old_break.abs_diff(new_break));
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
fn describe_mmap(call: Syscall, result: u64, change: &mut Change) -> u16 {
    let flags = call.argument(3);
    // By its descriptor, since looking up the mapping fails while another thread is making one.
    let file = if flags & MAP_ANONYMOUS == 0 { open_file(call.argument(4)) } else { 0 };
    (change.address, change.backing) = (result, backing_of(file, flags & MAP_SHARED != 0));
    if flags & MAP_HUGETLB != 0 {
        let last = (1 << if flags >> 26 & 63 == 0 { 21 } else { flags >> 26 & 63 }) - 1;
        change.len = (change.len + last) & !last;
        return action::MAP;
    }
    // Reading private memory makes no pages.
    let makes_pages = change.backing == backing::SHARED
        || (change.backing == backing::ANONYMOUS && call.argument(2) & PROT_WRITE != 0);
    if makes_pages && flags & (MAP_POPULATE | MAP_LOCKED) != 0 { action::MAP_POPULATED } else { action::MAP }
}

#[inline(never)]
extern "C" fn note_mapping(_task: u64, vma: u64, change: &mut Change) -> i64 {
    let vma = untyped(vma);
    change.len = field!(vma, vma_end) - field!(vma, vma_start);
    change.backing = backing_of(field!(vma, vma_file), field!(vma, vma_flags) & VM_MAYSHARE != 0);
    0
}
