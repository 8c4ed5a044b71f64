//! The process's Python interpreter: the few functions of it that are called, and its stacks.

mod code;
mod walk;

use core::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

pub use self::walk::Walker;
use crate::linker::{self, Object};

/// Of the object that exports the functions below; 0 if there is none.
static OBJECT: AtomicU64 = AtomicU64::new(0);
static THIS_THREAD_STATE: AtomicU64 = AtomicU64::new(0);
static IS_FINALIZING: AtomicU64 = AtomicU64::new(0);

const THREAD_STATE_NAME: &core::ffi::CStr = c"PyGILState_GetThisThreadState";

/// An interpreter that exports what is needed. None of its functions here takes the GIL, or allocates.
#[derive(Clone, Copy)]
pub struct Api(());

impl Api {
    #[inline(always)]
    pub fn get() -> Option<Self> {
        (OBJECT.load(Acquire) != 0).then_some(Self(()))
    }

    /// Looks among the libraries that the program has started with. There must be only one thread.
    pub fn find_at_start() {
        linker::objects().find(|object| object.symbol(THREAD_STATE_NAME).is_some()).and_then(Self::find_in);
    }

    pub fn find_in(object: Object) -> Option<Self> {
        THIS_THREAD_STATE.store(object.symbol(THREAD_STATE_NAME)?, Relaxed);
        // It became public in 3.13.
        let is_finalizing =
            object.symbol(c"Py_IsFinalizing").or_else(|| object.symbol(c"_Py_IsFinalizing"))?;
        IS_FINALIZING.store(is_finalizing, Relaxed);
        OBJECT.store(object.id(), Release);
        Self::get()
    }

    /// See [`crate::stack::note_unload`]. Says whether it is the interpreter that has gone.
    pub fn note_unload(block: u64) -> bool {
        OBJECT.compare_exchange(block, 0, Relaxed, Relaxed).is_ok()
    }

    pub fn object(self) -> Option<Object> {
        Object::at(THIS_THREAD_STATE.load(Relaxed))
    }

    /// The address of the running thread's `PyThreadState`, or 0.
    #[inline(always)]
    pub fn thread_state(self) -> u64 {
        // SAFETY: it is that function.
        unsafe { core::mem::transmute::<u64, extern "C" fn() -> u64>(THIS_THREAD_STATE.load(Relaxed))() }
    }

    /// From then on, the states of other threads than the main one are freed under them.
    #[inline(always)]
    pub fn is_finalizing(self) -> bool {
        // SAFETY: it is that function.
        unsafe { core::mem::transmute::<u64, extern "C" fn() -> i32>(IS_FINALIZING.load(Relaxed))() != 0 }
    }
}
