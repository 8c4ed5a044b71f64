//! What the engine is told, besides the kernel's records.

use std::sync::Arc;

use hashbrown::HashMap;
use memtrace_common::maps::Losses;

use crate::{
    FileId, ImageId, TreeId,
    domain::Rss,
    file::{Allocators, MappedFile, Part},
    question::{Answer, Ticket},
};

/// Something that has happened, or the result of an [`Effect`](crate::effect::Effect).
pub enum Event {
    /// Comes after each batch of records, several times a second.
    Tick {
        /// Every record from before this moment has been given to the engine.
        complete_until: u64,
        /// About how much memory the daemon's names of frames take.
        names_weight: usize,
    },
    /// The result of [`Effect::Ask`](crate::effect::Effect::Ask).
    Answer(Ticket, Answer),
    /// The parked records take too much memory, so the answers that they wait for now are given up. Later records can
    /// still ask, which gives the files that are not stalled their chance.
    StopWaiting,
    /// The eBPF programs have dropped more events. These are their counts since the start. They must come before the
    /// records that were sent after the loss.
    Losses {
        /// Of all processes.
        total: u64,
        /// Of each image that has lost any, by cause.
        by_image: HashMap<ImageId, Losses>,
    },
    /// The kernel has skipped the programs for this many more events, of any process on the machine.
    SkippedRuns(u64),
    /// A part of a file has been searched for allocators.
    Inspected(Arc<MappedFile>, Part, Arc<Allocators>),
    /// These idle files are deleted, or would crowd their disks if they were. They are to be closed at once.
    FilesInTheWay(Vec<FileId>),
    /// The result of [`Effect::LookUp`](crate::effect::Effect::LookUp).
    LookedUp(LookedUp),
    /// The result of [`Effect::Audit`](crate::effect::Effect::Audit).
    Audited(Audited),
    /// The kernel no longer follows this image.
    Evicted(ImageId),
    /// The daemon is done with one [`Effect::Incidents`](crate::effect::Effect::Incidents), so the next can follow.
    IncidentsSaved,
}

/// What `/proc` said of a process while it still ran this image.
#[derive(Debug)]
pub struct LookedUp {
    /// The image that was looked up.
    pub image: ImageId,
    /// When it was read.
    pub time: u64,
    /// Its resident set, if that could be read.
    pub rss: Option<Rss>,
    /// The rest, if that was wanted and could be read.
    pub details: Option<Details>,
}

/// What a process can change about itself with no record.
#[derive(Debug, Default)]
pub struct Details {
    /// Its command line as it is now. A server may have overwritten it with a title.
    pub command: Vec<String>,
    /// The path of its cgroup.
    pub cgroup: Option<Arc<str>>,
    /// Its real user id.
    pub uid: Option<u32>,
    /// See [`Identity::owner`](crate::process::Identity::owner).
    pub owner: Option<u32>,
}

/// The result of [`Effect::Audit`](crate::effect::Effect::Audit).
#[derive(Debug)]
pub struct Audited {
    /// Those of the given images that the kernel doesn't follow.
    pub gone: Vec<ImageId>,
    /// The pid, image and tree of the processes that it follows. One that starts or ends meanwhile may hide others.
    pub followed: Vec<(u32, ImageId, TreeId)>,
}
