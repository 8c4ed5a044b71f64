//! Keeping CPython's free lists empty. An object that comes from one causes no call of the allocator, so it would be
//! charged to whoever had its memory first.
//!
//! | | Dicts, lists, tuples | Floats | Dicts' keys |
//! | --- | --- | --- | --- |
//! | 3.9, 3.10 | `twins` | `twins` | emptied often |
//! | 3.11 to 3.13 | `twins` | made to look full | emptied often |
//! | From 3.14, also ints | turned off | turned off | turned off |
//!
//! The lists belong to an interpreter, or without the GIL to a thread, so that work is repeated (`upkeep`). It is done only
//! on those that an experiment has found (`survey`).

mod cpython;
mod survey;
mod twins;
mod upkeep;

use core::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

use self::{cpython::CPython, survey::Places};
use crate::python::Api;

/// What a dict asks for, in every build.
const DICT_SIZE: u64 = 64;

/// The same for a float, if its list needs upkeep.
static FLOAT_SIZE: AtomicU64 = AtomicU64::new(DICT_SIZE);

static FOUND: AtomicPtr<Found> = AtomicPtr::new(core::ptr::null_mut());

struct Found {
    python: CPython,
    places: Places,
}

fn found() -> Option<&'static Found> {
    // SAFETY: it is null, or leads to a static that is written no more.
    unsafe { FOUND.load(Acquire).as_ref() }
}

/// For the allocator of objects. A dict asks for its own memory just before it takes keys, and a float asks when its list
/// has run out, so those are the requests at which the lists matter.
#[inline(always)]
pub fn matter_for(size: u64) -> bool {
    size == DICT_SIZE || size == FLOAT_SIZE.load(Relaxed)
}

#[inline(always)]
pub fn before_request(size: u64) {
    if matter_for(size) {
        in_allocator();
    }
}

#[inline(never)]
fn in_allocator() {
    match found() {
        Some(found) => found.tend_in_allocator(),
        None => _ = schedule_start(),
    }
}

/// Making objects can start a collection, so that must wait until the interpreter is between two instructions.
fn schedule_start() -> Option<()> {
    static IS_SCHEDULED: AtomicBool = AtomicBool::new(false);
    (!IS_SCHEDULED.load(Relaxed)).then_some(())?;
    let object = Api::get()?.object()?;
    // SAFETY: these are the functions' types, and neither needs the GIL.
    unsafe {
        let is_initialized: extern "C" fn() -> i32 = cpython::function(object, c"Py_IsInitialized")?;
        (is_initialized() != 0 && !IS_SCHEDULED.swap(true, Relaxed)).then_some(())?;
        let add_pending_call: extern "C" fn(extern "C" fn(u64) -> i32, u64) -> i32 =
            cpython::function(object, c"Py_AddPendingCall")?;
        add_pending_call(start, 0);
    }
    Some(())
}

/// Runs once, in the main thread, which is then usually importing `site`.
extern "C" fn start(_: u64) -> i32 {
    static mut STORAGE: Option<Found> = None;
    if let Some(python) = Api::get().and_then(CPython::find) {
        let places = survey::run(&python);
        let storage = &raw mut STORAGE;
        // SAFETY: this runs once, and nobody has the address yet.
        let found = unsafe { (*storage).insert(Found { python, places }) };
        FOUND.store(found, Release);
        super::FIRST_ALLOCATOR.store(found.places.first_allocator.unwrap_or(0) as _, Relaxed);
        if found.python.minor >= 11 {
            FLOAT_SIZE.store(found.python.header + 8, Relaxed);
        }
        if found.python.minor <= 13 {
            twins::install(&found.python);
        }
        found.tend();
    }
    0
}
