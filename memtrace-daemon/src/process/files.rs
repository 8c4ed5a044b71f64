//! Telling which file a mapping is of, so that all processes share one [`MappedFile`] for each.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{Arc, Weak},
};

use hashbrown::HashMap;
use memtrace_common::maps::FileStamp;
use procfs::process::{MMapPath, Process};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Allocators, FileId, MappedFile, Part, open_regular, stamp};
use crate::elf;

/// Gives the [`inode`](memtrace_common::record::Mapping::inode) of an open file.
type InodeOf = Box<dyn Fn(&File) -> Option<u64> + Send>;

/// A file that the kernel has told us of.
pub struct Sighting {
    pub stamp: FileStamp,
    pub inode: u64,
    pub path: PathBuf,
    /// The link in `/proc` that leads to it, while its process lives.
    pub link: PathBuf,
    /// Where it may be after that.
    pub guesses: Vec<PathBuf>,
}

pub struct Files {
    inode_of: InodeOf,
    /// By the lasting part of the stamp, and the inode.
    known: HashMap<(FileStamp, u64), Weak<MappedFile>>,
    by_id: HashMap<FileId, Weak<MappedFile>>,
    last_id: u32,
}

impl Files {
    pub fn new(inode_of: impl Fn(&File) -> Option<u64> + Send + 'static) -> Self {
        Self { inode_of: Box::new(inode_of), known: HashMap::new(), by_id: HashMap::new(), last_id: 0 }
    }

    /// Opens the file if need be, and if `may_keep` allows it the descriptor.
    pub fn find(&mut self, seen: Sighting, may_keep: impl FnOnce(&File) -> bool) -> Arc<MappedFile> {
        let Sighting { stamp, inode, path, link, guesses } = seen;
        let known = self.take_known(stamp, inode);
        if let Some(file) = known.as_ref().filter(|file| file.contents().is_some()) {
            return file.clone();
        }
        let open = |place: &PathBuf| {
            let file = open_regular(place)
                .filter(|it| self::stamp(it).map(FileStamp::lasting) == Some(stamp.lasting()))?;
            Some(((self.inode_of)(&file)?, file))
        };
        // A guess can lead to a twin, in another mount of the same image.
        let found =
            open(&link).or_else(|| guesses.iter().filter_map(open).find(|(found, _)| *found == inode));
        match (found.filter(|(_, file)| may_keep(file)), known) {
            (Some((inode, file)), _) => self.take_in(path, stamp, inode, file),
            (None, Some(known)) if known.stamp == stamp => known,
            (None, _) => self.add(path, stamp, inode, None),
        }
    }

    /// The file that `handle` has open.
    pub fn adopt(&mut self, path: PathBuf, handle: File) -> Arc<MappedFile> {
        match stamp(&handle).zip((self.inode_of)(&handle)) {
            Some((stamp, inode)) => self.take_in(path, stamp, inode, handle),
            None => self.unreadable(path),
        }
    }

    /// Stands for a file of which we only have the name.
    pub fn unreadable(&mut self, path: PathBuf) -> Arc<MappedFile> {
        self.add(path, FileStamp { size: 1, ..FileStamp::default() }, 0, None)
    }

    pub fn vdso(&mut self) -> Arc<MappedFile> {
        let known = self.take_known(FileStamp::VDSO, 0);
        known.unwrap_or_else(|| self.add("[vdso]".into(), FileStamp::VDSO, 0, copy_vdso().ok()))
    }

    fn take_known(&self, stamp: FileStamp, inode: u64) -> Option<Arc<MappedFile>> {
        self.known.get(&(stamp.lasting(), inode))?.upgrade().inspect(|file| file.keep_open())
    }

    fn take_in(&mut self, path: PathBuf, stamp: FileStamp, inode: u64, handle: File) -> Arc<MappedFile> {
        // While a file is closed, its inode can go to a new one of the same size and date.
        let is_same = |file: &MappedFile| {
            file.was_opened
                && (file.stamp == stamp
                    || file.build_id().is_some_and(|id| elf::build_id(&handle).as_deref() == Some(id)))
        };
        match self.take_known(stamp, inode) {
            Some(file) if file.contents().is_some() => file,
            Some(file) if is_same(&file) => {
                file.reopen(handle);
                file
            }
            _ => self.add(path, stamp, inode, Some(handle)),
        }
    }

