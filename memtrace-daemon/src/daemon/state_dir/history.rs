//! The snapshots of `--snapshot-every`, such as `history/20261226T030000.000Z-periodic.memtrace`.

use std::{fs, io, path::PathBuf, time::SystemTime};

use regex_lite::Regex;

use super::{
    SNAPSHOT,
    folder::{BLOCK_BYTES, Folder, STAMP, stamp, time_of, unix_ns},
    thinning::{Entry, Room, next_to_go},
};

/// Why a snapshot of the history is taken.
#[derive(Clone, Copy)]
pub enum Occasion {
    Periodic,
    Shutdown,
}

impl Occasion {
    pub fn name_at(self, time: SystemTime) -> String {
        let occasion = match self {
            Self::Periodic => "periodic",
            Self::Shutdown => "shutdown",
        };
        format!("{}-{occasion}", stamp(time))
    }
}

pub struct History {
    pub folder: Folder,
    /// Matches the names that we give. Other files are left alone.
    pattern: Regex,
}

impl History {
    pub fn open(folder: Folder) -> anyhow::Result<Self> {
        folder.remove_drafts()?;
        Ok(Self { folder, pattern: Regex::new(&format!("^{STAMP}-(periodic|shutdown)$"))? })
    }

    /// Oldest first.
    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        let ours = self.folder.files(SNAPSHOT)?.into_iter().filter(|(name, _)| self.pattern.is_match(name));
        let describe = |(name, bytes): (String, u64)| {
            Some(Entry { time_ns: time_of(&name)?, is_of_shutdown: name.ends_with("shutdown"), name, bytes })
        };
        Ok(ours.filter_map(describe).collect())
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.pattern.is_match(name).then(|| self.folder.path(name, SNAPSHOT))
    }

    /// Removes what has become too dense for its age, and then what doesn't fit. Returns how many snapshots stay.
    pub fn thin(&self, room: Room) -> io::Result<usize> {
        let mut entries = self.entries()?;
        let now_ns = unix_ns(SystemTime::now());
        while let Some(at) = next_to_go(&entries, now_ns, room) {
            fs::remove_file(self.folder.path(&entries.remove(at).name, SNAPSHOT))?;
        }
        Ok(entries.len())
    }

    /// Removes the oldest snapshots until so many bytes are free. If those before the `spared` newest have fewer, it
    /// removes none. Returns whether it has.
    pub fn free(&self, bytes: u64, spared: usize) -> bool {
        let mut entries = self.entries().unwrap_or_default();
        entries.truncate(entries.len().saturating_sub(spared));
        let mut freed = 0;
        let is_enough = |it: &Entry| {
            freed += it.bytes.next_multiple_of(BLOCK_BYTES);
            freed >= bytes
        };
        let Some(last) = entries.iter().position(is_enough) else { return false };
        entries[..=last].iter().all(|it| fs::remove_file(self.folder.path(&it.name, SNAPSHOT)).is_ok())
    }
}
