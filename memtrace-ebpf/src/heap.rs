//! Probes on allocators. One program serves every function's entry, and one every return, so that a library
//! needs two perf events however many functions it has: each event makes every fork in the tree slower.

use aya_ebpf::{
    EbpfContext,
    helpers::bpf_get_attach_cookie,
    macros::{map, uprobe, uretprobe},
    maps::HashMap,
    programs::{ProbeContext, RetProbeContext},
};
use memtrace_common::{
    calls::Call,
    maps::{NO_ARGUMENT, Process, Site, role, site_key},
    record::{Block, Header, Release, flag, kind},
};

use crate::{
    maps::{count_loss, current_ids, followed},
    ring::{Share, Wake, emit, header},
    thread::{self, Thread, user_word},
    walk,
    x86_64::Probed,
};

#[map]
static SITES: HashMap<u64, Site> = HashMap::with_max_entries(8192, 0);

/// Stands in for both programs when the benchmark measures what the traps alone cost.
#[uprobe]
fn do_nothing(_: ProbeContext) -> u32 {
    0
}

#[uprobe]
fn call_entered(context: ProbeContext) -> u32 {
    // SAFETY: it is this program's context.
    enter(Probed(context.regs), unsafe { bpf_get_attach_cookie(context.as_ptr()) });
    0
}

#[uretprobe]
fn call_returned(context: RetProbeContext) -> u32 {
    leave(Probed(context.regs));
    0
}

#[inline(always)]
fn enter(probed: Probed, cookie: u64) -> Option<()> {
    let (pid, tid) = current_ids();
    let process = followed(pid)?;
    // SAFETY: a site is not changed while its probe is attached.
    let site = unsafe { SITES.get(site_key(cookie, probed.address())) }?;
    let Some(thread) = thread::get_or_create(tid) else {
        count_loss(process.books);
        return None;
    };
    let slot = probed.return_slot();
    if let Some(outer) = thread.calls.enclosing(slot)
        && user_word(outer) == Some(walk::trampoline())
    {
        return None;
    }

    if site.role == role::REFUSE {
        thread.stack.walk.registers = probed.caller(slot, user_word(slot)?);
        send_outcome(thread, process, tid, &Call { slot, size: 0, resized: 0, out: 0 }, 0);
        return None;
    }
    probed.save_arguments(&mut thread.arguments);
    let argument = |index: u8| thread.arguments[usize::from(index) % 8];
    let block = argument(site.block);
    if block != 0 {
        let kind = if site.role == role::FREE { kind::FREE } else { kind::RESIZE };
        emit(process.books, Share::Allocation, Wake::WhenFilling, |record| {
            *record = Release { header: header(kind, 0, process.books, tid), address: block };
        });
    }
    if site.role != role::FREE {
        let count = if site.count == NO_ARGUMENT { 1 } else { argument(site.count) };
        let size = multiply(argument(site.size), count);
        thread.calls.enter(Call { slot, size, resized: block, out: argument(site.out) });
    }
    Some(())
}

/// A product that overflows makes the call fail, so its value doesn't matter; but it must not look like the
/// request for 0 bytes that frees.
#[inline(always)]
fn multiply(size: u64, count: u64) -> u64 {
    match size.wrapping_mul(count) {
        0 if size != 0 && count != 0 => u64::MAX,
        product => product,
    }
}

#[inline(always)]
fn leave(probed: Probed) -> Option<()> {
    let (pid, tid) = current_ids();
    let thread = thread::existing(tid)?;
    let slot = probed.returned_slot();
    let call = thread.calls.leave(slot)?;
    let process = followed(pid)?;

    let mut address = probed.result();
    if call.out != 0 {
        let Some(stored) = (if address as u32 == 0 { user_word(call.out) } else { Some(0) }) else {
            count_loss(process.books);
            return None;
        };
        address = stored;
    }
    if address == 0 && call.size == 0 && call.resized != 0 {
        emit(process.books, Share::Allocation, Wake::WhenFilling, |record: &mut Header| {
            *record = header(kind::RESIZE_FREED, 0, process.books, tid);
        });
        return None;
    }
    // The walk starts here and not at the entry, because by now the true return address is back.
    thread.stack.walk.registers = probed.caller(slot, probed.address());
    send_outcome(thread, process, tid, &call, address);
    Some(())
}

#[inline(always)]
fn send_outcome(thread: &mut Thread, process: &Process, tid: u32, call: &Call, address: u64) {
    let Some(stack) = walk::capture(thread, process, tid) else { return count_loss(process.books) };
    let kind = if address == 0 { kind::FAIL } else { kind::ALLOCATE };
    let flags = if call.resized == 0 { 0 } else { flag::ENDS_RESIZE };
    // Stamped after the walk, so that it is later than the record of its stack, whichever thread sent that.
    emit(process.books, Share::Allocation, Wake::WhenFilling, |record| {
        *record = Block { header: header(kind, flags, process.books, tid), address, size: call.size, stack };
    });
}
