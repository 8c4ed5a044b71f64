//! The records that the programs put in the rings. Each starts with a [`Header`].

use bytemuck::{Pod, Zeroable};

pub use crate::end;
use crate::{
    arch::{Hijacks, Registers},
    maps::FileStamp,
};

/// The values of [`Header::kind`].
pub mod kind {
    /// A [`Block`](super::Block) was allocated.
    pub const ALLOCATE: u16 = 1;
    /// A [`Release`](super::Release): the block is about to be freed.
    pub const FREE: u16 = 2;
    /// A [`Release`](super::Release): the block is about to be resized, which may free its address.
    pub const RESIZE: u16 = 3;
    /// A call failed. A [`Block`](super::Block) with no address.
    pub const FAIL: u16 = 4;
    /// A bare header: the resize freed its block and returned no other.
    pub const RESIZE_FREED: u16 = 5;
    /// A [`Walk`](super::Walk) that reached its end, followed by its frames' addresses.
    pub const STACK: u16 = 6;
    /// A [`Walk`](super::Walk) for the daemon to finish from the pages that came before it.
    pub const STACK_COPY: u16 = 7;
    /// A [`StackPage`](super::StackPage), followed by its bytes.
    pub const STACK_PAGE: u16 = 8;
    /// A [`Fork`](super::Fork).
    pub const FORK: u16 = 9;
    /// An [`Exec`](super::Exec), followed by the arguments.
    pub const EXEC: u16 = 10;
    /// An [`Exit`](super::Exit).
    pub const EXIT: u16 = 11;
    /// A bare header: a thread that has made a probed call has ended.
    pub const THREAD_EXIT: u16 = 12;
    /// A [`Mapping`](super::Mapping).
    pub const MAPPING: u16 = 13;
    /// A bare header: some mappings could not be looked up, so the daemon has to read them from `/proc`.
    pub const MAPPING_MISSED: u16 = 14;
    /// A header followed by [`PythonFrame`](super::PythonFrame)s, innermost first. It has the same time as the
    /// [`Walk`](super::Walk) that it belongs to.
    pub const PYTHON_STACK: u16 = 15;
    /// A [`CodePiece`](super::CodePiece), followed by its bytes.
    pub const CODE_PIECE: u16 = 16;
    /// A [`Report`](super::Report).
    pub const REPORT: u16 = 17;
    /// A [`Paging`](super::Paging).
    pub const PAGING: u16 = 18;
    /// A bare header: the kernel is killing the process for lack of memory.
    pub const OOM_KILL: u16 = 19;
    /// A bare header with no image: this thread's process is not followed, and has changed its program or its cgroup.
    pub const CANDIDATE: u16 = 20;

    // The daemon makes the following from what a recorder has written.

    /// A bare header: the process's recorder has connected. See [`OBJECTS`](super::flag::OBJECTS).
    pub const RECORDER: u16 = 32;
    /// A header followed by [`Call`](crate::recorder::Call)s, in order of time.
    pub const CALLS: u16 = 33;
    /// A header followed by a word: the recorder has dropped this many more events.
    pub const CALLS_LOST: u16 = 34;
    /// A bare header: the process has overwritten its recorder's rings.
    pub const RINGS_DAMAGED: u16 = 35;
}

/// The values of [`Paging::action`].
pub mod action {
    /// Nothing: the record is sent for its counts of pages.
    pub const COUNT: u16 = 0;
    /// The range has been mapped.
    pub const MAP: u16 = 1;
    /// The same, and all its pages have been made.
    pub const MAP_POPULATED: u16 = 2;
    /// The range has been unmapped. With no length, the range that starts there.
    pub const UNMAP: u16 = 3;
    /// The range's pages have been given back.
    pub const DISCARD: u16 = 4;
    /// A fault has made the range's pages.
    pub const TOUCH: u16 = 5;
    /// mremap is about to move or resize the range.
    pub const BEGIN_MOVE: u16 = 6;
    /// It has done so, and this is the new range.
    pub const MOVE: u16 = 7;
    /// The same, but the old range stays mapped.
    pub const MOVE_PAGES: u16 = 8;
    /// A call that would have mapped something has failed.
    pub const FAIL: u16 = 9;
}

/// What is behind a range or a page. The values of [`Paging::backing`].
pub mod backing {
    /// Memory of the process's own.
    pub const ANONYMOUS: u16 = 0;
    /// Shared memory.
    pub const SHARED: u16 = 1;
    /// A file.
    pub const FILE: u16 = 2;
    /// A private copy, made on a write.
    pub const COPIED: u16 = 3;
}

