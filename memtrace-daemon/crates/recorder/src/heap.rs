//! What the recorder does around each kind of call.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memtrace_common::recorder::{Mark, entry, state};

use crate::{
    bypass::{self, Function},
    connection::{self, Link},
    environment::Environment,
    exact::Recorder,
    lane::Lane,
    linker::{self, Object},
    objects,
    python::Api,
    stack, thread,
    x86_64::Caller,
};

/// The start and the length of the dynamic linker's code.
static LINKER: [AtomicU64; 2] = [const { AtomicU64::new(0) }; _];

/// Connects, if it is time to. Until libc has set up the environment, it is too early.
#[cold]
pub fn connect() -> Option<Link> {
    Environment::own()?;
    if LINKER[1].load(Relaxed) == 0 {
        bypass::is_possible().then_some(())?;
        // Every glibc's dynamic linker defines this, and libc itself doesn't.
        let (_, linker) = linker::next(c"__tls_get_addr")?;
        let code = linker.addresses()?;
        LINKER[0].store(code.start, Relaxed);
        LINKER[1].store(code.end - code.start, Relaxed);
        Api::find_at_start();
    }
    connection::connect::<Recorder>()
}

#[inline(always)]
fn lane(caller: Caller) -> Option<Lane> {
    Lane::of(Link::current().or_else(connect)?, caller)
}

/// The same for a call that allocates.
#[inline(always)]
fn allocation_lane(caller: Caller) -> Option<Lane> {
    let lane = lane(caller)?;
    if lane.state != lane.link.connection.known_state.load(Relaxed) {
        catch_up(lane.link, lane.state);
    }
    Some(lane)
}

/// Acts on a new state, or does so again next time.
#[cold]
fn catch_up(link: Link, new_state: u32) {
    if new_state & state::PYTHON != 0 && Api::get().is_none() {
        Object::at(link.shared().anchor).and_then(Api::find_in);
    }
    if !connection::wants_objects() || Api::get().is_none_or(objects::hook) {
        link.connection.known_state.store(new_state, Relaxed);
    }
}

/// Makes a call that asks for `size` bytes. `block_of` finds the new block from its result.
#[inline(always)]
pub fn allocate(caller: Caller, function: Function, arguments: [u64; 3], size: u64, block_of: impl Fn(u64) -> u64) -> u64 {
    let by_recorder = |lane: Lane| {
        let bypass = function.bypass()?;
        if lane.is_sampled() {
            let (bits, entry) = if lane.chooses(size) { (Mark::CHOSEN, function.probed()) } else { (0, bypass) };
            return Some(lane.thread.marked(caller, bits, || entry.call(arguments)));
        }
        lane.thread.marked(caller, 0, || {
            let recorder = Recorder::of(lane.link, lane.thread)?;
            if !recorder.has_room() {
                return Some(bypass.call(arguments));
            }
            let stack = recorder.take_stack(caller, lane.state)?;
            let result = bypass.call(arguments);
            recorder.outcome(entry::ALLOCATE, block_of(result), size, stack);
            Some(result)
        })
    };
    let result = allocation_lane(caller).and_then(by_recorder).unwrap_or_else(|| function.probed().call(arguments));
    thread::current().last_block.set(result);
    result
}

#[inline(always)]
pub fn free(caller: Caller, block: u64) {
    if block == 0 {
        return;
    }
    let arguments = [block, 0, 0];
    let by_linker = caller.return_address().wrapping_sub(LINKER[0].load(Relaxed)) < LINKER[1].load(Relaxed);
    if by_linker {
        stack::note_unload(block);
        Api::note_unload(block);
    }
    let by_recorder = |lane: Lane| {
        let bypass = Function::Free.bypass().filter(|_| !lane.may_be_sample(block))?;
        lane.thread.marked(caller, 0, || {
            if lane.records_frees() {
                // The dynamic linker frees for a thread that has run its destructors, and would never give a ring back.
                let find = if by_linker { Recorder::existing } else { Recorder::of };
                let recorder = find(lane.link, lane.thread)?;
                if recorder.has_room() {
                    recorder.release(entry::FREE, block);
                }
            }
            Some(bypass.call(arguments))
        })
    };
    lane(caller).and_then(by_recorder).unwrap_or_else(|| Function::Free.probed().call(arguments));
}

#[inline(always)]
pub fn resize(caller: Caller, block: u64, size: u64) -> u64 {
    let function = Function::Realloc;
    let arguments = [block, size, 0];
    thread::current().last_resized.set(block);
    if block == 0 {
        return allocate(caller, function, arguments, size, |result| result);
    }
    let by_recorder = |lane: Lane| {
        let bypass = function.bypass().filter(|_| !lane.may_be_sample(block))?;
        if lane.is_sampled() {
            (!lane.records_frees()).then_some(())?;
            let (bits, entry) = if lane.chooses(size) { (Mark::CHOSEN, function.probed()) } else { (0, bypass) };
            return Some(lane.thread.marked(caller, bits, || entry.call(arguments)));
        }
        lane.thread.marked(caller, 0, || {
            let recorder = Recorder::of(lane.link, lane.thread)?;
            if !recorder.has_room() {
                return Some(bypass.call(arguments));
            }
            let stack = recorder.take_stack(caller, lane.state)?;
            recorder.release(entry::RESIZE, block);
            let result = bypass.call(arguments);
            match (result, size) {
                (0, 0) => recorder.release(entry::RESIZE_FREED, 0),
                _ => recorder.outcome(entry::REALLOCATE, result, size, stack),
            }
            Some(result)
        })
    };
    let result = allocation_lane(caller).and_then(by_recorder).unwrap_or_else(|| function.probed().call(arguments));
    thread::current().last_block.set(result);
    result
}
