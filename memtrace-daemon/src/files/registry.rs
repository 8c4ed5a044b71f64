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

use super::{
    DebugSources, OpenFile,
    container::{Container, Identity, Root},
    info,
};
use crate::{
    elf,
    linux::{
        file::{Descriptor, open_regular, stamp},
        maps,
        pool::{self, Group, Item, Priority, Subject},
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
    /// So that the files of one container share a descriptor of its root.
    roots: HashMap<Identity, Weak<Root>>,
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

    fn share_root(&mut self, root: Root) -> Arc<Root> {
        self.roots.retain(|_, root| root.strong_count() > 0);
        self.roots.get(&root.identity).and_then(Weak::upgrade).unwrap_or_else(|| {
            let root = Arc::new(root);
            self.roots.insert(root.identity, Arc::downgrade(&root));
            root
        })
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
    pub debug_sources: Arc<DebugSources>,
    inode_of: Arc<InodeOf>,
    index: Arc<Mutex<Index>>,
}

impl OpenFiles {
    pub fn new(
        debug_sources: DebugSources,
        inode_of: impl Fn(&File) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        Self { debug_sources: debug_sources.into(), inode_of: Arc::new(inode_of), index: Arc::default() }
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if it is closed.
    pub fn get(&self, file: &MappedFile) -> Option<Arc<OpenFile>> {
        self.index().open(file.info()?)
    }

    pub fn open_path(&self, path: &Path) -> Option<Arc<OpenFile>> {
        self.take_in(self.candidate(path)?, None)
    }

    /// Opens a `link` in `/proc` to the file that a running process has at `path`.
    pub fn open_link(&self, pid: u32, link: &Path, path: &Path) -> Option<Arc<OpenFile>> {
        self.take_in(self.candidate(link)?, Root::of(&[pid]).map(|root| (root, path)))
    }

    /// Opens the file behind a mapping, even if its process has gone.
    pub fn open_mapped(&self, mapping: &FileMapping) -> Option<Arc<OpenFile>> {
        if mapping.stamp == FileStamp::VDSO {
            return self.vdso();
        } else if let Some(open) = self.still_open(mapping.stamp, mapping.inode) {
            return Some(open);
        }
        // Once overlayfs has copied a file up, `stat` still shows the lower file's inode number.
        let is_it = |it: &Candidate| {
            let number = if it.inode == mapping.inode { mapping.stamp.inode } else { it.stamp.inode };
            FileStamp { inode: number, ..it.stamp }.lasting() == mapping.stamp.lasting()
        };
        let open = |path: &Path| self.candidate(path).filter(is_it);
        let root = Root::of(&[mapping.tid, mapping.parent_pid]);
        let relative = mapping.path.strip_prefix("/").unwrap_or(&mapping.path);
        let in_root_of = |pid| PathBuf::from(format!("/proc/{pid}/root")).join(relative);
        let paths = [in_root_of(mapping.tid), in_root_of(mapping.parent_pid), mapping.path.clone()];
        // A path can lead to a twin, in another mount of the same image.
        let by_path = || paths.iter().filter_map(|path| open(path)).find(|it| it.inode == mapping.inode);
        open(&maps::file_link(mapping.tid, &mapping.addresses))
            .or_else(by_path)
            .and_then(|it| self.take_in(it, root.map(|root| (root, &*mapping.path))))
    }

    /// Every 64-bit process has the same vDSO, so a copy of ours will do.
    pub fn vdso(&self) -> Option<Arc<OpenFile>> {
        self.still_open(FileStamp::VDSO, 0).or_else(|| {
            let file = copy_vdso().ok()?;
            let metadata = file.metadata().ok()?;
            self.take_in(Candidate { metadata, file, stamp: FileStamp::VDSO, inode: 0 }, None)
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

    /// `foreign` is its process's root, unless that is ours, and its path.
    fn take_in(
        &self,
        Candidate { file, metadata, stamp, inode }: Candidate,
        foreign: Option<(Root, &Path)>,
    ) -> Option<Arc<OpenFile>> {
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
        let foreign = foreign.map(|(root, path)| (self.index().share_root(root), path.to_owned()));
        let new = Arc::new(OpenFile {
            container: foreign.as_ref().map(|(root, _)| Container::new(root, &file)),
            descriptor: Descriptor::new(file, &metadata),
            info,
            allocators: Default::default(),
        });
        foreign.into_iter().for_each(|(root, path)| keep_debug_files(&new, root, path));
        let mut index = self.index();
        index.open(&new.info).or_else(|| {
            index.open.insert(new.info.serial, Arc::downgrade(&new));
            Some(new)
        })
    }
}

/// Has the pool do that now, apart from the work that the file's probes wait for.
fn keep_debug_files(open: &Arc<OpenFile>, root: Arc<Root>, path: PathBuf) {
    let subject = Subject { group: Group::Container(root.identity.mount), item: Item::File(open.info.inode) };
    let open = Arc::downgrade(open);
    let keep = move || {
        let open = open.upgrade()?;
        open.container.as_ref().map(|it| it.keep_debug_files(&root, &path, &open.descriptor, &open.info))
    };
    pool::post(subject, Priority::Urgent, keep, drop);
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
        fs::write(&other, "other code").unwrap();
        let files = OpenFiles::new(DebugSources::default(), |_| Some(INODE));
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
    fn a_file_that_shows_another_inode_number_is_known_by_the_kernels_inode() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lib");
        let stamp = write(&path);
        let of_upper_file = FileStamp { inode: !stamp.inode, ..stamp };
        let files = OpenFiles::new(DebugSources::default(), |_| Some(INODE));
        assert!(open(&files, of_upper_file, INODE + 2, &path).is_none());
        assert!(open(&files, of_upper_file, INODE, &path).is_some());
    }

    #[test]
    fn a_twin_is_not_taken_for_the_file_and_a_closed_one_comes_back_as_itself() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lib");
        let stamp = write(&path);
        let files = OpenFiles::new(DebugSources::default(), |_| Some(INODE));
        let info = open(&files, stamp, INODE, &path).unwrap().info.clone();
        assert!(files.index().open(&info).is_none());
        assert!(open(&files, stamp, INODE + 2, &path).is_none());
        assert_eq!(open(&files, stamp, INODE, &path).unwrap().info.serial, info.serial);
    }
}
