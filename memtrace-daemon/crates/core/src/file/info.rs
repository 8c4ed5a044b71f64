//! What the daemon reads from a file as it opens it.

use std::ops::Range;

use memtrace_common::{maps::FileStamp, python::Interpreter};

use super::Segments;

/// What a file holds, apart from its allocators, which take much longer to find.
#[derive(Debug, Default)]
pub struct FileInfo {
    /// Names these contents of this inode. A file that is renamed or opened again keeps it, and an overwritten one doesn't.
    pub serial: u64,
    /// As it was when it was first opened.
    pub stamp: FileStamp,
    /// See [`Mapping::inode`](memtrace_common::record::Mapping::inode).
    pub inode: u64,
    /// Its GNU build id, if it has one.
    pub build_id: Option<Vec<u8>>,
    /// Whether it is a 32-bit ELF file, whose processes can't be traced.
    pub is_32_bit: bool,
    /// The parts that are loaded.
    pub segments: Segments,
    /// Whether it is a Python interpreter.
    pub python: Python,
    /// Whether it looks able to switch stacks from a timer's signal handler. If that interrupts a call that has a return
    /// probe, the kernel kills the process.
    pub switches_stacks: bool,
}

impl FileInfo {
    /// Whether both are the same file on disk, so that a probe on either is a probe on both. One must be open.
    pub fn shares_inode(&self, other: &Self) -> bool {
        (self.inode, self.stamp.inode) == (other.inode, other.stamp.inode)
    }
}

/// Whether a file is a Python interpreter.
#[derive(Debug, Default)]
pub enum Python {
    /// It is not.
    #[default]
    No,
    /// It is one whose frames can't be read, for this reason.
    Unreadable(String),
    /// It is one whose frames can be read.
    Build(Box<PythonBuild>),
}

/// One build of CPython.
#[derive(Debug)]
pub struct PythonBuild {
    /// The layout of its structures, as the kernel needs it.
    pub interpreter: Interpreter,
    /// As in 3.`minor`.
    pub minor: u8,
    /// Whether it is built without the global interpreter lock.
    pub free_threaded: bool,
    /// The addresses of the function that evaluates bytecode, as the file counts them.
    pub evaluator: Range<u64>,
    /// In a tail-calling build: those of the functions that each run one instruction, and then jump to the next. One of
    /// them is on the stack for each call of the evaluator, whose own frame is not if the compiler has inlined it.
    pub handlers: Vec<Range<u64>>,
}

/// The addresses of the code that has one frame on the stack for each call of a Python interpreter's evaluator.
#[derive(Debug, Default)]
pub struct Evaluator(Vec<Range<u64>>);

impl Evaluator {
    /// The `parts` must not lie inside each other.
    pub fn new(mut parts: Vec<Range<u64>>) -> Self {
        parts.sort_unstable_by_key(|part| (part.start, part.end));
        Self(parts)
    }

    /// Whether `address` is in it.
    pub fn contains(&self, address: u64) -> bool {
        self.0[..self.0.partition_point(|part| part.start <= address)]
            .last()
            .is_some_and(|part| address < part.end)
    }
}
