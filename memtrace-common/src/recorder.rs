//! What the recorder, which `--fast` preloads into a command, shares with the daemon and the eBPF programs.
//!
//! A process connects to the daemon's socket, sends a [`Request`], and gets three descriptors: its own [`Shared`] memory, and
//! the [`Bulletin`] and the [`Counters`], which every process reads and none can write.

use core::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};

/// The name of the library's file.
pub const FILE_NAME: &str = "libmemtrace_recorder.so";

/// The variable that tells the recorder what to do: `FILTERS:OBJECTS:SOCKET`. The first is how many seccomp filters the
/// command was started with, and the second is 1 if Python's objects are to be recorded.
pub const VARIABLE: &str = "MEMTRACE_RECORDER";

/// What a process sends once it has connected.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Request {
    /// From each thread's thread pointer to its [`Mark`].
    pub mark_offset: u64,
    /// Not 0 if it records Python's objects.
    pub objects: u64,
}

/// The daemon's answer is one of these bytes.
pub mod reply {
    /// It comes with the descriptors.
    pub const ACCEPTED: u8 = 0;
    /// The process is to be left to the probes.
    pub const REFUSED: u8 = 1;
    /// The same, but it may ask again.
    pub const NOT_NOW: u8 = 2;
}

/// A thread's note to the probes, while the recorder has called the allocator.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    /// Where the recorder's return address is on the stack, or 0. The recorder counts the call itself, so the probes
    /// ignore what is nested in it; unless [`Self::CHOSEN`] is set.
    pub slot: u64,
    /// What that slot holds. If it doesn't, a `longjmp` has left the call.
    pub return_address: u64,
}

impl Mark {
    /// In `slot`: the recorder has chosen this call as a sample, for the probes to report.
    pub const CHOSEN: u64 = 1;
}

/// An eBPF map. It starts with a byte for each [`sample_counter`], and ends with the [`trap_counter`]s.
pub type Counters = [AtomicU64; SAMPLE_WORDS + TRAP_COUNTERS * LINE_WORDS];

const SAMPLE_WORDS: usize = (1 << 22) / 8;
const TRAP_COUNTERS: usize = 1024;
const LINE_WORDS: usize = 8;

/// The word that counts the records which the probes have sent for a process with a recorder, among others.
#[inline(always)]
pub const fn trap_counter(books: u64) -> usize {
    SAMPLE_WORDS + books as usize % TRAP_COUNTERS * LINE_WORDS
}

