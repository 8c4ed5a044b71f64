//! Each thread's own working memory.
//!
//! A uprobe's program can be preempted, so scratch space that belonged to a CPU would need an owner, and a
//! fallback for when it is taken.

mod python_buffer;
mod python_state;

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    macros::map,
    maps::{Array, HashMap},
};
use memtrace_common::{
    MAX_FRAMES,
    calls::{Call, Calls},
    maps::{FileStamp, MAX_THREADS},
    record::Walk,
    site::domain,
};

pub use self::{python_buffer::CachedCode, python_state::PythonState};
use crate::{kernel::opaque, meter::Meter, window::Window};

/// By thread id.
#[map]
static THREADS: HashMap<u32, Thread> = HashMap::with_max_entries(MAX_THREADS, BPF_F_NO_PREALLOC);

/// An all-zero [`Thread`] to start from: one is too large for a program's stack.
#[map]
static BLANK_THREAD: Array<Thread> = Array::with_max_entries(1, 0);

#[repr(C)]
pub struct Thread {
    pub meter: Meter,
    /// The call that is being opened or closed.
    pub call: Call,
    /// The open calls, for each layer of allocators.
    pub calls: [Calls; domain::LAYERS],
    /// The present call's six register arguments. The rest stay 0, which is what a site's `NO_ARGUMENT` reads.
    pub arguments: [u64; 8],
    /// The hash of the process's `space`, during a walk.
    pub space: u64,
    /// The kind of program that has started the present walk.
    pub probe: Probe,
    /// The stack pointer at which the last walk ended.
    pub stack_top: u64,
    /// When the thread last woke the daemon for a missing rule.
    pub woke_daemon: u64,
    /// A Bloom filter of the addresses whose rules have been missing since then.
    pub missed: u64,
    /// The mapping of the address that was last looked up.
    pub location: CodeLocation,
    pub span: CopyRange,
    pub stack: StackRecord,
    pub window: Window,
    pub python: PythonState,
}

#[repr(u64)]
#[derive(Clone, Copy)]
pub enum Probe {
    /// The uprobe of a heap's allocator.
    Heap,
    /// Any other uprobe.
    Uprobe,
    Tracepoint,
}

#[repr(C)]
pub struct CodeLocation {
    /// The [`Thread::space`] in which it was found.
    pub space: u64,
    pub start: u64,
    pub len: u64,
    pub stamp: FileStamp,
    /// 0 unless it is of a file's code.
    pub file_key: u64,
    /// The offset in the file that `start` shows.
    pub file_offset: u64,
    /// Not 0 if the mapping is executable.
    pub is_code: u64,
}

/// The part of a stack that is still to be copied, or to be searched for a signal's context.
#[repr(C)]
pub struct CopyRange {
    pub next: u64,
    pub end: u64,
    /// Where the alternate signal stack starts, and its size.
    pub signal_stack: [u64; 2],
    /// The stack pointer of the code that a signal interrupted, once it is found.
    pub interrupted: u64,
}

/// A walk and its frames, laid out as they are sent.
#[repr(C)]
pub struct StackRecord {
    pub walk: Walk,
    pub addresses: [u64; MAX_FRAMES],
}

/// The state of the thread `tid`, which is the running one, if it has made a probed call.
#[inline(always)]
pub fn existing(tid: u32) -> Option<&'static mut Thread> {
    // SAFETY: only this thread's own programs use its entry, and they run one at a time.
    THREADS.get_ptr_mut(tid).map(|thread| unsafe { &mut *thread })
}

/// Like [`existing`], but creates the state if need be. `None` if the map is full or the kernel has no memory.
#[inline(always)]
pub fn get_or_create(tid: u32) -> Option<&'static mut Thread> {
    existing(tid).or_else(|| {
        THREADS.insert(tid, BLANK_THREAD.get(0)?, BPF_NOEXIST.into()).ok()?;
        existing(tid)
    })
}

/// Frees a thread's state, and says whether it had any.
#[inline(always)]
pub fn forget(tid: u32) -> bool {
    THREADS.get_ptr(tid).is_some() && THREADS.remove(tid).is_ok()
}

impl Thread {
    /// The open calls in the layer of `domain`.
    #[inline(always)]
    pub fn calls(calls: &mut [Calls; domain::LAYERS], domain: u8) -> &mut Calls {
        &mut calls[(opaque(domain::layer(domain) as u64) as usize).min(domain::LAYERS - 1)]
    }
}
