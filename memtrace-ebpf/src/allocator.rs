//! Probes on allocators. One program serves every function's entry, and one every return, so that a library
//! needs two perf events however many functions it has: each event makes every fork in the tree slower.

use aya_ebpf::{
    EbpfContext,
    bindings::BPF_F_NO_PREALLOC,
    helpers::bpf_get_attach_cookie,
    macros::{map, uprobe, uretprobe},
    maps::HashMap,
    programs::{ProbeContext, RetProbeContext},
};
use memtrace_common::{
    calls::Call,
    maps::{Loss, MAX_SITES, Process, heap},
    record::{NO_STACK, Release, flag, kind, report::LOCATION},
    site::{NO_ARGUMENT, Site, domain, manner, role, shape, site_key},
};

use crate::{
    arch::{ProbeRegisters, is_under_way},
    kernel::trampoline,
    maps::{count_loss, current_ids, followed},
    outcome::{self, multiply},
    preemption::keep_own_stack,
    recorder::{self, Claim},
    report,
    ring::{Priority, Wake, emit, header, wake_now},
    samples,
    thread::{self, Thread},
    user::user_word,
};

/// How to read the call at each probed instruction, by [`site_key`]. The daemon fills it.
#[map]
static SITES: HashMap<u64, Site> = HashMap::with_max_entries(MAX_SITES, BPF_F_NO_PREALLOC);

/// Stands in for both programs when the benchmark measures what the traps alone cost.
#[uprobe]
fn do_nothing(_: ProbeContext) -> u32 {
    0
}

/// Runs at the entry of an allocator's function, and at each `ret` of those that get no return probe.
#[uprobe]
fn call_entered(context: ProbeContext) -> u32 {
    let registers = ProbeRegisters(context.regs);
    let (pid, tid) = current_ids();
    let Some(process) = followed(pid) else { return keep_own_stack(&context) };
    // SAFETY: it is this program's context, and a site is not changed while its probe is attached.
    let site = unsafe { SITES.get(site_key(bpf_get_attach_cookie(context.as_ptr()), registers.address())) };
    let Some(site) = site.filter(|site| site.domain != domain::HEAP || process.heap != heap::OFF) else {
        return 0;
    };
    if site.role == role::WAKE {
        wake_now();
        return 0;
    }
    let Some(thread) = thread::get_or_create(tid) else {
        count_loss(process.books, Loss::NoThreadState);
        return 0;
    };
    thread.meter.start(site.manner & manner::STEPPED != 0);
    registers.save_arguments(&mut thread.arguments);
    if site.role == role::REPORT {
        report::entered(thread, process, tid, registers, site.shape);
    } else if let Some(result) = enter(thread, process, tid, registers, site) {
        outcome::finish(thread, process, tid, result);
    }
    recorder::note_trap(process);
    thread.meter.stop(process);
    0
}

/// Runs when a function with a return probe returns, and reports the call that it ends.
#[uretprobe]
fn call_returned(context: RetProbeContext) -> u32 {
    let registers = ProbeRegisters(context.regs);
    let (pid, tid) = current_ids();
    let (Some(thread), Some(process)) = (thread::existing(tid), followed(pid)) else {
        return keep_own_stack(&context);
    };
    thread.meter.start_at_return();
    let slot = registers.returned_slot();
    let mut leave = |domain| {
        Thread::calls(&mut thread.calls, domain).leave(
            slot,
            |call| call.return_address == 0,
            &mut thread.call,
        )
    };
    if leave(domain::HEAP) || leave(domain::RUNTIME) {
        // The walk starts here and not at the entry, because by now the true return address is back.
        thread.stack.walk.registers = registers.caller(slot, registers.address());
        outcome::finish(thread, process, tid, registers.result());
    }
    recorder::note_trap(process);
    thread.meter.stop(process);
    0
}

#[inline(always)]
fn argument(thread: &Thread, index: u8) -> u64 {
    thread.arguments[usize::from(index) % 8]
}

/// Handles a hit at `site`: reports a free, or opens or closes a call. If it closes one, that call is left in
/// `thread.call` and its result is returned.
#[inline(always)]
fn enter(
    thread: &mut Thread,
    process: &Process,
    tid: u32,
    registers: ProbeRegisters,
    site: &Site,
) -> Option<u64> {
    let slot = registers.return_slot();
    let calls = Thread::calls(&mut thread.calls, site.domain);
    if site.role == role::RETURN {
        let return_address = registers.return_address(slot)?;
        // Another tracer's return probe may have replaced the address since the entry.
        let is_hijacked = return_address == trampoline();
        let matches =
            |call: &Call| call.return_address == return_address || (is_hijacked && call.return_address != 0);
        calls.leave(slot, matches, &mut thread.call).then_some(())?;
        thread.stack.walk.registers = registers.caller(slot, return_address);
        return Some(if site.block == NO_ARGUMENT {
            registers.result()
        } else {
            argument(thread, site.block)
        });
    }
    // A call that the allocator makes to itself is not counted. A longjmp may have left the outer call, though.
    // What the driver tells its runtime always counts.
    if site.shape & shape::TELLS == 0
        && let Some(outer) = calls.enclosing(slot)
        && is_under_way(registers, &mut thread.window, outer.slot, outer.return_address)
    {
        return None;
    }
    let is_heap = site.domain == domain::HEAP;
    let mut mode = if is_heap { process.heap } else { heap::EXACT };
    if is_heap && process.mark_offset != 0 {
        match recorder::claim(process, slot, registers, &mut thread.window) {
            Claim::Counted => return None,
            Claim::Chosen if mode == heap::SAMPLED => mode |= heap::CHOSEN,
            _ => {}
        }
    }
    if matches!(site.role, role::REFUSE | role::ANNOUNCE) {
        thread.stack.walk.registers = registers.caller(slot, registers.return_address(slot)?);
        thread.call = Call { slot, mode, size: argument(thread, site.size), ..Call::default() };
        return Some(argument(thread, site.out));
    }

    let block = argument(thread, site.block);
    let announced = block != 0 && (!is_heap || samples::release(process, block));
    if announced {
        let kind = if site.role == role::FREE { kind::FREE } else { kind::RESIZE };
        emit(process.books, Priority::Allocation, Wake::WhenFilling, |record| {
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
    let size = argument(thread, site.size);
    let out = argument(thread, site.out);
    let call = &mut thread.call;
    call.slot = slot;
    call.size = size;
    call.resized = block;
    call.out = out;
    call.rows = count;
    call.inner = 0;
    call.domain = site.domain;
    call.shape = site.shape;
    call.manner = site.manner;
    call.announced = announced.into();
    call.mode = mode;
    call.return_address =
        if site.manner & manner::BY_RET == 0 { 0 } else { registers.return_address(slot)? };
    match site.shape {
        shape::PLAIN => call.size = multiply(size, count),
        shape::VOLUME => {
            let extent = registers.large_argument(slot);
            (call.size, call.rows) = (size + 8, multiply(user_word(extent + 8)?, user_word(extent + 16)?))
        }
        shape::HANDLE => {
            // The second word of the properties is a `CUmemLocation`, in which 0 is no place.
            thread.arguments[0] = user_word(count + 8).unwrap_or(0);
            report::send(thread, process, tid, LOCATION, NO_STACK);
        }
        _ => {}
    }
    Thread::calls(&mut thread.calls, site.domain).enter(&thread.call);
    None
}
