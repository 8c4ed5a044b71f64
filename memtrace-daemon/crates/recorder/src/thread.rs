//! What each thread keeps: its mark for the probes, where its stack is, and which ring it has.

use core::{
    cell::Cell,
    ffi::c_void,
    ops::Range,
    sync::atomic::{
        AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        compiler_fence,
    },
};

use memtrace_common::recorder::Mark;

use crate::{
    arch::{Caller, control_block, thread_pointer},
    imports,
};

/// glibc keeps the values of this many keys without allocating.
const FIXED_KEYS: u32 = 32;

/// Nothing else is mapped this close below the main thread's stack.
const MAIN_STACK_ROOM: u64 = 64 << 20;

/// Its destructor runs when a thread ends.
static KEY: AtomicU32 = AtomicU32::new(u32::MAX);

#[repr(C)]
pub struct Thread {
    /// These two are a [`Mark`].
    marked_slot: Cell<u64>,
    marked_return: Cell<u64>,
    /// The serial of the connection in which it has a ring.
    serial: Cell<u64>,
    ring: Cell<usize>,
    /// Where that ring's bit is, and the serial of the process's present connection.
    taken: Cell<Option<(&'static AtomicU64, &'static AtomicU64)>>,
    has_ended: Cell<bool>,
    /// Whether a `longjmp` has left the recorder, whose scratch space may then be half written.
    pub was_interrupted: Cell<bool>,
    random: Cell<u64>,
    stack: Cell<[u64; 2]>,
    /// What malloc or one of its kin has last returned.
    pub last_block: Cell<u64>,
    /// What realloc was last given.
    pub last_resized: Cell<u64>,
}

// SAFETY: all its fields can be zero.
#[thread_local]
static THREAD: Thread = unsafe { core::mem::zeroed() };

#[inline(always)]
pub fn current() -> &'static Thread {
    let thread = &raw const THREAD;
    // SAFETY: it outlasts every call that the thread makes, and can't be sent to another.
    unsafe { &*thread }
}

/// The same in every thread, since the library's variables are in the static part of thread-local storage.
pub fn mark_offset() -> u64 {
    (&raw const THREAD as u64).wrapping_sub(thread_pointer())
}

/// Must have succeeded before a thread takes a ring. `None` if glibc is too old, or the program has used many keys.
pub fn prepare() -> Option<()> {
    // SAFETY: they are null, or those functions.
    unsafe {
        imports::_dl_find_object?;
        if KEY.load(Relaxed) == u32::MAX {
            imports::pthread_key_create?(KEY.as_ptr(), on_exit);
        }
    }
    (KEY.load(Relaxed) < FIXED_KEYS).then_some(())
}

unsafe extern "C" fn on_exit(serial: *mut c_void) {
    let thread = current();
    thread.has_ended.set(true);
    thread.serial.set(0);
    compiler_fence(SeqCst);
    // After a fork, the ring may be another thread's.
    if let Some((taken, current)) = thread.taken.take()
        && current.load(Relaxed) == serial as u64
    {
        taken.fetch_and(!(1 << (thread.ring.get() % 64)), Release);
    }
}

impl Thread {
    /// Whether the thread is in the recorder already, as when a signal handler has interrupted that.
    #[inline(always)]
    pub fn is_busy(&self, caller: Caller) -> bool {
        self.has_mark() && !self.drop_stale_mark(caller.slot)
    }

    #[inline(always)]
    pub fn has_mark(&self) -> bool {
        self.marked_slot.get() != 0
    }

    #[cold]
    fn drop_stale_mark(&self, new_slot: u64) -> bool {
        let slot = self.marked_slot.get() & !Mark::CHOSEN;
        // SAFETY: a part of the thread's own stack that was once in use stays mapped.
        let is_overwritten = || unsafe { (slot as *const u64).read_volatile() } != self.marked_return.get();
        let is_stale = slot == new_slot || (self.stack().contains(&slot) && is_overwritten());
        if is_stale {
            self.was_interrupted.set(true);
            self.marked_slot.set(0);
        }
        is_stale
    }

