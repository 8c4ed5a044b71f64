//! Telling which file a mapping is of, so that all processes share one [`MappedFile`] for each.

use std::{
    path::PathBuf,
    sync::{Arc, Weak},
};

use hashbrown::HashMap;
use memtrace_common::maps::FileStamp;

use super::{FileInfo, MappedFile, Part};
use crate::FileId;

/// Whether the daemon has a descriptor of a file.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    NeverOpened,
    Open,
    Closed,
    Reopened,
}

/// Every file that something refers to.
#[derive(Default)]
pub struct FileTable {
    by_id: HashMap<FileId, (Weak<MappedFile>, State)>,
    /// By the stamp and the inode that the kernel's records have named.
    by_stamp: HashMap<(FileStamp, u64), FileId>,
    /// By [`FileInfo::serial`].
    by_serial: HashMap<u64, FileId>,
    last_id: u32,
}

impl FileTable {
    fn get(&self, id: Option<&FileId>) -> Option<Arc<MappedFile>> {
        self.by_id.get(id?)?.0.upgrade()
    }

    fn state(&self, id: FileId) -> Option<State> {
        self.by_id.get(&id).map(|&(_, state)| state)
    }

    pub fn is_open(&self, id: FileId) -> bool {
        matches!(self.state(id), Some(State::Open | State::Reopened))
    }

    pub fn has_been_reopened(&self, id: FileId) -> bool {
        self.state(id) == Some(State::Reopened)
    }

    pub fn is_kept(&self, id: FileId) -> bool {
        self.by_id.contains_key(&id)
    }

    /// The file that a record names, if it is open. A closed file's inode may have gone to another.
    pub fn find_open(&self, stamp: FileStamp, inode: u64) -> Option<Arc<MappedFile>> {
        self.get(self.by_stamp.get(&(stamp, inode))).filter(|file| self.is_open(file.id))
    }

    /// The file that the daemon has just opened, and that a record has named with `stamp`.
    pub fn opened(&mut self, path: PathBuf, stamp: FileStamp, info: Arc<FileInfo>) -> Arc<MappedFile> {
        let key = (stamp, info.inode);
        let unread = || self.get(self.by_stamp.get(&key)).filter(|file| file.info().is_none());
        let known = self.get(self.by_serial.get(&info.serial)).or_else(unread);
        let file = known.unwrap_or_else(|| self.add(path, stamp));
        self.by_stamp.insert(key, file.id);
        self.by_serial.insert(info.serial, file.id);
        self.by_id.entry(file.id).and_modify(|(_, state)| {
            *state = match *state {
                State::NeverOpened | State::Open => State::Open,
                State::Closed | State::Reopened => State::Reopened,
            }
        });
        file.set_info(info);
        file
    }

    /// The file that a record names, and that could not be opened.
    pub fn unreadable(&mut self, path: PathBuf, stamp: FileStamp, inode: u64) -> Arc<MappedFile> {
        let known = self.get(self.by_stamp.get(&(stamp, inode)));
        let file = known.unwrap_or_else(|| self.name_with_stamp(path, stamp));
        self.by_stamp.insert((stamp, inode), file.id);
        file
    }

    /// Stands for a file of which only the path is known.
    pub fn name_only(&mut self, path: PathBuf) -> Arc<MappedFile> {
        self.name_with_stamp(path, FileStamp { size: 1, ..FileStamp::default() })
    }

    fn name_with_stamp(&mut self, path: PathBuf, stamp: FileStamp) -> Arc<MappedFile> {
        // Generated code can be mapped from shared memory that changes too often to be opened.
        let name = path.as_os_str().as_encoded_bytes();
        let is_memory = ["/memfd:", "/dev/zero", "/SYSV"].iter().any(|it| name.starts_with(it.as_bytes()));
        let file = self.add(path, stamp);
        if is_memory {
            rule_out_allocators(&file);
        }
        file
    }

    /// Notes that the daemon is to close a file, and says whether it was open.
    pub fn close(&mut self, id: FileId) -> bool {
        let was_open = self.is_open(id);
        if was_open {
            self.by_id.entry(id).and_modify(|(_, state)| *state = State::Closed);
        }
        was_open
    }

    fn add(&mut self, path: PathBuf, stamp: FileStamp) -> Arc<MappedFile> {
        let file = Arc::new(MappedFile::new(self.new_id(), path, stamp));
        if stamp.size == 0 || stamp == FileStamp::VDSO {
            rule_out_allocators(&file);
        }
        self.by_id.insert(file.id, (Arc::downgrade(&file), State::NeverOpened));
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

    /// Forgets the files that nothing refers to, and the later stamps of the rest: each `touch` makes another.
    pub fn sweep(&mut self) {
        self.by_id.retain(|_, (file, _)| file.strong_count() > 0);
        let stamp_of = |id: &FileId| Some(self.by_id.get(id)?.0.upgrade()?.stamp);
        self.by_stamp.retain(|(stamp, _), id| stamp_of(id) == Some(*stamp));
        self.by_serial.retain(|_, id| self.by_id.contains_key(id));
    }
}

fn rule_out_allocators(file: &MappedFile) {
    Part::traced(true).for_each(|part| file.set_allocators(part, Arc::default()));
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAMP: FileStamp = FileStamp { size: 9, ..FileStamp::VDSO };

    fn info(serial: u64, inode: u64) -> Arc<FileInfo> {
        Arc::new(FileInfo { serial, stamp: STAMP, inode, ..FileInfo::default() })
    }

    #[test]
    fn a_twin_is_another_file_and_a_closed_or_touched_one_is_the_same() {
        let mut table = FileTable::default();
        let file = table.opened("lib".into(), STAMP, info(1, 7));
        let twin = table.opened("lib".into(), STAMP, info(2, 9));
        assert!(twin.id != file.id && !file.shares_inode(&twin));
        assert_eq!(table.find_open(STAMP, 7).map(|it| it.id), Some(file.id));

        assert!(table.close(file.id) && table.find_open(STAMP, 7).is_none());
        let touched = FileStamp { changed: 5, ..STAMP };
        assert_eq!(table.opened("other name".into(), touched, info(1, 7)).id, file.id);
        assert!(table.has_been_reopened(file.id) && table.find_open(touched, 7).is_some());
    }

    #[test]
    fn a_file_that_could_not_be_opened_is_filled_in_once_it_can() {
        let mut table = FileTable::default();
        let file = table.unreadable("lib".into(), STAMP, 7);
        assert!(table.find_open(STAMP, 7).is_none() && !table.close(file.id));
        assert_eq!(table.opened("lib".into(), STAMP, info(1, 7)).id, file.id);
        assert_eq!(file.info().map(|info| info.serial), Some(1));
    }

    #[test]
    fn ids_go_round_past_those_that_are_taken() {
        let mut table = FileTable::default();
        let kept = [(); 2].map(|()| table.name_only("old".into()));
        table.last_id = (1 << FileId::BITS) - 2;
        let ids = [(); 3].map(|()| table.name_only("new".into()).id.0);
        assert_eq!((kept.map(|file| file.id.0), ids), ([1, 2], [(1 << FileId::BITS) - 1, 0, 3]));
    }
}
