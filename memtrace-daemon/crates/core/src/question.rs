//! What the engine has to have read for it, from a file or from `/proc`, before it can go on with an image's records.
//!
//! Any of these reads can hang, since the traced process chooses the file system. So each question gets an answer in a
//! limited time, if need be an empty one. The real answer may follow, with the same ticket.

use std::{ops::Range, path::PathBuf, sync::Arc};

use memtrace_common::{arch::Rule, maps::FileStamp};

use crate::{
    FileId, ImageId, TreeId,
    file::{Evaluator, FileInfo, MappedFile},
    stack::PythonText,
};

/// Ties an answer to its question.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub(crate) u64);

/// Something to read for the engine.
#[derive(Clone, Debug)]
pub enum Question {
    /// Open the file behind a mapping, and keep it open until [`Effect::Close`](crate::effect::Effect::Close).
    File(Arc<FileMapping>),
    /// Read a file's unwind table.
    Table(Arc<MappedFile>),
    /// Read a constant from a Python interpreter's file. The kernel can't read a page that the process has never touched.
    Constant(Arc<MappedFile>, Constant),
    /// Read `PYTHONMALLOC` from a process's environment.
    PythonMalloc {
        /// The image that it should still be running.
        image: ImageId,
        /// The process.
        pid: u32,
    },
    /// List a process's executable mappings, and open their files, because the kernel could not report one.
    Mappings {
        /// The image that it should still be running.
        image: ImageId,
        /// The process.
        pid: u32,
    },
}

/// The answer to the [`Question`] of the same name. Each has `None` if the read has failed, or its process has gone.
pub enum Answer {
    /// What the file behind the mapping holds.
    File(Arc<FileMapping>, Option<Arc<FileInfo>>),
    /// The file's unwind table.
    Table(Arc<MappedFile>, Option<TableRead>),
    /// The constant's contents.
    Constant(Constant, Option<PythonText>),
    /// The variable's value, which is empty if it is not set.
    PythonMalloc(ImageId, Option<Vec<u8>>),
    /// All of the image's executable mappings.
    Mappings(ImageId, Option<Vec<FoundMapping>>),
}

impl Question {
    /// The answer for when none can be had.
    pub(crate) fn unanswered(self) -> Answer {
        match self {
            Self::File(mapping) => Answer::File(mapping, None),
            Self::Table(file) => Answer::Table(file, None),
            Self::Constant(_, constant) => Answer::Constant(constant, None),
            Self::PythonMalloc { image, .. } => Answer::PythonMalloc(image, None),
            Self::Mappings { image, .. } => Answer::Mappings(image, None),
        }
    }

    /// Whether the answer to one is the answer to both.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Table(own), Self::Table(other)) => own.id == other.id,
            (Self::Constant(_, own), Self::Constant(_, other)) => own == other,
            _ => false,
        }
    }
}

/// An executable mapping of a file, as the kernel has reported it.
#[derive(Debug)]
pub struct FileMapping {
    /// The image that made it.
    pub image: ImageId,
    /// That image's tree.
    pub tree: TreeId,
    /// The real user id of its process.
    pub uid: Option<u32>,
    /// The parent of its process, which most likely sees the same files, and may outlive it.
    pub parent_pid: u32,
    /// The thread that made it.
    pub tid: u32,
    /// When it was made.
    pub time: u64,
    /// Where it is in the process.
    pub addresses: Range<u64>,
    /// The offset in the file that the first address shows.
    pub offset: u64,
    /// Whether an exec made it. The kernel then reports only one of the file's segments.
    pub by_exec: bool,
    /// In the process's mount namespace.
    pub path: PathBuf,
    /// Tells whether a file that is opened by its path is still the one that was mapped.
    pub stamp: FileStamp,
    /// See [`Mapping::inode`](memtrace_common::record::Mapping::inode).
    pub inode: u64,
}

/// A file that the daemon has found by itself.
pub struct FoundFile {
    /// As its process would name it.
    pub path: PathBuf,
    /// `None` if it could not be opened.
    pub info: Option<Arc<FileInfo>>,
}

/// An executable mapping from `/proc`.
pub struct FoundMapping {
    /// Where it is in the process.
    pub addresses: Range<u64>,
    /// The offset in the file that the first address shows.
    pub offset: u64,
    /// `None` for code that is in no file.
    pub file: Option<FoundFile>,
}

/// A file's unwind information, in memory.
pub trait UnwindTable: Send {
    /// How to find the caller of the instruction at `offset` in the file. `None` if no rule can say that.
    fn rule(&mut self, offset: u64) -> Option<Rule>;

    /// The same for whole ranges among these `offsets`, in order. Some may be left out.
    fn rules_in(&mut self, offsets: Range<u64>) -> Vec<(Range<u64>, Rule)>;

    /// About how much memory it takes.
    fn weight(&self) -> usize;
}

/// The answer to [`Question::Table`].
pub struct TableRead {
    /// `None` if the file has none.
    pub table: Option<Box<dyn UnwindTable>>,
    /// For a Python interpreter: the addresses of its evaluator, with the parts that the compiler has moved out of the way.
    pub evaluator: Option<Evaluator>,
}

/// A str or a bytes in a Python interpreter's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Constant {
    /// The interpreter.
    pub file: FileId,
    /// As the file counts addresses.
    pub address: u64,
    /// Which part of a code object it is: one of [`part`](memtrace_common::python::part).
    pub part: u32,
}