    fn add(&mut self, path: PathBuf, stamp: FileStamp, inode: u64, handle: Option<File>) -> Arc<MappedFile> {
        // Generated code can be mapped from shared memory that changes too often to be opened.
        let name = path.to_string_lossy();
        let is_memory =
            handle.is_none() && ["/memfd:", "/dev/zero", "/SYSV"].iter().any(|it| name.starts_with(it));
        let has_no_allocator = is_memory || stamp.size == 0 || stamp == FileStamp::VDSO;
        let file = Arc::new(MappedFile::new(self.new_id(), path, stamp, inode, handle));
        if has_no_allocator {
            Part::traced(true).for_each(|part| drop(file.allocators(part).set(Allocators::default())));
            let _ = file.preempts.set(false);
        }
        self.known.insert((stamp.lasting(), inode), Arc::downgrade(&file));
        self.by_id.insert(file.id, Arc::downgrade(&file));
        file
    }

    /// The numbers go round, past those that are taken. Far fewer files than there are ids fit in memory.
    fn new_id(&mut self) -> FileId {
        loop {
            self.last_id = (self.last_id + 1) % (1 << FileId::BITS);
            if !self.by_id.contains_key(&FileId(self.last_id)) {
                return FileId(self.last_id);
            }
        }
    }

    pub fn is_kept(&self, id: FileId) -> bool {
        self.by_id.contains_key(&id)
    }

    /// Forgets the files that nothing refers to.
    pub fn sweep(&mut self) {
        self.known.retain(|_, file| file.strong_count() > 0);
        self.by_id.retain(|_, file| file.strong_count() > 0);
    }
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

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use super::*;

    const INODE: u64 = 7;

    fn find(files: &mut Files, stamp: FileStamp, inode: u64, guess: &Path) -> Arc<MappedFile> {
        files.find(
            Sighting { stamp, inode, path: guess.into(), link: "".into(), guesses: vec![guess.into()] },
            |_| true,
        )
    }

    fn write(path: &Path) -> FileStamp {
        fs::write(path, "code").unwrap();
        stamp(&File::open(path).unwrap()).unwrap()
    }

    #[test]
    fn a_file_outlives_its_name_but_not_its_contents() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lib");
        let other = folder.path().join("other");
        let stamp = write(&path);
        let _ = write(&other);
        let mut files = Files::new(|_| Some(INODE));
        assert!(find(&mut files, stamp, INODE, &other).contents().is_none());

        let file = find(&mut files, stamp, INODE, &path);
        let mut writer = File::options().append(true).open(&path).unwrap();
        fs::remove_file(&path).unwrap();
        assert!(file.contents().is_some());
        assert_eq!(find(&mut files, stamp, INODE, &path).id, file.id);
        writer.write_all(b"more").unwrap();
        assert!(file.contents().is_none());
    }

    #[test]
    fn a_twin_is_another_file_and_a_closed_one_comes_back() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lib");
        let stamp = write(&path);
        let mut files = Files::new(|_| Some(INODE));
        let file = find(&mut files, stamp, INODE, &path);
        let twin = find(&mut files, stamp, INODE + 2, &path);
        assert!(twin.id != file.id && twin.contents().is_none() && !file.shares_inode(&twin));

        let unused_since = file.generation();
        file.close(unused_since);
        assert!(file.contents().is_none());
        assert_eq!(find(&mut files, stamp, INODE, &path).id, file.id);
        file.close(unused_since);
        assert!(file.contents().is_some());
    }

    #[test]
    fn ids_go_round_past_those_that_are_taken() {
        let mut files = Files::new(|_| None);
        let kept = [(); 2].map(|()| files.unreadable("old".into()));
        files.last_id = (1 << FileId::BITS) - 2;
        let ids = [(); 3].map(|()| files.unreadable("new".into()).id.0);
        assert_eq!((kept.map(|file| file.id.0), ids), ([1, 2], [(1 << FileId::BITS) - 1, 0, 3]));
    }
}
