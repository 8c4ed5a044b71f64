//! The executables and libraries that processes have mapped.
//!
//! Each is opened once, as soon as it is mapped, and held open while any kept process needs it. So its frames
//! can be named after the process has exited and the file has been deleted.

use std::{
    fs::{File, Metadata},
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak, atomic::AtomicBool},
};

use hashbrown::HashMap;
use memtrace_common::maps::FileStamp;
use procfs::process::{MMapPath, Process};
use rustix::fs::{MemfdFlags, memfd_create};

use super::TreeId;
use crate::{elf, stack::python};

/// Names a file for as long as it is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(pub u32);

impl FileId {
    /// Ids are this wide, so that a frame fits in a word.
    pub const BITS: u32 = 26;
}

/// A file's allocators come in two parts, since the heap's can be turned on and off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Heap,
    /// CUDA's and PyTorch's.
    Devices,
}

impl Part {
    /// The parts that are probed with the heap on or off.
    pub fn traced(heap: bool) -> impl Iterator<Item = Self> + Clone {
        heap.then_some(Self::Heap).into_iter().chain([Self::Devices])
    }
}

/// What is known of one part of a file.
#[derive(Debug, Default)]
pub enum Probing {
    #[default]
    NotInspected,
    /// It holds no allocator.
    Needless,
    /// It holds an allocator that can't be probed, for this reason.
    Impossible(String),
    /// It holds an allocator, which has been probed in these trees.
    Possible(HashMap<TreeId, Probed>),
}

#[derive(Debug)]
pub struct Probed {
    pub since: u64,
    /// Whether the probes are still on, or are not to be tried again.
    pub active: bool,
    /// Why this tree could not get them.
    pub failure: Option<String>,
}

#[derive(Debug)]
pub struct MappedFile {
    pub id: FileId,
    /// The path by which it was first mapped, in that process's mount namespace.
    pub path: PathBuf,
    pub stamp: FileStamp,
    handle: Option<File>,
    build_id: Option<Vec<u8>>,
    probing: [Mutex<Probing>; 2],
    python: OnceLock<python::Finding>,
    /// Whether it has been found to hold PyTorch's allocator for CUDA, with no trace of its own.
    pub torch_without_trace: AtomicBool,
    /// Whether it may switch stacks from a signal handler, once that has been looked into.
    pub preempts: OnceLock<bool>,
    pub is_32_bit: bool,
}

impl MappedFile {
    /// The open file, unless it was gone before we could open it or has been overwritten since.
    pub fn contents(&self) -> Option<&File> {
        self.handle.as_ref().filter(|file| {
            let Some(now) = stamp(file).filter(|_| self.stamp != FileStamp::VDSO) else { return true };
            match &self.build_id {
                _ if now == self.stamp => true,
                Some(id) => now.size == self.stamp.size && elf::build_id(file).as_ref() == Some(id),
                None => now.lasting() == self.stamp.lasting(),
            }
        })
    }

    /// Whether both are the same file on disk, which a probe on either would be a probe on.
    pub fn shares_inode(&self, other: &Self) -> bool {
        let inode = |file: &Self| file.handle.as_ref()?.metadata().ok().map(|it| (it.dev(), it.ino()));
        self.id == other.id || (inode(self).is_some() && inode(self) == inode(other))
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.build_id.as_deref()
    }

    /// Whether it is a Python interpreter. The first call reads it.
    pub fn python(&self) -> &python::Finding {
        self.python.get_or_init(|| self.contents().map_or(python::Finding::NotPython, python::inspect))
    }

    pub fn python_build(&self) -> Option<&python::Build> {
        if let python::Finding::Python(build) = self.python() { Some(build) } else { None }
    }

    pub fn probing(&self, part: Part) -> MutexGuard<'_, Probing> {
        self.probing[part as usize].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes what an inspection has found: `None` for an allocator that can be probed.
    pub fn note_probing(&self, part: Part, found: Option<Probing>) {
        let mut probing = self.probing(part);
        if found.is_some() || !matches!(*probing, Probing::Possible(_)) {
            *probing = found.unwrap_or(Probing::Possible(HashMap::new()));
        }
    }

    /// Notes that one tree can't have the probes. Others may.
    pub fn note_failure(&self, part: Part, tree: TreeId, why: String) {
        self.note_probing(part, None);
        if let Probing::Possible(trees) = &mut *self.probing(part) {
            trees.insert(tree, Probed { since: u64::MAX, active: true, failure: Some(why) });
        }
    }

