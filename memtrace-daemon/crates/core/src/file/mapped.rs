//! A program or a library that processes have mapped.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use memtrace_common::maps::FileStamp;

use super::{Allocators, Evaluator, FileInfo, Part, Python, PythonBuild};
use crate::FileId;

/// All processes that map a file share one of these. It outlives the daemon's descriptor of the file.
///
/// What is found out about the file is filled in once, and only by the engine. So an image that has ended long before
/// its files were inspected still gets the right gaps.
#[derive(Debug)]
pub struct MappedFile {
    /// The number by which frames name it.
    pub id: FileId,
    /// The path by which it was first mapped, in that process's mount namespace.
    pub path: PathBuf,
    /// As it was when it was first mapped.
    pub stamp: FileStamp,
    info: OnceLock<Arc<FileInfo>>,
    allocators: [OnceLock<Arc<Allocators>>; 2],
    /// See [`TableRead::evaluator`](crate::question::TableRead::evaluator).
    evaluator: OnceLock<Evaluator>,
}

impl MappedFile {
    pub(super) fn new(id: FileId, path: PathBuf, stamp: FileStamp) -> Self {
        Self {
            id,
            path,
            stamp,
            info: OnceLock::new(),
            allocators: Default::default(),
            evaluator: OnceLock::new(),
        }
    }

    /// `None` if it has never been opened.
    pub fn info(&self) -> Option<&FileInfo> {
        self.info.get().map(|info| &**info)
    }

    pub(super) fn set_info(&self, info: Arc<FileInfo>) {
        self.info.get_or_init(|| info);
    }

    pub(crate) fn is_32_bit(&self) -> bool {
        self.info().is_some_and(|info| info.is_32_bit)
    }

    /// Whether its name starts like this. A version can follow, or the hash that a wheel's builder adds.
    pub(crate) fn is_named(&self, start: &str) -> bool {
        self.path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
    }

    pub(crate) fn is_cuda_driver(&self) -> bool {
        self.is_named("libcuda.so")
    }

    /// Whether it is the library that `--fast` preloads.
    pub fn is_recorder(&self) -> bool {
        self.path.file_name().is_some_and(|name| name == memtrace_common::recorder::FILE_NAME)
    }

    /// See [`FileInfo::switches_stacks`].
    pub fn switches_stacks(&self) -> bool {
        self.info().is_some_and(|info| info.switches_stacks)
    }

    /// See [`FileInfo::shares_inode`].
    pub fn shares_inode(&self, other: &Self) -> bool {
        self.info().zip(other.info()).is_some_and(|(own, other)| own.shares_inode(other))
    }

    /// `None` unless it is a Python interpreter whose frames can be read.
    pub fn python_build(&self) -> Option<&PythonBuild> {
        if let Python::Build(build) = &self.info()?.python { Some(build) } else { None }
    }

    /// `None` until that part has been inspected.
    pub fn allocators(&self, part: Part) -> Option<&Arc<Allocators>> {
        self.allocators[part as usize].get()
    }

    pub(crate) fn set_allocators(&self, part: Part, found: Arc<Allocators>) {
        self.allocators[part as usize].get_or_init(|| found);
    }

    pub(crate) fn set_evaluator(&self, parts: Evaluator) {
        self.evaluator.get_or_init(|| parts);
    }

    /// Whether it is a Python interpreter of whose evaluator only the main part is known so far.
    pub(crate) fn lacks_evaluator_parts(&self) -> bool {
        self.python_build().is_some() && self.evaluator.get().is_none()
    }

    /// Whether the instruction at `offset` in the file belongs to a Python evaluator.
    pub(crate) fn is_evaluator(&self, offset: u64) -> bool {
        let Some((info, build)) = self.info().zip(self.python_build()) else { return false };
        info.segments.address_of(offset).is_some_and(|address| match self.evaluator.get() {
            Some(parts) => parts.contains(address),
            None if build.handlers.is_empty() => build.evaluator.contains(&address),
            None => build.handlers.iter().any(|handler| handler.contains(&address)),
        })
    }
}
