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
    probed.save_arguments(&mut thread.arguments);
    let argument = |thread: &Thread, index: u8| thread.arguments[usize::from(index) % 8];
    if site.role == role::RETURN {
        let call = thread.calls.leave(slot)?;
        let result = if site.block == NO_ARGUMENT { probed.result() } else { argument(thread, site.block) };
        thread.stack.walk.registers = probed.caller(slot, user_word(slot)?);
        return finish(thread, process, tid, &call, result);
    }
    if let Some(outer) = thread.calls.enclosing(slot)
        && user_word(outer.slot)
            == Some(if outer.return_address == 0 { walk::trampoline() } else { outer.return_address })
    {
        return None;
    }

    if site.role == role::REFUSE {
        thread.stack.walk.registers = probed.caller(slot, user_word(slot)?);
        return finish(thread, process, tid, &Call { slot, ..Call::default() }, 0);
    }

    let block = argument(thread, site.block);
    if block != 0 {
        let kind = if site.role == role::FREE { kind::FREE } else { kind::RESIZE };
        emit(process.books, Share::Allocation, Wake::WhenFilling, |record| {
            *record = Release { header: header(kind, 0, process.books, tid), address: block };
        });
    }
    if site.role != role::FREE {
        let count = if site.count == NO_ARGUMENT { 1 } else { argument(thread, site.count) };
        let size = multiply(argument(thread, site.size), count);
        let return_address = if site.by_ret == 0 { 0 } else { user_word(slot)? };
        thread.calls.enter(Call {
            slot,
            size,
            resized: block,
            out: argument(thread, site.out),
            return_address,
        });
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
    let call = thread.calls.leave(probed.returned_slot())?;
    // The walk starts here and not at the entry, because by now the true return address is back.
    thread.stack.walk.registers = probed.caller(call.slot, probed.address());
    finish(thread, followed(pid)?, tid, &call, probed.result())
}

/// Reports a call that has its result. The walk's registers must be its caller's.
#[inline(always)]
fn finish(thread: &mut Thread, process: &Process, tid: u32, call: &Call, result: u64) -> Option<()> {
    let mut address = result;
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
    let Some(stack) = walk::capture(thread, process, tid) else {
        count_loss(process.books);
        return None;
    };
    let kind = if address == 0 { kind::FAIL } else { kind::ALLOCATE };
    let flags = if call.resized == 0 { 0 } else { flag::ENDS_RESIZE };
    // Stamped after the walk, so that it is later than the record of its stack, whichever thread sent that.
    emit(process.books, Share::Allocation, Wake::WhenFilling, |record| {
        *record = Block { header: header(kind, flags, process.books, tid), address, size: call.size, stack };
    });
    Some(())
}
