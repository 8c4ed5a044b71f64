//! Which file is at which executable address of a process.
//!
//! Only the unmapping of a whole piece of a file is tracked, so that the file can be closed. Other stale entries do no
//! harm: code can't run at an address until a new mapping has replaced the old one.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use memtrace_common::arch::LARGEST_PAGE;

use super::MappedFile;
use crate::FileId;

/// A JIT compiler can make any number. Beyond this, code in no file is not kept, and stacks end there.
const MAX_MAPPINGS: usize = 65_536;

/// The last [`Mappings::version`] that was given out.
static LAST_VERSION: AtomicU64 = AtomicU64::new(0);

/// A range of executable addresses.
#[derive(Clone)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// The file, and the offset in it that `start` shows.
    pub file: Option<(Arc<MappedFile>, u64)>,
}

impl Mapping {
    /// What is added to the addresses that its file counts.
    pub fn shift(&self) -> Option<u64> {
        let (file, offset) = self.file.as_ref()?;
        // A mapping starts at the page that holds its segment's first byte.
        let (own, own_offset) =
            file.info()?.segments.code().find(|(_, at)| at.wrapping_sub(*offset) < LARGEST_PAGE as u64)?;
        Some(self.start.wrapping_add(own_offset.wrapping_sub(*offset)).wrapping_sub(own.start))
    }

    /// The other executable segments of a file that the kernel has loaded, of which this is one.
    pub fn siblings(&self) -> Vec<Self> {
        let Some((file, offset)) = &self.file else { return Vec::new() };
        let code: Vec<_> = file.info().iter().flat_map(|info| info.segments.code()).collect();
        // A mapping starts at the page that holds its segment's first byte.
        let Some((own, own_offset)) =
            code.iter().find(|(_, at)| at.wrapping_sub(*offset) < LARGEST_PAGE as u64)
        else {
            return Vec::new();
        };
        let shift = (self.start + (own_offset - offset)).wrapping_sub(own.start);
        let others = code.iter().filter(|(addresses, _)| addresses != own).map(|(addresses, offset)| Self {
            start: addresses.start.wrapping_add(shift),
            end: addresses.end.wrapping_add(shift),
            file: Some((file.clone(), *offset)),
        });
        others.filter(|mapping| mapping.start < mapping.end).collect()
    }
}

/// An image's mappings. Cloning is cheap: a forked child shares its parent's until either maps something.
#[derive(Clone, Default)]
pub struct Mappings {
    by_start: Arc<BTreeMap<u64, Mapping>>,
    version: u64,
}

impl Mappings {
    /// A number that only equal mappings share, so that what was found in them can be remembered.
    pub fn version(&self) -> u64 {
        self.version
    }

    fn edit(&mut self) -> &mut BTreeMap<u64, Mapping> {
        self.version = LAST_VERSION.fetch_add(1, Ordering::Relaxed) + 1;
        Arc::make_mut(&mut self.by_start)
    }

    /// Adds a mapping in place of whatever it overlaps.
    pub fn insert(&mut self, new: Mapping) {
        let overlapped: Vec<Mapping> = self.overlapping(&new).cloned().collect();
        let is_covered = |old: &Mapping| old.file.is_none() && old.start <= new.start && new.end <= old.end;
        if new.file.is_none() && overlapped.iter().any(is_covered) {
            return;
        }
        let by_start = self.edit();
        for old in overlapped {
            by_start.remove(&old.start);
            if old.end > new.end {
                let file =
                    old.file.clone().map(|(file, offset)| (file, offset.wrapping_add(new.end - old.start)));
                by_start.insert(new.end, Mapping { start: new.end, end: old.end, file });
            }
            if old.start < new.start {
                by_start.insert(old.start, Mapping { end: new.start, ..old });
            }
        }
        if new.file.is_some() || by_start.len() < MAX_MAPPINGS {
            by_start.insert(new.start, new);
        }
    }

    /// Removes the mappings of files that lie inside `range` and `were_there` when it was unmapped. Says whether there were any.
    pub fn remove(&mut self, range: Range<u64>, were_there: impl Fn(&MappedFile) -> bool) -> bool {
        let is_gone =
            |it: &&Mapping| it.end <= range.end && it.file.as_ref().is_some_and(|(file, _)| were_there(file));
        let gone: Vec<_> =
            self.by_start.range(range.clone()).map(|(_, it)| it).filter(is_gone).map(|it| it.start).collect();
        for start in &gone {
            self.edit().remove(start);
        }
        !gone.is_empty()
    }

    pub fn overlaps(&self, mapping: &Mapping) -> bool {
        self.overlapping(mapping).next().is_some()
    }

    fn overlapping(&self, mapping: &Mapping) -> impl Iterator<Item = &Mapping> {
        let start = mapping.start;
        self.by_start.range(..mapping.end).rev().map(|(_, old)| old).take_while(move |old| old.end > start)
    }

    /// The file at `address`, and the offset in it.
    pub fn find(&self, address: u64) -> Option<(&Arc<MappedFile>, u64)> {
        let (_, mapping) =
            self.by_start.range(..=address).next_back().filter(|(_, mapping)| address < mapping.end)?;
        mapping.file.as_ref().map(|(file, offset)| (file, offset.wrapping_add(address - mapping.start)))
    }

    /// Whether there is code at `address`, in a file or not.
    pub fn is_code(&self, address: u64) -> bool {
        self.overlaps(&Mapping { start: address, end: address.saturating_add(1), file: None })
    }

    pub fn of_file(&self, id: FileId) -> impl Iterator<Item = &Mapping> {
        self.by_start
            .values()
            .filter(move |mapping| mapping.file.as_ref().is_some_and(|(file, _)| file.id == id))
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<MappedFile>> {
        self.by_start.values().filter_map(|mapping| mapping.file.as_ref().map(|(file, _)| file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::file::FileTable;

    #[test]
    fn a_new_mapping_replaces_exactly_what_it_covers() {
        let mut files = FileTable::default();
        let [old, new] = [(); 2].map(|()| files.name_only("lib".into()));
        let mut mappings = Mappings::default();
        mappings.insert(Mapping { start: 100, end: 200, file: Some((old.clone(), 1000)) });
        let parent = mappings.clone();
        mappings.insert(Mapping { start: 120, end: 140, file: Some((new.clone(), 0)) });
        mappings.insert(Mapping { start: 135, end: 150, file: None });

        let at =
            |mappings: &Mappings, address| mappings.find(address).map(|(file, offset)| (file.id, offset));
        let found = [99, 119, 120, 134, 135, 149, 150, 200].map(|address| at(&mappings, address));
        let old = |offset| Some((old.id, offset));
        let new = |offset| Some((new.id, offset));
        assert_eq!(found, [None, old(1019), new(0), new(14), None, None, old(1050), None]);
        assert_eq!(at(&parent, 130), old(1030));
    }
}
