//! What the engine wants done. The daemon carries out each effect at once, and in order.

use std::sync::Arc;

use memtrace_common::{
    python::{Interpreter, Loaded},
    x86_64::Rule,
};

use crate::{
    FileId, ImageId, TreeId,
    domain::Domain,
    file::MappedFile,
    process::{Capture, End, Identity, JitCode, Summary},
    question::{Question, Ticket},
};

pub enum Effect {
    /// The result is an [`Event::Answer`](crate::event::Event::Answer).
    Ask(Ticket, Question),
    Kernel(MapUpdate),
    Follower(Request),
    /// Read what only `/proc` tells. The result is an [`Event::LookedUp`](crate::event::Event::LookedUp).
    LookUp(LookUp),
    /// Compare these pids and images with those that the kernel follows. The result is an
    /// [`Event::Audited`](crate::event::Event::Audited).
    Audit(Vec<(u32, ImageId)>),
    /// Have the kernel stop following a process, if it still runs that image, to save memory. The result is an
    /// [`Event::Evicted`](crate::event::Event::Evicted).
    Evict {
        image: ImageId,
        pid: u32,
    },
    Close(Closing),
    /// Look for a process's perf map while its root can still be reached.
    FindPerfMap(Arc<JitCode>),
    /// Keep the names that the perf map of an image which has ended gives its frames, and close it.
    ClosePerfMap(Arc<Summary>),
    /// Tell the subscribers.
    Notify(Notice),
    /// The same for running out of memory, with the books if they are to be saved. The result is an
    /// [`Event::IncidentsSaved`](crate::event::Event::IncidentsSaved).
    Incidents(Vec<Notice>, Option<Capture>),
    /// Warn that this was done to stay within `--max-memory`.
    Warn(Relief),
    /// Much has just been freed, and can go back to the system.
    TrimMemory,
}

/// A change to the eBPF programs' maps.
#[derive(Debug)]
pub enum MapUpdate {
    TeachRule {
        key: u64,
        rule: Rule,
    },
    ForgetRule {
        key: u64,
    },
    AddInterpreter {
        file_key: u64,
        interpreter: Box<Interpreter>,
    },
    /// Where an image has its Python interpreter; `None` once it has ended.
    SetInterpreter(ImageId, Option<Loaded>),
    /// The frees of these sampled blocks no longer matter.
    ForgetSamples(ImageId, Vec<u64>),
    ForgetLosses(ImageId),
    /// Send each stack and code object again when it is next met.
    ResendDefinitions,
    /// Unless the process has moved on from that image.
    TurnHeapOff {
        image: ImageId,
        pid: u32,
    },
}

/// Work for the thread that follows trees and attaches probes.
#[derive(Debug)]
pub enum Request {
    For(TreeId, Need),
    /// This process is not followed, and may be one that `--all` or a cgroup selects.
    Consider(u32),
    /// A second has passed.
    Tick,
}

/// What a tree needs of that thread.
#[derive(Debug)]
pub enum Need {
    /// A file has been mapped that may hold an allocator.
    Probe(Arc<MappedFile>),
    /// These files have had no user for a while.
    Unprobe(Vec<FileId>),
    /// This image has loaded Python, and may go on to load the libraries of its environment.
    ProbeLibraries(ImageId),
    /// This process has no probes.
    Attach { image: ImageId, pid: u32 },
    /// The kernel follows this process, but the record of its start was lost.
    Recover { image: ImageId, pid: u32 },
    /// No process needs the perf events that were opened for this image any more.
    CloseEvents(ImageId),
    /// This process is not the user's who asked for the tree.
    Expel(u32),
    /// The tree's last process has ended.
    Release,
}

/// A process to look up in `/proc`.
#[derive(Clone, Copy, Debug)]
pub struct LookUp {
    pub image: ImageId,
    pub pid: u32,
    /// Whether its title, cgroup and user are wanted, besides its resident set.
    pub with_details: bool,
}

/// A file with no user left. What its users' reports need has to be read before it is closed.
pub struct Closing {
    pub file: Arc<MappedFile>,
    /// The offsets that need names.
    pub offsets: Vec<u64>,
    /// Whether the gaps of its users depend on the allocators that it holds for the heap.
    pub with_heap: bool,
}

/// Something that has happened to a process.
#[derive(Debug)]
pub struct Notice {
    pub what: Happening,
    pub time: u64,
    pub identity: Identity,
    /// Its resident set, if that is known.
    pub rss: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    Started,
    Ended(End),
    /// Its resident set has grown a lot.
    Grown {
        from: u64,
        to: u64,
    },
    /// Its resident set has passed `--snapshot-at-rss`, which is this.
    PassedThreshold(u64),
    OomKilled,
    /// A request of this size has found no room on a GPU.
    GpuOutOfMemory(Domain, u64),
}

/// The steps by which the engine stays within `--max-memory`, mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relief {
    ShedIdleStacks,
    MergeSmallStacks,
    FoldEndedProcesses,
    TurnHeapOff { pid: u32 },
    Unfollow { pid: u32 },
}

/// The effects that the daemon has yet to take.
#[derive(Default)]
pub(crate) struct Effects(pub Vec<Effect>);

impl Effects {
    pub fn push(&mut self, effect: Effect) {
        self.0.push(effect);
    }

    pub fn update(&mut self, update: MapUpdate) {
        self.push(Effect::Kernel(update));
    }

    pub fn need(&mut self, tree: TreeId, need: Need) {
        self.push(Effect::Follower(Request::For(tree, need)));
    }

    pub fn forget_samples(&mut self, image: ImageId, addresses: Vec<u64>) {
        if !addresses.is_empty() {
            self.update(MapUpdate::ForgetSamples(image, addresses));
        }
    }
}
