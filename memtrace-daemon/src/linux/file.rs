//! Opening and examining files that another process controls. All of this can block, and belongs on the [`pool`].

use std::{
    fs::{File, Metadata},
    ops::Deref,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use memtrace_common::maps::FileStamp;
use rustix::fs::{StatVfsMountFlags, fstatfs, fstatvfs};

use super::pool::{self, Group, Item, Subject};

/// An open file that any thread can drop, because the pool closes it.
pub struct Descriptor {
    /// `None` only as it is dropped.
    file: Option<File>,
    pub subject: Subject,
}

impl Descriptor {
    /// `metadata` is the file's.
    pub fn new(file: File, metadata: &Metadata) -> Self {
        let subject = Subject { group: Group::Device(metadata.dev()), item: Item::File(metadata.ino()) };
        Self { file: Some(file), subject }
    }
}

impl Deref for Descriptor {
    type Target = File;

    fn deref(&self) -> &File {
        self.file.as_ref().expect("it is only taken by drop")
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.file.take().into_iter().for_each(|file| pool::close(self.subject, file));
    }
}

pub fn stamp(metadata: &Metadata) -> FileStamp {
    FileStamp {
        size: metadata.size(),
        modified_seconds: metadata.mtime() as u64,
        modified_nanoseconds: metadata.mtime_nsec() as u32,
        inode: metadata.ino() as u32,
        changed: (metadata.ctime() as u64)
            .wrapping_mul(1_000_000_000)
            .wrapping_add(metadata.ctime_nsec() as u64),
    }
}

pub fn stamp_of(file: &File) -> Option<FileStamp> {
    file.metadata().ok().as_ref().map(stamp)
}

/// The bytes that the file takes on its disk, if it has been deleted.
pub fn deleted_size(file: &File) -> Option<u64> {
    file.metadata().ok().filter(|it| it.nlink() == 0).map(|it| it.blocks() * 512)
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

/// Whether reading it through a mapping would take much new memory, as each hole in a file of tmpfs does.
pub fn has_costly_holes(file: &File) -> bool {
    const HARMLESS: u64 = 16 << 20;
    let in_holes = file.metadata().map_or(0, |it| it.size().saturating_sub(it.blocks() * 512));
    in_holes > HARMLESS && fstatfs(file).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC)
}

/// A path that leads to an open file, whatever has become of its name.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Opens a path that another process controls. Opening a FIFO would block, and opening a device can set it off.
/// So can reading one of the kernel's own files, some of which are a device's registers.
pub fn open_regular(path: &Path) -> Option<File> {
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
    place.metadata().ok().filter(Metadata::is_file)?;
    let kernels_own = [libc::SYSFS_MAGIC, libc::PROC_SUPER_MAGIC, libc::DEBUGFS_MAGIC, libc::TRACEFS_MAGIC];
    fstatfs(&place).ok().filter(|it| !kernels_own.contains(&it.f_type))?;
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path_of(&place)).ok()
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

    #[test]
    fn the_kernels_own_files_are_not_opened() {
        assert!(open_regular("/proc/self/status".as_ref()).is_none());
        assert!(open_regular("/proc/self/exe".as_ref()).is_some());
    }

    #[test]
    fn holes_cost_memory_in_tmpfs() {
        let file = File::from(rustix::fs::memfd_create("sparse", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        assert!(!has_costly_holes(&file));
        file.set_len(1 << 30).unwrap();
        assert!(has_costly_holes(&file));
    }
}
