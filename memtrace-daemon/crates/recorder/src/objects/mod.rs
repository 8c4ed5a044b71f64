//! `--python-objects`: wrapping Python's own allocator, which stays in use, so that its objects are in the heap too.
//!
//! It passes large requests on to malloc, and those are counted there. Their frees are recorded twice, which the books ignore.

mod free_lists;

use core::{
    ptr::null_mut,
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::Relaxed},
};

use memtrace_common::recorder::{Mark, entry};

use crate::{
    arch::{Caller, probe_point, with_caller},
    exact::Recorder,
    lane::Lane,
    python::Api,
    start::lane,
    thread,
};

/// `PYMEM_DOMAIN_MEM` and `PYMEM_DOMAIN_OBJ`.
const DOMAINS: [u32; 2] = [1, 2];
const OBJECTS: usize = 1;

/// Python's debug hooks put less than this before a block that they have got from malloc.
const MAX_HEADER: u64 = 64;

/// The largest request that Python serves itself, and that can hardly fail.
const MAX_POOLED: u64 = 512;

/// A `PyMemAllocatorEx`, whose first word is the context that each function gets.
type Allocator = [u64; 5];
const MALLOC: usize = 1;
const CALLOC: usize = 2;
const REALLOC: usize = 3;
const FREE: usize = 4;

static WRAPPED: [[AtomicU64; 5]; DOMAINS.len()] = [const { [const { AtomicU64::new(0) }; 5] }; _];

/// The pointer that `PyObject_Malloc` calls, once it has been found.
static FIRST_ALLOCATOR: AtomicPtr<AtomicU64> = AtomicPtr::new(null_mut());

probe_point! {
    /// For an object that the recorder leaves to the probes.
    memtrace_object_allocated(block, size)
}

probe_point! {
    /// The same for its end.
    memtrace_object_freed(block)
}

/// Wraps the allocators, unless that has been done. False if it is too early: until a thread has a state, Python may still
/// replace them because of `PYTHONMALLOC`.
pub fn hook(api: Api) -> bool {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.load(Relaxed) && api.thread_state() == 0 {
        return false;
    }
    if !IS_DONE.swap(true, Relaxed) {
        wrap(api, |wrapped, allocator| {
            wrapped.iter().zip(allocator).for_each(|(place, &word)| place.store(word, Relaxed));
            true
        });
    }
    true
}

/// Puts the hooks in front of each allocator that is `accepted`, given its place in [`WRAPPED`].
fn wrap(api: Api, accepted: impl Fn(&[AtomicU64; 5], &Allocator) -> bool) -> Option<()> {
    let object = api.object()?;
    // SAFETY: they are those functions.
    let [get, set] = [object.symbol(c"PyMem_GetAllocator")?, object.symbol(c"PyMem_SetAllocator")?]
        .map(|at| unsafe { core::mem::transmute::<u64, extern "C" fn(u32, &mut Allocator)>(at) });
    for (index, hooks) in [for_memory::HOOKS, for_objects::HOOKS].into_iter().enumerate() {
        let mut allocator = [0; 5];
        get(DOMAINS[index], &mut allocator);
        if accepted(&WRAPPED[index], &allocator) {
            // The context stays, so a thread that reads the structure meanwhile gets a valid one.
            allocator[MALLOC..].copy_from_slice(&hooks.map(|hook| hook as usize as u64));
            set(DOMAINS[index], &mut allocator);
        }
    }
    Some(())
}

/// Wraps the allocators again if Python has put its own back, as a second `Py_Initialize` does. Any other that is found
/// there may call our hooks, so it is left alone.
#[inline(always)]
pub fn keep_hooked() {
    #[cold]
    fn hook_again() -> Option<()> {
        let api = Api::get().filter(|api| api.thread_state() != 0)?;
        wrap(api, |wrapped, allocator| wrapped[MALLOC].load(Relaxed) == allocator[MALLOC])
    }
    // SAFETY: it is null, or leads to a static of the interpreter's.
    let first = unsafe { FIRST_ALLOCATOR.load(Relaxed).as_ref() };
    if first.is_some_and(|first| first.load(Relaxed) == WRAPPED[OBJECTS][MALLOC].load(Relaxed)) {
        hook_again();
    }
}

/// For when the interpreter has been unloaded.
pub fn stop_watching() {
    FIRST_ALLOCATOR.store(null_mut(), Relaxed);
}

