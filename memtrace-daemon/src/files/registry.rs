//! Opening files, so that each has one descriptor and is only examined once.

use std::{
    fs::{self, File, Metadata},
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use hashbrown::HashMap;
use memtrace_common::maps::FileStamp;
use memtrace_core::{
    file::{FileInfo, MappedFile},
    question::FileMapping,
};
use procfs::process::{MMapPath, Process};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{OpenFile, info};
use crate::{
    elf,
    linux::{
        file::{Descriptor, open_regular, stamp},
        maps,
        pool::{self, Group},
    },
};

/// Gives the [`inode`](memtrace_common::record::Mapping::inode) of an open file.
type InodeOf = dyn Fn(&File) -> Option<u64> + Send + Sync;

/// A file that has been opened, and may turn out to be one that is open already.
struct Candidate {
    file: File,
    metadata: Metadata,
    stamp: FileStamp,
    inode: u64,
}

/// It keeps nothing alive, and is never locked during a read.
#[derive(Default)]
struct Index {
    /// By the lasting part of the stamp, and the inode.
    infos: HashMap<(FileStamp, u64), Weak<FileInfo>>,
    /// By [`FileInfo::serial`].
    open: HashMap<u64, Weak<OpenFile>>,
    last_serial: u64,
    /// The size at which the dead entries are next taken out.
    sweep_at: usize,
}

impl Index {
    fn info(&self, stamp: FileStamp, inode: u64) -> Option<Arc<FileInfo>> {
        self.infos.get(&(stamp.lasting(), inode))?.upgrade()
    }

    fn open(&self, info: &FileInfo) -> Option<Arc<OpenFile>> {
        self.open.get(&info.serial)?.upgrade()
    }

    /// Another thread may have examined the same file meanwhile. Then its result stands.
    fn add_info(&mut self, info: FileInfo) -> Arc<FileInfo> {
        if let Some(known) = self.info(info.stamp, info.inode).filter(|known| known.stamp == info.stamp) {
            return known;
        }
        if self.infos.len().max(self.open.len()) >= self.sweep_at {
            self.infos.retain(|_, info| info.strong_count() > 0);
            self.open.retain(|_, open| open.strong_count() > 0);
            self.sweep_at = 2 * self.infos.len().max(self.open.len()) + 64;
        }
        self.last_serial += 1;
        let info = Arc::new(FileInfo { serial: self.last_serial, ..info });
        self.infos.insert((info.stamp.lasting(), info.inode), Arc::downgrade(&info));
        info
    }
}

/// A handle to all the files that are open. The methods that open one can block, and belong on the pool.
#[derive(Clone)]
pub struct OpenFiles {
    inode_of: Arc<InodeOf>,
    index: Arc<Mutex<Index>>,
}

impl OpenFiles {
    pub fn new(inode_of: impl Fn(&File) -> Option<u64> + Send + Sync + 'static) -> Self {
        Self { inode_of: Arc::new(inode_of), index: Arc::default() }
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if it is closed.
    pub fn get(&self, file: &MappedFile) -> Option<Arc<OpenFile>> {
        self.index().open(file.info()?)
    }

    pub fn open_path(&self, path: &Path) -> Option<Arc<OpenFile>> {
        self.take_in(self.candidate(path)?)
    }

    /// Opens the file behind a mapping, even if its process has gone.
    pub fn open_mapped(&self, mapping: &FileMapping) -> Option<Arc<OpenFile>> {
        if mapping.stamp == FileStamp::VDSO {
            return self.vdso();
        } else if let Some(open) = self.still_open(mapping.stamp, mapping.inode) {
            return Some(open);
        }
        let open =
            |path: &Path| self.candidate(path).filter(|it| it.stamp.lasting() == mapping.stamp.lasting());
        let relative = mapping.path.strip_prefix("/").unwrap_or(&mapping.path);
        let in_root_of = |pid| PathBuf::from(format!("/proc/{pid}/root")).join(relative);
        let paths = [in_root_of(mapping.tid), in_root_of(mapping.parent_pid), mapping.path.clone()];
        // A path can lead to a twin, in another mount of the same image.
        let by_path = || paths.iter().filter_map(|path| open(path)).find(|it| it.inode == mapping.inode);
        open(&maps::file_link(mapping.tid, &mapping.addresses))
            .or_else(by_path)
            .and_then(|it| self.take_in(it))
    }

    /// Every 64-bit process has the same vDSO, so a copy of ours will do.
    pub fn vdso(&self) -> Option<Arc<OpenFile>> {
        self.still_open(FileStamp::VDSO, 0).or_else(|| {
            let file = copy_vdso().ok()?;
            self.take_in(Candidate {
                metadata: file.metadata().ok()?,
                file,
                stamp: FileStamp::VDSO,
                inode: 0,
            })
        })
    }

    fn candidate(&self, path: &Path) -> Option<Candidate> {
        // If its closes hang, each file that we opened on it would take a descriptor for good.
        fs::metadata(path).ok().filter(|found| !pool::is_refusing(Group::Device(found.dev())))?;
        let file = open_regular(path)?;
        let metadata = file.metadata().ok()?;
        Some(Candidate { inode: (self.inode_of)(&file)?, stamp: stamp(&metadata), metadata, file })
    }

    fn still_open(&self, stamp: FileStamp, inode: u64) -> Option<Arc<OpenFile>> {
        let info = self.index().info(stamp, inode)?;
        let open = self.index().open(&info);
        open.filter(|open| open.check().is_ok())
    }

    fn take_in(&self, Candidate { file, metadata, stamp, inode }: Candidate) -> Option<Arc<OpenFile>> {
        if let Some(open) = self.still_open(stamp, inode) {
            return Some(open);
        }
        // While a file is closed, its inode can go to a new one of the same size and date.
        let is_same = |known: &Arc<FileInfo>| {
            known.stamp == stamp || (known.build_id.is_some() && known.build_id == elf::build_id(&file))
        };
        let known = self.index().info(stamp, inode);
        let info = known.filter(is_same).or_else(|| {
            let info = FileInfo { stamp, inode, ..elf::unless_reads_fail(|| info::read(&file))? };
            Some(self.index().add_info(info))
        })?;
        let new = Arc::new(OpenFile {
            descriptor: Descriptor::new(file, &metadata),
            info,
            allocators: Default::default(),
        });
        let mut index = self.index();
        index.open(&new.info).or_else(|| {
            index.open.insert(new.info.serial, Arc::downgrade(&new));
            Some(new)
        })
    }
}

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

#[cfg(test)]
mod tests {
    use memtrace_core::{ImageId, TreeId};

    use super::*;
    use crate::files::Unreadable;

    const INODE: u64 = 7;

    /// As a process that has gone has mapped it.
    fn open(files: &OpenFiles, stamp: FileStamp, inode: u64, path: &Path) -> Option<Arc<OpenFile>> {
        files.open_mapped(&FileMapping {
            image: ImageId(1),
            tree: TreeId(1),
            uid: None,
            parent_pid: 0,
            tid: 0,
            time: 0,
            addresses: 0..1,
            offset: 0,
            by_exec: false,
            path: path.into(),
            stamp,
            inode,
        })
    }

    fn write(path: &Path) -> FileStamp {
        fs::write(path, "code").unwrap();
        stamp(&fs::metadata(path).unwrap())
    }

    #[test]
    fn a_file_outlives_its_name_but_not_its_contents() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lib");
        let other = folder.path().join("other");
        let stamp = write(&path);
        let _ = write(&other);
        let files = OpenFiles::new(|_| Some(INODE));
        assert!(open(&files, stamp, INODE, &other).is_none());

        let file = open(&files, stamp, INODE, &path).unwrap();
        let mut writer = File::options().append(true).open(&path).unwrap();
        fs::remove_file(&path).unwrap();
        assert_eq!(file.read(|_, _| ()), Ok(()));
        assert!(Arc::ptr_eq(&open(&files, stamp, INODE, &path).unwrap(), &file));
        writer.write_all(b"more").unwrap();
        assert_eq!(file.read(|_, _| ()), Err(Unreadable::Overwritten));
    }

    #[test]
    fn a_twin_is_not_taken_for_the_file_and_a_closed_one_comes_back_as_itself() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lib");
        let stamp = write(&path);
        let files = OpenFiles::new(|_| Some(INODE));
        let info = open(&files, stamp, INODE, &path).unwrap().info.clone();
        assert!(files.index().open(&info).is_none());
        assert!(open(&files, stamp, INODE + 2, &path).is_none());
        assert_eq!(open(&files, stamp, INODE, &path).unwrap().info.serial, info.serial);
    }
}
