//! A piece of work for the pool, and what it can block on.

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
    /// This user's processes, and their files whose file system is not known yet.
    User(u32),
    /// The daemon's own files.
    Daemon,
}

impl Group {
    /// Once this many of its tasks have stalled, the rest are refused.
    pub(super) fn max_threads(self) -> usize {
        match self {
            // Its other files would stall too, and each would cost a wait.
            Self::Device(_) | Self::Daemon => 4,
            Self::User(_) => 32,
        }
    }
}

/// While one task on an item has stalled, the others on it are refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    /// By its inode.
    File(u64),
    /// By its pid.
    Process(u32),
    /// No one thing.
    Any,
}

#[derive(Clone, Copy, Debug)]
pub enum Priority {
    /// It is short, and a traced process pays for each moment that it takes.
    Urgent,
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