macro_rules! hooks {
    ($module:ident, $domain:expr) => {
        mod $module {
            use super::*;

            pub const HOOKS: [unsafe extern "C" fn(); 4] = [malloc, calloc, realloc, free];

            with_caller! { fn malloc(caller, context, size, _) {
                // Most calls of a sampled heap end in a jump to Python's function. What the others need is kept out of line.
                #[inline(never)]
                extern "C" fn watch(context: u64, size: u64, is_chosen: bool, slot: u64, bp: u64, extra: u64) -> u64 {
                    if $domain == OBJECTS {
                        free_lists::before_request(size);
                    }
                    allocate(Caller { slot, bp, extra }, size, is_chosen, || call($domain, MALLOC, [context, size, 0]))
                }
                let needs_upkeep = $domain == OBJECTS && free_lists::matter_for(size);
                match Lane::sampled(caller).filter(|_| !needs_upkeep).map(|lane| lane.chooses(size)) {
                    Some(false) => call($domain, MALLOC, [context, size, 0]),
                    drawn => watch(context, size, drawn.is_some(), caller.slot, caller.bp, caller.extra),
                }
            } }
            with_caller! { fn calloc(caller, context, count, size) {
                allocate(caller, count.saturating_mul(size), false, || call($domain, CALLOC, [context, count, size]))
            } }
            with_caller! { fn realloc(caller, context, block, size) {
                resize(caller, block, size, || call($domain, REALLOC, [context, block, size]))
            } }
            with_caller! { fn free(caller, context, block, _) {
                #[inline(never)]
                extern "C" fn watch(context: u64, block: u64, _: u64, slot: u64, bp: u64, extra: u64) -> u64 {
                    note_free(Caller { slot, bp, extra }, block);
                    call($domain, FREE, [context, block, 0])
                }
                if Lane::sampled(caller).is_some_and(|lane| !lane.records_frees() && !lane.may_be_sample(block)) {
                    return call($domain, FREE, [context, block, 0]);
                }
                watch(context, block, 0, caller.slot, caller.bp, caller.extra)
            } }
        }
    };
}

hooks!(for_memory, 0);
hooks!(for_objects, OBJECTS);

#[inline(always)]
fn call(domain: usize, function: usize, [context, first, second]: [u64; 3]) -> u64 {
    let address = WRAPPED[domain][function].load(Relaxed);
    // SAFETY: it is the function that Python would have called with these arguments.
    unsafe {
        core::mem::transmute::<u64, extern "C" fn(u64, u64, u64) -> u64>(address)(context, first, second)
    }
}

/// Makes the call, and says whether malloc has served it.
#[inline(always)]
fn watching_malloc(call: impl FnOnce() -> u64) -> (u64, bool) {
    let last_block = &thread::current().last_block;
    last_block.set(0);
    let block = call();
    (block, block.wrapping_sub(last_block.get()) < MAX_HEADER)
}

/// `is_chosen` says that the call has already been drawn as a sample.
#[inline(always)]
fn allocate(caller: Caller, size: u64, is_chosen: bool, call: impl FnOnce() -> u64) -> u64 {
    let (block, is_counted) = watching_malloc(call);
    if block != 0 && !is_counted {
        note_allocation(caller, block, size, is_chosen);
    }
    block
}

#[inline(always)]
fn resize(caller: Caller, old: u64, size: u64, call: impl FnOnce() -> u64) -> u64 {
    // The old block stays if the call fails, but without the GIL another thread can have its address as soon as it succeeds.
    let may_fail = size > MAX_POOLED;
    if !may_fail {
        note_free(caller, old);
    }
    let last_resized = &thread::current().last_resized;
    last_resized.set(0);
    let (block, is_counted) = watching_malloc(call);
    if may_fail && block != 0 && old.wrapping_sub(last_resized.get()) >= MAX_HEADER {
        note_free(caller, old);
    }
    if block != 0 && !is_counted {
        note_allocation(caller, block, size, false);
    }
    block
}

#[inline(always)]
fn note_allocation(caller: Caller, block: u64, size: u64, is_chosen: bool) {
    let by_recorder = |lane: Lane| {
        if lane.is_sampled() {
            if is_chosen || lane.chooses(size) {
                lane.thread.marked(caller, Mark::CHOSEN, || memtrace_object_allocated(block, size));
            }
            return Some(());
        }
        lane.thread.marked(caller, 0, || {
            let recorder = Recorder::of(lane.link, lane.thread)?;
            if recorder.has_room() {
                let stack = recorder.take_stack(caller, lane.state)?;
                recorder.outcome(entry::ALLOCATE, block, size, stack);
            }
            Some(())
        })
    };
    lane(caller).and_then(by_recorder).unwrap_or_else(|| memtrace_object_allocated(block, size));
}

#[inline(always)]
fn note_free(caller: Caller, block: u64) {
    let by_recorder = |lane: Lane| {
        (!lane.may_be_sample(block)).then_some(())?;
        if !lane.records_frees() {
            return Some(());
        }
        lane.thread.marked(caller, 0, || {
            let recorder = Recorder::of(lane.link, lane.thread)?;
            if recorder.has_room() {
                recorder.release(entry::FREE, block);
            }
            Some(())
        })
    };
    if block != 0 {
        lane(caller).and_then(by_recorder).unwrap_or_else(|| memtrace_object_freed(block));
    }
}