    /// Runs `work` with the thread's [`Mark`] set to this call, and to these bits.
    #[inline(always)]
    pub fn marked<T>(&self, caller: Caller, bits: u64, work: impl FnOnce() -> T) -> T {
        // The slot comes first, or a signal handler's call could leave its own return address in the mark.
        self.marked_slot.set(caller.slot | bits);
        compiler_fence(SeqCst);
        self.marked_return.set(caller.return_address());
        compiler_fence(SeqCst);
        let result = work();
        compiler_fence(SeqCst);
        self.marked_slot.set(0);
        result
    }

    /// Its ring in the connection with this serial.
    #[inline(always)]
    pub fn ring(&self, serial: u64) -> Option<usize> {
        (self.serial.get() == serial).then(|| self.ring.get())
    }

    /// Takes the first ring that has no bit in `taken`, until the thread ends. `current` is the connection's serial.
    pub fn take_ring(&self, current: &'static AtomicU64, taken: &'static [AtomicU64]) -> Option<usize> {
        let serial = current.load(Relaxed);
        (!self.has_ended.get()).then_some(())?;
        let (index, before) = taken.iter().enumerate().find_map(|(index, bits)| {
            let lowest_set = |bits: u64| Some(bits | bits.checked_add(1)?);
            Some((index, bits.fetch_update(Acquire, Relaxed, lowest_set).ok()?))
        })?;
        self.ring.set(index * 64 + before.trailing_ones() as usize);
        self.taken.set(taken.get(index).map(|bits| (bits, current)));
        self.serial.set(serial);
        // SAFETY: it is that function, and the key is valid.
        unsafe { imports::pthread_setspecific?(KEY.load(Relaxed), serial as *const c_void) };
        Some(self.ring.get())
    }

    /// Whether [`Self::random`] has no need of the clock.
    #[inline(always)]
    pub fn has_seed(&self) -> bool {
        self.random.get() != 0
    }

    /// A number that is evenly spread. This is the generator wyrand. Forked children inherit its state, and differ in `salt`.
    #[inline(always)]
    pub fn random(&self, salt: u64) -> u64 {
        let state = match self.random.get() {
            0 => crate::clock::now() ^ thread_pointer(),
            state => state.wrapping_add(0xa076_1d64_78bd_642f),
        };
        self.random.set(state);
        let product = u128::from(state) * u128::from(state ^ 0xe703_7ed1_a0b4_28db ^ salt);
        (product >> 64) as u64 ^ product as u64
    }

    /// The addresses of its own stack. From one that is in use up to the end, all can be read.
    pub fn stack(&self) -> Range<u64> {
        if self.stack.get()[1] == 0 {
            self.stack.set(find_stack());
        }
        let [start, end] = self.stack.get();
        start..end
    }
}

/// `pthread_getattr_np` would allocate. glibc puts a thread's control block at the top of its stack, and notes in it where
/// that starts and how long it is. The main thread's has no such pair of words.
fn find_stack() -> [u64; 2] {
    let Some(Range { start: block, end }) = control_block() else { return [0, 8] };
    // SAFETY: they are part of the structure.
    let words = unsafe { core::slice::from_raw_parts(block as *const u64, (end - block) as usize / 8) };
    let ends_with_block = |pair: &&[u64; 2]| {
        let [start, len] = **pair;
        start < block && len < start && start.wrapping_add(len).wrapping_sub(end) < 1 << 16
    };
    if let Some(&[start, _]) = words.array_windows().find(ends_with_block) {
        return [start, block];
    }
    // SAFETY: it is the dynamic linker's variable, or null.
    let end = unsafe { imports::__libc_stack_end.as_ref() }.map_or(8, |end| *end + 8);
    [end.saturating_sub(MAIN_STACK_ROOM), end]
}
