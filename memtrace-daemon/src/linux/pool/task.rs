//! A piece of work for the pool, and what it can block on.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use memtrace_core::{ImageId, TreeId};

/// What work can block on.
#[derive(Clone, Copy, Debug)]
pub struct Subject {
    pub group: Group,
    pub item: Item,
}

/// Work that shares a limited number of threads, so that no file system and no user can take them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Group {
    /// The file system with this device number.
    Device(u64),
    /// The files that one user's processes in one tree have mapped, before their file system is known.
    Opening(TreeId, Option<u32>),
    /// The memory and the perf maps of this user's processes.
    Processes(u32),
    /// The search for what this user's commands will load, which can lead anywhere.
    Search(u32),
    /// The search for debug files under the root with this mount id, which can lead anywhere too.
    Container(u64),
    /// The folders in which binaries say that they were built.
    BuildFolders,
    /// The daemon's own files.
    Daemon,
}

impl Group {
    /// Once this many of its tasks have stalled, the rest are refused.
    pub(super) fn max_threads(self) -> usize {
        match self {
            // Its other tasks would most likely stall too, and each would cost a wait.
            Self::Device(_) | Self::Search(_) | Self::Container(_) | Self::BuildFolders | Self::Daemon => 4,
            Self::Opening(..) | Self::Processes(_) => 32,
        }
    }
}

/// While one task on an item sleeps, the others on it wait. Once it has stalled, they are refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    /// By its inode.
    File(u64),
    /// By its pid.
    Process(u32),
    /// That of this image.
    PerfMap(ImageId),
    /// The same list of paths, or the same command, by its hash.
    Paths(u64),
    /// No one thing.
    Any,
}

impl Item {
    pub fn of_paths(paths: &impl Hash) -> Self {
        Self::Paths(BuildHasherDefault::<DefaultHasher>::new().hash_one(paths))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Priority {
    /// It is short, and a traced process pays for each moment that it takes.
    Urgent,
    /// That of the daemon's main thread.
    Normal,
}

pub type Callback = Box<dyn FnOnce() + Send>;

pub struct Task {
    pub subject: Subject,
    pub priority: Priority,
    pub work: Callback,
    /// `None` if it must be done however late, and so can't be refused.
    pub on_stall: Option<Callback>,
}