/// The values of [`Report::what`].
pub mod report {
    /// PyTorch's `reportMemoryUsageToProfiler`.
    pub const USAGE: u8 = 1;
    /// PyTorch's `record_trace`.
    pub const TRACE: u8 = 2;
    /// PyTorch's `NativeCachingAllocator::malloc`.
    pub const REQUEST: u8 = 3;
    /// PyTorch's `reportOutOfMemoryToProfiler`.
    pub const OUT_OF_MEMORY: u8 = 4;
    /// `cudaSetDevice` has succeeded. The size is the device.
    pub const DEVICE_SELECTED: u8 = 5;
    /// The first argument is the `CUmemLocation` of the thread's next handle.
    pub const LOCATION: u8 = 6;
    /// A `record_trace` that names a private pool. The two halves of the first argument are its id.
    pub const TRACE_WITH_POOL: u8 = 7;
    /// The context that was stored belongs to the device in the size.
    pub const CONTEXT_OF_DEVICE: u8 = 8;
    /// The same, and it has been pushed on the thread's stack of contexts.
    pub const CONTEXT_CREATED: u8 = 9;
    /// The context that was stored stands for the green context in the size.
    pub const CONTEXT_OF_GREEN: u8 = 10;
    /// `cuCtxSetCurrent`.
    pub const CONTEXT_SET: u8 = 11;
    /// `cuCtxPushCurrent`.
    pub const CONTEXT_PUSHED: u8 = 12;
    /// `cuCtxPopCurrent`.
    pub const CONTEXT_POPPED: u8 = 13;
    /// `cuCtxDestroy`.
    pub const CONTEXT_DESTROYED: u8 = 14;
    /// `cuMemMap` has succeeded. The count is the handle, and `out` the address.
    pub const HANDLE_MAPPED: u8 = 15;
    /// `cuMemUnmap`.
    pub const UNMAPPED: u8 = 16;
    /// The handle that was stored is a new reference to what is mapped at the address in the size.
    pub const HANDLE_RETAINED: u8 = 17;
    /// What was stored is the UUID of the device in the size.
    pub const DEVICE_UUID: u8 = 18;
}

/// The bits of [`Header::flags`].
pub mod flag {
    /// On an allocation or a failure: it ends the resize that this thread began.
    pub const ENDS_RESIZE: u16 = 1;
    /// When a recorder has connected: it records Python's objects too.
    pub const OBJECTS: u16 = 1;
    /// On a fork: the child runs in its parent's memory, as after vfork.
    pub const SHARES_MEMORY: u16 = 1 << 1;
    /// On a fork or an exec: the process holds no perf events, so no probe fires in it.
    pub const OUT_OF_SCOPE: u16 = 1 << 2;
    /// On a mapping or an exec: the path or the arguments did not fit.
    pub const CUT: u16 = 1 << 3;
    /// On a piece of a code object: it is the last of its part.
    pub const LAST_PIECE: u16 = 1 << 4;
    /// On a mapping: an exec has made it, and may have mapped more of the file than we are told.
    pub const BY_EXEC: u16 = 1 << 5;
    /// On a failure: CUDA has said that it is out of memory.
    pub const OUT_OF_MEMORY: u16 = 1 << 6;
    /// On an allocation: it stands for others that were not traced.
    pub const SAMPLED: u16 = 1 << 7;
    /// On an allocation, a failure or a free: the bits from here up are a [`domain`](crate::site::domain).
    pub const DOMAIN_SHIFT: u16 = 8;
}

/// What every record starts with.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// The image that this happened in.
    pub image: u64,
    /// The thread that it happened on.
    pub tid: u32,
    /// One of [`kind`].
    pub kind: u16,
    /// Bits from [`flag`].
    pub flags: u16,
}

impl Header {
    /// See [`flag::DOMAIN_SHIFT`].
    pub fn domain(&self) -> u8 {
        (self.flags >> flag::DOMAIN_SHIFT) as u8
    }
}

/// The [`Report::stack`] of a report that needs none. The ids of stacks are odd.
pub const NO_STACK: u64 = 2;

/// A call whose arguments the daemon makes sense of.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Report {
    /// When and where.
    pub header: Header,
    /// One of [`report`].
    pub what: u64,
    /// As in [`Block::stack`], or [`NO_STACK`].
    pub stack: u64,
    /// The registers that hold them.
    pub arguments: [u64; 6],
}

/// The [`Block::stack`] that means "the copy that this thread has just sent".
pub const COPIED_STACK: u64 = 0;

/// The outcome of an allocating call, stamped when it returns.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Block {
    /// When and where.
    pub header: Header,
    /// The new block.
    pub address: u64,
    /// The size that was asked for.
    pub size: u64,
    /// The [`Walk::id`] of a stack that this image has sent, or [`COPIED_STACK`].
    pub stack: u64,
}

/// A block that is handed back, stamped before the allocator can give its address to anyone else.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Release {
    /// When and where.
    pub header: Header,
    /// The block.
    pub address: u64,
}

