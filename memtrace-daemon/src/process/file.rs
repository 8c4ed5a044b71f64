//! An executable or a library that processes have mapped.
//!
//! It is opened as soon as it is mapped, and closed soon after its last user has gone. What has been found out about
//! it stays, with the names of its frames, for as long as any kept process refers to it.

use std::{
    fs::{File, Metadata},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use hashbrown::HashMap;
use memtrace_common::maps::FileStamp;
use memtrace_proto::Frame;
use rustix::fs::{StatVfsMountFlags, fstatvfs};

use super::{Allocators, Part};
use crate::{elf, stack::python};

/// Names a file for as long as it is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(pub u32);

impl FileId {
    /// Ids are this wide, so that a frame fits in a word.
    pub const BITS: u32 = 26;
}

/// Counts how often a file has been taken into use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Generation(u64);

#[derive(Debug, Default)]
struct Handle {
    file: Option<Arc<File>>,
    generation: Generation,
    has_been_reopened: bool,
}

#[derive(Debug)]
pub struct MappedFile {
    pub id: FileId,
    /// The path by which it was first mapped, in that process's mount namespace.
    pub path: PathBuf,
    pub stamp: FileStamp,
    /// See [`Mapping::inode`](memtrace_common::record::Mapping::inode).
    inode: u64,
    handle: Mutex<Handle>,
    /// Whether it could be opened when it was first mapped.
    pub was_opened: bool,
    pub is_32_bit: bool,
    build_id: Option<Vec<u8>>,
    allocators: [OnceLock<Allocators>; 2],
    python: OnceLock<python::Finding>,
    /// Whether it may switch stacks from a signal handler, once that has been looked into.
    pub preempts: OnceLock<bool>,
    /// By offset, the frames that were named before it was closed.
    names: Mutex<HashMap<u64, Vec<Frame>>>,
}

impl MappedFile {
    pub(super) fn new(id: FileId, path: PathBuf, stamp: FileStamp, inode: u64, file: Option<File>) -> Self {
        Self {
            id,
            path,
            stamp,
            inode,
            was_opened: file.is_some(),
            is_32_bit: file.as_ref().is_some_and(elf::is_32_bit),
            build_id: file.as_ref().and_then(elf::build_id),
            handle: Mutex::new(Handle { file: file.map(Arc::new), ..Handle::default() }),
            allocators: Default::default(),
            python: OnceLock::new(),
            preempts: OnceLock::new(),
            names: Mutex::default(),
        }
    }

    fn handle(&self) -> MutexGuard<'_, Handle> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The open file, whatever has become of its contents.
    pub fn descriptor(&self) -> Option<Arc<File>> {
        self.handle().file.clone()
    }

    /// The open file, unless it is closed or has been overwritten.
    pub fn contents(&self) -> Option<Arc<File>> {
        self.descriptor().filter(|file| self.is_unchanged(file))
    }

    /// Whether `file`, which has been open since it was known to be this one, still has the same contents.
    pub fn is_unchanged(&self, file: &File) -> bool {
        let Some(now) = stamp(file).filter(|_| self.stamp != FileStamp::VDSO) else { return true };
        match &self.build_id {
            _ if now == self.stamp => true,
            Some(id) => now.size == self.stamp.size && elf::build_id(file).as_ref() == Some(id),
            None => now.lasting() == self.stamp.lasting(),
        }
    }

    /// Keeps any [`Self::close`] that is under way from taking effect.
    pub(super) fn keep_open(&self) {
        self.handle().generation.0 += 1;
    }

    pub(super) fn reopen(&self, file: File) {
        let mut handle = self.handle();
        handle.file = Some(Arc::new(file));
        handle.has_been_reopened = true;
    }

    pub fn has_been_reopened(&self) -> bool {
        self.handle().has_been_reopened
    }

    pub fn generation(&self) -> Generation {
        self.handle().generation
    }

    /// Closes it, unless it has been taken into use since `generation`.
    pub fn close(&self, generation: Generation) {
        let mut handle = self.handle();
        let is_unused = handle.generation == generation;
        let file = handle.file.take_if(|_| is_unused);
        // Freeing a deleted file takes a while.
        drop(handle);
        drop(file);
    }

    /// Whether both are the same file on disk, which a probe on either would be a probe on. One must be open or probed.
    pub fn shares_inode(&self, other: &Self) -> bool {
        self.id == other.id
            || (self.was_opened && (self.inode, self.stamp.inode) == (other.inode, other.stamp.inode))
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.build_id.as_deref()
    }

    /// Whether it is a Python interpreter. The first call reads it.
    pub fn python(&self) -> &python::Finding {
        self.python
            .get_or_init(|| self.contents().map_or(python::Finding::NotPython, |it| python::inspect(&it)))
    }

    pub fn python_build(&self) -> Option<&python::Build> {
        if let python::Finding::Python(build) = self.python() { Some(build) } else { None }
    }

    /// It is set once that part has been inspected.
    pub fn allocators(&self, part: Part) -> &OnceLock<Allocators> {
        &self.allocators[part as usize]
    }

    pub fn names(&self) -> MutexGuard<'_, HashMap<u64, Vec<Frame>>> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn stamp(file: &File) -> Option<FileStamp> {
    let metadata = file.metadata().ok()?;
    Some(FileStamp {
        size: metadata.size(),
        modified_seconds: metadata.mtime() as u64,
        modified_nanoseconds: metadata.mtime_nsec() as u32,
        inode: metadata.ino() as u32,
        changed: (metadata.ctime() as u64)
            .wrapping_mul(1_000_000_000)
            .wrapping_add(metadata.ctime_nsec() as u64),
    })
}

/// The free bytes of the file's file system, if that can be written to.
pub fn room_beside(file: &File) -> Option<u64> {
    let disk =
        fstatvfs(file).ok().filter(|it| it.f_blocks > 0 && !it.f_flag.contains(StatVfsMountFlags::RDONLY))?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Whether so few copies of the file would fill its file system that it must not be held after it has been deleted.
pub fn crowds_its_disk(file: &File) -> bool {
    const COPIES: u64 = 4;
    room_beside(file).zip(file.metadata().ok()).is_some_and(|(room, it)| room / COPIES < it.blocks() * 512)
}

/// Opens a path that another process controls. Opening a FIFO would block, and opening a device can set it off.
pub fn open_regular(path: &Path) -> Option<File> {
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
    place.metadata().ok().filter(Metadata::is_file)?;
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(format!("/proc/self/fd/{}", place.as_raw_fd()))
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fifo_is_not_opened() {
        let folder = tempfile::tempdir().unwrap();
        nix::unistd::mkfifo(&folder.path().join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(open_regular(&folder.path().join("fifo")).is_none());
    }
}
