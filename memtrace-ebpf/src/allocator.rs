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
    calls::{Call, Calls},
    maps::{NO_ARGUMENT, Process, Site, domain, role, shape, site_key},
    record::{
        Block, Header, NO_STACK, Release, flag, kind,
        report::{DEVICE_NAMED, DEVICE_SELECTED},
    },
};

use crate::{
    kernel::opaque,
    maps::{count_loss, current_ids, followed},
    report,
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
    if site.role == role::REPORT {
        report::entered(thread, process, tid, probed, site.shape);
        return None;
    }
    if site.role == role::RETURN {
        let call = calls(thread, site.domain).leave(slot)?;
        let result = if site.block == NO_ARGUMENT { probed.result() } else { argument(thread, site.block) };
        thread.stack.walk.registers = probed.caller(slot, user_word(slot)?);
        return finish(thread, process, tid, &call, result);
    }
    if let Some(outer) = calls(thread, site.domain).enclosing(slot)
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
            *record = Release {
                header: header(kind, u16::from(site.domain) << flag::DOMAIN_SHIFT, process.books, tid),
                address: block,
            };
        });
    }
    if site.role == role::FREE {
        return None;
    }
    let count = if site.count == NO_ARGUMENT { 1 } else { argument(thread, site.count) };
    let mut call = Call {
        slot,
        size: argument(thread, site.size),
        resized: block,
        out: argument(thread, site.out),
        return_address: if site.by_ret == 0 { 0 } else { user_word(slot)? },
        rows: count,
        domain: site.domain.into(),
        shape: site.shape.into(),
    };
    match site.shape {
        shape::PLAIN => call.size = multiply(call.size, count),
        shape::VOLUME => {
            (call.size, call.rows) = (call.size + 8, multiply(user_word(slot + 16)?, user_word(slot + 24)?))
        }
        shape::HANDLE => {
            // Its location is a kind and an index, and only kind 1 is a device.
            if let Some(location) = user_word(count + 8).filter(|&location| location as u32 == 1) {
                thread.arguments[0] = location >> 32;
                report::send(thread, process, tid, DEVICE_NAMED, NO_STACK);
            }
        }
        _ => {}
    }
    calls(thread, site.domain).enter(call);
    Some(())
}

#[inline(always)]
fn calls(thread: &mut Thread, domain: u8) -> &mut Calls {
    &mut thread.calls[(opaque(domain::layer(domain) as u64) as usize).min(domain::LAYERS - 1)]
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
    let call =
        calls(thread, domain::HEAP).leave(slot).or_else(|| calls(thread, domain::RUNTIME).leave(slot))?;
    // The walk starts here and not at the entry, because by now the true return address is back.
    thread.stack.walk.registers = probed.caller(call.slot, probed.address());
    finish(thread, followed(pid)?, tid, &call, probed.result())
}

/// The runtime and the driver have the same number for it.
const CUDA_OUT_OF_MEMORY: u32 = 2;

/// The address of the block that a call has given, or 0, and its size.
#[inline(always)]
fn block_of(call: &Call, result: u64) -> Option<(u64, u64)> {
    let has_rows = matches!(call.shape as u8, shape::PITCHED | shape::VOLUME);
    Some(match call.out {
        0 if call.domain <= domain::TENSOR.into() => (result, call.size),
        _ if result as u32 != 0 => (0, if has_rows { 0 } else { call.size }),
        block if call.shape == shape::REGISTERED.into() => (block, call.size),
        out if has_rows => (user_word(out)?, multiply(user_word(call.size)?, call.rows)),
        out => (user_word(out)?, call.size),
    })
}

/// Reports a call that has its result. The walk's registers must be its caller's.
#[inline(always)]
fn finish(thread: &mut Thread, process: &Process, tid: u32, call: &Call, result: u64) -> Option<()> {
    let status = result as u32;
    if call.shape == shape::SELECTS_DEVICE.into() {
        thread.arguments[0] = call.size;
        return (status == 0).then(|| report::send(thread, process, tid, DEVICE_SELECTED, NO_STACK));
    }
    let Some((address, size)) = block_of(call, result) else {
        count_loss(process.books);
        return None;
    };
    let is_heap = call.domain == domain::HEAP.into();
    // Unlike malloc, the others answer a request for nothing with nothing.
    if !is_heap && address == 0 && size == 0 && status == 0 {
        return None;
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
    let flags = (call.domain as u16) << flag::DOMAIN_SHIFT
        | if call.resized == 0 { 0 } else { flag::ENDS_RESIZE }
        | if !is_heap && address == 0 && status == CUDA_OUT_OF_MEMORY { flag::OUT_OF_MEMORY } else { 0 };
    // Stamped after the walk, so that it is later than the record of its stack, whichever thread sent that.
    emit(process.books, Share::Allocation, Wake::WhenFilling, |record| {
        *record = Block { header: header(kind, flags, process.books, tid), address, size, stack };
    });
    Some(())
}