    /// Whether the part has yet to be inspected, or probed in `tree`.
    pub fn awaits_probes(&self, part: Part, tree: TreeId) -> bool {
        match &*self.probing(part) {
            Probing::NotInspected => true,
            Probing::Possible(trees) => !trees.get(&tree).is_some_and(|probed| probed.active),
            Probing::Needless | Probing::Impossible(_) => false,
        }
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

/// Every 64-bit process has the same vDSO, so a copy of ours will do.
fn copy_vdso() -> io::Result<File> {
    let maps = Process::myself().and_then(|me| me.maps()).map_err(io::Error::other)?;
    let (start, end) =
        maps.iter().find(|map| map.pathname == MMapPath::Vdso).ok_or(io::ErrorKind::NotFound)?.address;
    let mut image = vec![0; (end - start) as usize];
    File::open("/proc/self/mem")?.read_exact_at(&mut image, start)?;
    let mut copy = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC)?);
    copy.write_all(&image)?;
    Ok(copy)
}

/// The files that are in use, so that all processes share one [`MappedFile`] for each.
#[derive(Default)]
pub struct Files {
    by_stamp: HashMap<FileStamp, Weak<MappedFile>>,
    last_id: u32,
}

impl Files {
    /// The file with this stamp. If it is new, it is looked for in each of `places`.
    pub fn find(&mut self, stamp: FileStamp, path: PathBuf, places: &[PathBuf]) -> Arc<MappedFile> {
        let known = self.known(stamp);
        if let Some(file) = known.as_ref().filter(|file| file.contents().is_some()) {
            return file.clone();
        }
        let is_it = |file: &File| self::stamp(file).is_some_and(|found| found.lasting() == stamp.lasting());
        match (places.iter().filter_map(|place| open_regular(place)).find(is_it), known) {
            (None, Some(known)) => known,
            (handle, _) => self.add(stamp, path, handle),
        }
    }

    /// The file that `handle` has open.
    pub fn adopt(&mut self, path: PathBuf, handle: File) -> Option<Arc<MappedFile>> {
        let stamp = stamp(&handle)?;
        let known = self.known(stamp).filter(|file| file.contents().is_some());
        Some(known.unwrap_or_else(|| self.add(stamp, path, Some(handle))))
    }

    fn known(&self, stamp: FileStamp) -> Option<Arc<MappedFile>> {
        self.by_stamp.get(&stamp.lasting())?.upgrade()
    }

    pub fn vdso(&mut self) -> Arc<MappedFile> {
        let known = self.known(FileStamp::VDSO);
        known.unwrap_or_else(|| self.add(FileStamp::VDSO, "[vdso]".into(), copy_vdso().ok()))
    }

    fn add(&mut self, stamp: FileStamp, path: PathBuf, handle: Option<File>) -> Arc<MappedFile> {
        self.last_id = (self.last_id + 1) % (1 << FileId::BITS);
        let build_id = handle.as_ref().and_then(elf::build_id);
        let file = Arc::new(MappedFile {
            id: FileId(self.last_id),
            path,
            stamp,
            is_32_bit: handle.as_ref().is_some_and(elf::is_32_bit),
            handle,
            build_id,
            probing: [(); 2].map(|()| {
                Mutex::new(if stamp == FileStamp::VDSO { Probing::Needless } else { Probing::NotInspected })
            }),
            python: OnceLock::new(),
            preempts: OnceLock::new(),
            torch_without_trace: AtomicBool::new(false),
        });
        self.by_stamp.insert(stamp.lasting(), Arc::downgrade(&file));
        file
    }

    /// Forgets the files that have been closed.
    pub fn sweep(&mut self) {
        self.by_stamp.retain(|_, file| file.strong_count() > 0);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_outlives_its_name_but_not_its_contents() {
        let folder = tempfile::tempdir().unwrap();
        let (path, other) = (folder.path().join("lib"), folder.path().join("other"));
        fs::write(&path, "code").unwrap();
        fs::write(&other, "code").unwrap();
        let stamp = stamp(&File::open(&path).unwrap()).unwrap();
        let mut files = Files::default();
        assert!(files.find(stamp, path.clone(), std::slice::from_ref(&other)).contents().is_none());

        let file = files.find(stamp, path.clone(), &[other, path.clone()]);
        let mut writer = File::options().append(true).open(&path).unwrap();
        fs::remove_file(&path).unwrap();
        assert!(file.contents().is_some());
        assert_eq!(files.find(stamp, path, &[]).id, file.id);
        writer.write_all(b"more").unwrap();
        assert!(file.contents().is_none());
    }

    #[test]
    fn a_fifo_is_not_opened() {
        let folder = tempfile::tempdir().unwrap();
        nix::unistd::mkfifo(&folder.path().join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(open_regular(&folder.path().join("fifo")).is_none());
    }
}
