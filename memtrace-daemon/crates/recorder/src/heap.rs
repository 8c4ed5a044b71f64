//! What the recorder does around each kind of call.

use core::sync::atomic::Ordering::Relaxed;

use memtrace_common::recorder::{Mark, entry, state};

use crate::{
    arch::Caller,
    bypass::{Entry, Function},
    connection::{self, Link},
    exact::{Recorder, StackId},
    lane::Lane,
    linker::Object,
    objects,
    python::Api,
    stack,
    start::{is_linker, lane},
    thread,
};

/// Like [`lane`], for a call that allocates.
#[inline(always)]
fn allocation_lane(caller: Caller) -> Option<Lane> {
    let lane = lane(caller)?;
    if lane.state != lane.link.connection.known_state.load(Relaxed) {
        catch_up(lane.link, lane.state);
    }
    objects::keep_hooked();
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

/// Makes a call that asks for `size` bytes, and leaves it to the probes unless the lane `may_take` it. If the heap is exact,
/// it is `record` that makes it.
#[inline(always)]
fn request(
    caller: Caller,
    function: Function,
    arguments: [u64; 3],
    size: u64,
    may_take: impl FnOnce(Lane) -> bool,
    record: impl FnOnce(&mut Recorder, Entry, StackId) -> u64,
) -> u64 {
    let by_recorder = |lane: Lane| {
        let bypass = function.bypass().filter(|_| may_take(lane))?;
        if lane.is_sampled() {
            let (bits, entry) =
                if lane.chooses(size) { (Mark::CHOSEN, function.probed()) } else { (0, bypass) };
            return Some(lane.thread.marked(caller, bits, || entry.call(arguments)));
        }
        lane.thread.marked(caller, 0, || {
            let recorder = Recorder::of(lane.link, lane.thread)?;
            if !recorder.has_room() {
                return Some(bypass.call(arguments));
            }
            let stack = recorder.take_stack(caller, lane.state)?;
            Some(record(recorder, bypass, stack))
        })
    };
    let result =
        allocation_lane(caller).and_then(by_recorder).unwrap_or_else(|| function.probed().call(arguments));
    thread::current().last_block.set(result);
    result
}

/// Makes a call that asks for a new block of `size` bytes. `block_of` finds that from its result.
#[inline(always)]
pub fn allocate(
    caller: Caller,
    function: Function,
    arguments: [u64; 3],
    size: u64,
    block_of: impl Fn(u64) -> u64,
) -> u64 {
    let record = |recorder: &mut Recorder, bypass: Entry, stack| {
        let result = bypass.call(arguments);
        recorder.outcome(entry::ALLOCATE, block_of(result), size, stack);
        result
    };
    request(caller, function, arguments, size, |_| true, record)
}

#[inline(always)]
pub fn free(caller: Caller, block: u64) {
    if block == 0 {
        return;
    }
    let arguments = [block, 0, 0];
    let by_linker = is_linker(caller);
    if by_linker {
        stack::note_unload(block);
        if Api::note_unload(block) {
            objects::stop_watching();
        }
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
    // While the heap is sampled, only the probes can report the old block's end.
    let may_take = |lane: Lane| !(lane.may_be_sample(block) || lane.is_sampled() && lane.records_frees());
    let record = |recorder: &mut Recorder, bypass: Entry, stack| {
        recorder.release(entry::RESIZE, block);
        let result = bypass.call(arguments);
        match (result, size) {
            (0, 0) => recorder.release(entry::RESIZE_FREED, 0),
            _ => recorder.outcome(entry::REALLOCATE, result, size, stack),
        }
        result
    };
    request(caller, function, arguments, size, may_take, record)
}