/// Something has happened to a range of addresses, or to its pages.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Paging {
    /// When and where.
    pub header: Header,
    /// Where the range starts.
    pub address: u64,
    /// Its length, in whole pages' bytes.
    pub len: u64,
    /// As in [`Block::stack`], or [`NO_STACK`].
    pub stack: u64,
    /// When the system call began. What another thread has mapped or touched since is not what it released.
    pub began: u64,
    /// The most pages that the process had when it last gave any back.
    pub peak_pages: u64,
    /// The process's private, shared and file pages, as far as the CPUs have added them up; all 0 if not known.
    pub resident: [u32; 3],
    /// One of [`action`].
    pub action: u16,
    /// One of [`backing`].
    pub backing: u16,
}

/// A task of a followed process has begun or ended. These have a ring of their own, on kernels that need them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Task {
    /// When; the task's image; and its id. The kind is [`kind::FORK`], [`kind::EXEC`] or [`kind::EXIT`].
    pub header: Header,
    /// Its tree.
    pub tree: u64,
    /// Its process.
    pub pid: u32,
    /// The task that made it or, for an exec, the id that it had before.
    pub origin: u32,
}

/// Where a new image belongs, and how it is traced: the fields of those names in its
/// [`Process`](crate::maps::Process).
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[expect(missing_docs, reason = "see above")]
pub struct Standing {
    pub tree: u64,
    pub heap: u64,
}

/// A stack, as far as the kernel walked it. `depth` addresses follow, innermost first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Walk {
    /// When and where.
    pub header: Header,
    /// A hash of the frames' files and offsets, and of `end`.
    pub id: u64,
    /// How many frames it has.
    pub depth: u32,
    /// One of [`end`].
    pub end: u32,
    /// The same for its Python frames.
    pub python_end: u32,
    /// Whether any of the frames is in a Python evaluator.
    pub in_python: u32,
    /// The last frame's registers.
    pub registers: Registers,
    /// The key under which the last frame's file was looked up, or 0 if it was not found.
    pub file_key: u64,
    /// The return addresses that are not where they belong.
    pub hijacks: Hijacks,
}

/// The part of one page that a stack takes. It has the same time as the [`Walk`] that it belongs to.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct StackPage {
    /// When and where.
    pub header: Header,
    /// The address of the first byte.
    pub address: u64,
}

/// One frame of a Python stack.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PythonFrame {
    /// The [`CodePiece::code`] of a code object that this image has sent.
    pub code: u64,
    /// The offset in its bytecode; negative before the first instruction.
    pub instruction: i32,
    /// Which call of the evaluator runs it, counted from the innermost.
    pub call: u32,
}

/// Some of the name, file name or line table of a Python code object. A thread sends them in that order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CodePiece {
    /// When and where.
    pub header: Header,
    /// A hash that no code object with other names has.
    pub code: u64,
    /// The address of the str or bytes that this is from.
    pub address: u64,
    /// One of [`part`](crate::python::part).
    pub part: u32,
    /// How many of its bytes came before.
    pub offset: u32,
    /// The bytes in each character, or 0 if it could not be read.
    pub width: u32,
    /// The line that the line table starts from.
    pub first_line: u32,
}

/// A new process. The header's image is its parent's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Fork {
    /// When and where.
    pub header: Header,
    /// The child's image.
    pub child: u64,
    /// The child's pid.
    pub pid: u64,
    /// The child's.
    pub standing: Standing,
    /// The pages that the child starts with, as in [`Paging::resident`].
    pub resident: [u32; 3],
    /// Always 0.
    pub padding: u32,
}

/// A process has replaced its program. The header's image is the one that ends.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Exec {
    /// When and where.
    pub header: Header,
    /// The image that begins.
    pub next: u64,
    /// That image's.
    pub standing: Standing,
    /// Its real user id.
    pub uid: u32,
    /// Not 0 if it has rights that this user lacks, as a set-uid program has.
    pub privileged: u32,
    /// See [`Exit::peak_pages`].
    pub peak_pages: u64,
    /// How many of the bytes that follow hold the arguments, each ended by a NUL.
    pub arguments_len: u64,
}

/// The last thread of a process has ended.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Exit {
    /// When and where.
    pub header: Header,
    /// The status, as `wait` gives it.
    pub status: u64,
    /// The most pages that were resident in any program that the process has run, as getrusage gives it.
    pub peak_pages: u64,
}

/// The room for a path in a [`Mapping`].
pub const PATH_CAPACITY: usize = 1024;

/// The longest name of one file or folder, with its NUL.
pub const NAME_CAPACITY: usize = 256;

/// A range of addresses has become executable.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Mapping {
    /// When and where.
    pub header: Header,
    /// The first address.
    pub start: u64,
    /// One past the last address.
    pub end: u64,
    /// The offset in the file that `start` shows.
    pub file_offset: u64,
    /// The file; all zero if there is none.
    pub stamp: FileStamp,
    /// Tells the file from others with its stamp, for as long as it is in use: it is made from the address of the
    /// kernel's inode. Under overlayfs that is the layer's inode, unless another thread was changing the mappings.
    pub inode: u64,
    /// How much of `path` is used.
    pub path_len: u64,
    /// The path's names, last first, each ended by a NUL.
    pub path: [u8; PATH_CAPACITY + NAME_CAPACITY],
}
