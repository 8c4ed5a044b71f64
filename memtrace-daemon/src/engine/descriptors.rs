//! Keeping open the files that the engine wants open, without letting a deleted one fill its disk.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use hashbrown::HashMap;
use memtrace_core::{
    FileId, TreeId,
    effect::Closing,
    engine::Engine,
    event::Event,
    file::FileInfo,
    question::{FoundFile, FoundMapping},
};

use super::replies::Replies;
use crate::{
    files::{Found, FoundRange, OpenFile},
    linux::{
        file::{crowds_its_disk, deleted_size, room_beside},
        pool::{self, Group, Item, Priority, Subject},
        share,
    },
};

/// The nanoseconds between looks at the disks, for each file that is looked at. So looking takes a small part of a CPU.
const PAUSE_PER_FILE: u64 = 100_000;

/// A file that is only still open so that its frames can be named.
pub struct ClosingFile {
    pub closing: Closing,
    group: Group,
    open: Mutex<Option<Arc<OpenFile>>>,
}

impl ClosingFile {
    /// `None` if it had to be closed unread.
    pub fn open(&self) -> Option<Arc<OpenFile>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn close_unread(&self) {
        self.open.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

/// The files of one file system that may be in the way.
#[derive(Default)]
struct DiskCheck {
    idle: HashMap<FileId, Weak<OpenFile>>,
    /// Oldest first.
    closing: Vec<Weak<ClosingFile>>,
}

#[derive(Default)]
pub struct Descriptors {
    /// By [`FileInfo::serial`].
    open: HashMap<u64, Arc<OpenFile>>,
    /// Oldest first.
    closing: Vec<Weak<ClosingFile>>,
    /// The file systems that are being looked at.
    checks: HashMap<Group, Weak<DiskCheck>>,
    next_check: u64,
}

impl Descriptors {
    /// Keeps a file open for a tree, unless the tree has had its share of descriptors. The engine must then be told of it.
    pub fn keep(&mut self, engine: &Engine, tree: TreeId, open: Arc<OpenFile>) -> Option<Arc<FileInfo>> {
        let may_keep = self.open.contains_key(&open.info.serial)
            || share::is_fair_descriptor(&*open.descriptor, || engine.files_in(tree).count());
        may_keep.then(|| self.open.entry(open.info.serial).or_insert(open).info.clone())
    }

    /// The same for several.
    pub fn keep_files(&mut self, engine: &Engine, tree: TreeId, files: Vec<Found>) -> Vec<FoundFile> {
        files.into_iter().map(|file| self.keep_found(engine, tree, file)).collect()
    }

    /// The same for the files of mappings.
    pub fn keep_mapped(
        &mut self,
        engine: &Engine,
        tree: TreeId,
        ranges: Vec<FoundRange>,
    ) -> Vec<FoundMapping> {
        let keep = |FoundRange { addresses, offset, file }| FoundMapping {
            addresses,
            offset,
            file: file.map(|file| self.keep_found(engine, tree, file)),
        };
        ranges.into_iter().map(keep).collect()
    }

    fn keep_found(&mut self, engine: &Engine, tree: TreeId, Found { path, open }: Found) -> FoundFile {
        FoundFile { path, info: open.and_then(|open| self.keep(engine, tree, open)) }
    }

    /// Hands a file over. It is closed when the result is dropped.
    pub(super) fn release(&mut self, closing: Closing) -> Option<Arc<ClosingFile>> {
        let open = self.open.remove(&closing.file.info()?.serial)?;
        let file =
            Arc::new(ClosingFile { closing, group: open.descriptor.subject.group, open: Some(open).into() });
        self.closing.push(Arc::downgrade(&file));
        Some(file)
    }

    /// Has the pool look at the files that nobody uses, and tell the engine of those that should not linger.
    pub(super) fn check_disks(&mut self, engine: &Engine, now: u64, replies: &Replies) {
        if now < self.next_check {
            return;
        }
        self.closing.retain(|file| file.strong_count() > 0);
        self.checks.retain(|_, check| check.strong_count() > 0);
        let mut checks = HashMap::<Group, DiskCheck>::new();
        for file in engine.idle_files() {
            if let Some(open) = file.info().and_then(|info| self.open.get(&info.serial)) {
                checks
                    .entry(open.descriptor.subject.group)
                    .or_default()
                    .idle
                    .insert(file.id, Arc::downgrade(open));
            }
        }
        for file in self.closing.iter().filter_map(Weak::upgrade) {
            checks.entry(file.group).or_default().closing.push(Arc::downgrade(&file));
        }
        let count: usize = checks.values().map(|check| check.idle.len() + check.closing.len()).sum();
        self.next_check = now + count as u64 * PAUSE_PER_FILE;
        for (group, check) in checks {
            let hashbrown::hash_map::Entry::Vacant(place) = self.checks.entry(group) else { continue };
            let check = Arc::new(check);
            place.insert(Arc::downgrade(&check));
            let replies = replies.clone();
            let tell = move |result: Result<Vec<_>, _>| {
                result
                    .into_iter()
                    .filter(|it| !it.is_empty())
                    .for_each(|it| replies.tell(Event::FilesInTheWay(it)))
            };
            pool::post(Subject { group, item: Item::Any }, Priority::Urgent, move || check.run(), tell);
        }
    }
}

impl DiskCheck {
    /// Returns the idle files that are deleted, or would be in the way if they were.
    fn run(&self) -> Vec<FileId> {
        self.spare_the_disk();
        let is_in_the_way = |open: Arc<OpenFile>| {
            deleted_size(&open.descriptor).is_some() || crowds_its_disk(&open.descriptor)
        };
        self.idle
            .iter()
            .filter(|(_, open)| open.upgrade().is_some_and(is_in_the_way))
            .map(|(&id, _)| id)
            .collect()
    }

    /// If deleted files come faster than they are read, and would fill their file system, they are closed unread.
    fn spare_the_disk(&self) {
        let mut held = 0;
        for file in self.closing.iter().filter_map(Weak::upgrade) {
            let Some(open) = file.open() else { continue };
            let Some(size) = deleted_size(&open.descriptor) else { continue };
            if held > 0 && room_beside(&open.descriptor).is_some_and(|room| 2 * (held + size) > room) {
                file.close_unread();
            } else {
                held += size;
            }
        }
    }
}
