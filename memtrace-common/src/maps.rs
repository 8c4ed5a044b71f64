//! Keys and values of the maps that both the programs and the daemon touch.

use bytemuck::{Pod, Zeroable};

use crate::{
    hash::{SEED, mix},
    python::Loaded,
};

/// The most processes that can be followed at once.
pub const MAX_PROCESSES: u32 = 65_536;

/// The most threads that can have allocated and still be alive.
pub const MAX_THREADS: u32 = 131_072;

/// The most instructions that can be probed at once.
pub const MAX_SITES: u32 = 65_536;

/// The highest CPU number, plus one, that can have a ring.
pub const MAX_CPUS: usize = 4096;

/// Set in the ids that the daemon makes up, so that they never meet the ones that the kernel counts out.
pub const DAEMON_ID_BIT: u64 = 1 << 63;

/// A followed process, by pid. Being in this map is what "followed" means to the programs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Process {
    /// Names one run of one program. Pids are reused and survive exec; this is not and does not.
    pub image: u64,
    /// The image whose books take this process's allocations: its parent's, if it shares that memory.
    pub books: u64,
    /// Names the present layout of its code. Every new executable mapping changes it.
    pub space: u64,
    /// When it was forked, or when the daemon found it running.
    pub since: u64,
    /// The tree that it belongs to, as the daemon numbers them, or [`NO_TREE`].
    pub tree: u64,
    /// How its heap is traced: one of [`heap`].
    pub heap: u32,
    /// All of those that have applied to its books, as bits.
    pub heap_so_far: u32,
    /// Its Python interpreter, if that was known when it was mapped.
    pub python: Loaded,
    /// The [`mark_offset`](crate::recorder::Request::mark_offset) of its recorder, or 0 if none has connected.
    pub mark_offset: u64,
}

/// The tree of a process that is no longer followed, and whose entry is about to be removed.
pub const NO_TREE: u64 = 0;

/// Why the programs have dropped an event.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The ring had no room for it.
    RingFull,
    /// The same for the record of some new code, which the process's children then lack too.
    MappingDropped,
    /// There was no room for the thread's working memory.
    NoThreadState,
    /// There are [`MAX_SAMPLES`] live samples.
    SamplesFull,
    /// There are [`MAX_PROCESSES`] followed processes.
    ProcessesFull,
    /// What a call returned could not be read or looked up.
    Unreadable,
    /// The kernel skipped the program at the start of a system call.
    Skipped,
    /// The recorder's ring was full, and the daemon was not running.
    RecorderFull,
}

impl Loss {
    /// In the order of [`Losses`].
    pub const ALL: [Self; 8] = [
        Self::RingFull,
        Self::MappingDropped,
        Self::NoThreadState,
        Self::SamplesFull,
        Self::ProcessesFull,
        Self::Unreadable,
        Self::Skipped,
        Self::RecorderFull,
    ];
}

/// How many events an image has lost for each cause.
pub type Losses = [u64; Loss::ALL.len()];

/// The values of [`Process::heap`].
pub mod heap {
    /// Not at all.
    pub const OFF: u32 = 0;
    /// Every call.
    pub const EXACT: u32 = 1;
    /// A block is traced with a chance of its size over the interval, or for sure if it is larger.
    pub const SAMPLED: u32 = 2;
    /// Only for one [`Call`](crate::calls::Call): the recorder has chosen it as a sample.
    pub const CHOSEN: u32 = 4;
}

/// The most sampled blocks that can be live at once.
pub const MAX_SAMPLES: u32 = 1 << 19;

/// The key of a sampled block in the set of those whose free has to be reported.
#[inline(always)]
pub const fn sample_key(books: u64, address: u64) -> u64 {
    mix(mix(SEED, books), address)
}

/// What the probes have cost a tree. The daemon puts a price on the traps.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Spent {
    /// How often its threads have met a uprobe or a return probe.
    pub traps: u64,
    /// How many of those the kernel has single-stepped.
    pub steps: u64,
    /// The nanoseconds that the programs themselves have run.
    pub running: u64,
}

/// Indexes into the map of counters.
pub mod counter {
    /// The last id that was given to an image or a space.
    pub const LAST_ID: u32 = 0;
    /// Events that were dropped, for any reason, in any process.
    pub const LOST: u32 = 1;
    /// The daemon raises this to have every stack and code object sent again.
    pub const SENT_EPOCH: u32 = 2;
    /// The nanoseconds that one trap has lately taken; 0 until that has been measured.
    pub const TRAP_TIME: u32 = 3;
    /// Not 0 if a tracepoint's program has left it to another to wake the daemon.
    pub const WAKE_WANTED: u32 = 4;
    /// For each [`Tracepoint`](super::Tracepoint) from here on: the events that only its spare program has seen.
    pub const SEEN_BY_SPARE: u32 = 5;
    /// The size of the map.
    pub const COUNT: u32 = SEEN_BY_SPARE + super::Tracepoint::COUNT as u32;
}

/// The tracepoints whose skipped runs are a loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Tracepoint {
    Fork,
    Exec,
    Exit,
    SystemCallEnd,
    NewPage,
}

impl Tracepoint {
    /// How many there are.
    pub const COUNT: usize = 5;
}

/// What tells one file's contents from another's, in terms that the kernel and `stat` agree on.
///
/// The device is left out, and the inode number cut short, because overlayfs shows `stat` other values than
/// those of the file that is really mapped. So two mounts of one disk image, or two snapshots on one Btrfs device, have
/// files with the same stamp. They share their unwind rules but not their probes, and
/// [`Mapping::inode`](crate::record::Mapping::inode) tells them apart.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct FileStamp {
    /// Length in bytes.
    pub size: u64,
    /// Time of the last change to the contents: seconds.
    pub modified_seconds: u64,
    /// Time of the last change to the contents: nanoseconds.
    pub modified_nanoseconds: u32,
    /// The low half of the inode number.
    pub inode: u32,
    /// Time of the last change of any kind, in nanoseconds. Unlike the other time, nobody can set it back.
    pub changed: u64,
}

impl FileStamp {
    /// Stands for the vDSO, which is no file but is the same in every 64-bit process.
    pub const VDSO: Self =
        Self { size: u64::MAX, modified_seconds: 0, modified_nanoseconds: 0, inode: 0, changed: 0 };

    /// The hash under which this file's unwind rules are kept.
    #[inline(always)]
    pub const fn key(&self) -> u64 {
        let rest = (self.modified_nanoseconds as u64) << 32 | self.inode as u64;
        mix(mix(mix(mix(SEED, self.size), self.modified_seconds), rest), self.changed)
    }

    /// The part that renaming or deleting the file leaves as it is.
    pub const fn lasting(self) -> Self {
        Self { changed: 0, ..self }
    }
}