/// The byte that counts a block if it is a live sample, among others. If that is 0, its free needs no trap. `books` is the id
/// of its process's books.
#[inline(always)]
pub const fn sample_counter(books: u64, address: u64) -> usize {
    // Neighbouring blocks get neighbouring counters, so that a free seldom misses the processor's caches.
    let start = (address >> 26 ^ books << 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 42;
    (start + (address >> 4)) as usize % (8 * SAMPLE_WORDS)
}

/// What the daemon tells all recorders.
#[repr(C)]
pub struct Bulletin {
    /// A robust `pthread_mutex_t`, which the daemon holds for as long as it lives. The kernel then sets [`OWNER_DIED`] in
    /// its first word.
    pub life: [AtomicU64; 16],
    /// When the daemon last showed that it is going to empty the rings.
    pub heartbeat: AtomicU64,
    /// As [`counter::SENT_EPOCH`](crate::maps::counter::SENT_EPOCH), on a cache line that seldom changes.
    pub epoch: Padded,
}

/// See [`Bulletin::life`].
pub const OWNER_DIED: u64 = 1 << 30;

/// A word with two cache lines to itself, since processors fetch them in pairs.
#[repr(C, align(128))]
pub struct Padded(pub AtomicU64);

/// How many threads of a process can have a ring at once.
pub const RINGS: usize = 256;

/// The length of each ring.
pub const RING_WORDS: usize = 1 << 15;

/// The bits of [`Shared::state`].
pub mod state {
    /// One of [`heap`](crate::maps::heap).
    pub const MODE: u32 = 3;
    /// The heap is or has been exact, so the daemon needs every free.
    pub const ALL_FREES: u32 = 1 << 2;
    /// `anchor` and `interpreter` are filled in.
    pub const PYTHON: u32 = 1 << 3;
    /// The heap is or has been sampled, so the probes need the frees of their samples.
    pub const HAS_SAMPLES: u32 = 1 << 4;
    /// The machine's clock may be one that the vDSO can only read with a system call.
    pub const CLOCK_BY_CALL: u32 = 1 << 5;
}

/// The memory that one process shares with the daemon. The process can write anything here.
#[cfg(not(target_arch = "bpf"))]
#[repr(C)]
pub struct Shared {
    /// Bits from [`state`].
    pub state: core::sync::atomic::AtomicU32,
    /// No ring from this one on has been used.
    pub rings_used: core::sync::atomic::AtomicU32,
    /// See [`sample_counter`].
    pub books: u64,
    /// The mean bytes between samples.
    pub sample_interval: u64,
    /// See [`Interpreter::evaluator`](crate::python::Interpreter::evaluator).
    pub anchor: u64,
    /// The layout of its Python.
    pub interpreter: crate::python::Interpreter,
    /// How many events the recorder has dropped.
    pub lost: Padded,
    /// For each ring.
    pub positions: [Positions; RINGS],
    /// Each holds one thread's [entries](entry).
    pub rings: [[u64; RING_WORDS]; RINGS],
}

/// How many words have ever gone into a ring, and out of it.
#[repr(C)]
pub struct Positions {
    /// The recorder moves it past whole entries.
    pub written: Padded,
    /// The daemon moves it.
    pub read: Padded,
}

/// An entry's first word is its time, with one of these kinds in its top byte. The comments name the other words.
pub mod entry {
    /// The address, the size and the stack's id. With no address, the call has failed.
    pub const ALLOCATE: u64 = 1;
    /// The same, for the outcome of the thread's last [`RESIZE`].
    pub const REALLOCATE: u64 = 2;
    /// The address.
    pub const FREE: u64 = 3;
    /// The address.
    pub const RESIZE: u64 = 4;
    /// Any word: the resize has freed its block, and returned no other.
    pub const RESIZE_FREED: u64 = 5;
    /// A length in bytes, and then that many: a [`CodePiece`](crate::record::CodePiece) and its text.
    pub const CODE: u64 = 6;
    /// A [`StackChange`](super::StackChange), its new addresses, and its new Python frames. Both are innermost first.
    pub const STACK: u64 = 7;

    /// Where the kind starts.
    pub const KIND_SHIFT: u32 = 56;
}

/// Defines a stack by how it differs from the last one that its ring has defined.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct StackChange {
    /// As in a [`Walk`](crate::record::Walk).
    pub id: u64,
    /// Its native frames.
    pub native: FrameCounts,
    /// Its Python frames.
    pub python: FrameCounts,
    /// Why the native frames end, as one of [`end`](crate::end).
    pub end: u16,
    /// The same for the Python frames.
    pub python_end: u16,
    /// Not 0 if any frame was passed by its frame pointer.
    pub guessed: u32,
}

/// How many frames of one kind a [`StackChange`] has.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct FrameCounts {
    /// The outer ones, which the last stack had too.
    pub kept: u16,
    /// Those that are sent.
    pub new: u16,
}

/// A call of the allocator, as the daemon has read it from an [`entry`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Call {
    /// As in a [`Header`](crate::record::Header).
    pub time: u64,
    /// The block.
    pub address: u64,
    /// The size that was asked for.
    pub size: u64,
    /// The id of its stack.
    pub stack: u64,
    /// Stands for its thread, and is no id that the kernel gives one.
    pub thread: u32,
    /// One of [`entry`].
    pub kind: u32,
}

/// What stands for the thread that has a ring.
#[inline]
pub const fn thread_of(ring: usize) -> u32 {
    1 << 31 | ring as u32
}

/// The inverse of [`thread_of`]. `None` for an id that the kernel has given.
#[inline]
pub const fn ring_of(thread: u32) -> Option<usize> {
    let ring = (thread ^ thread_of(0)) as usize;
    if ring < RINGS { Some(ring) } else { None }
}
