//! What the engine wants done. The daemon carries out each effect at once, and in order.

use std::sync::Arc;

use memtrace_common::{
    arch::Rule,
    page_rules::PageRules,
    python::{Interpreter, Loaded},
};

use crate::{
    FileId, ImageId, TreeId,
    domain::Domain,
    file::MappedFile,
    process::{Capture, End, Identity, JitCode, Summary},
    question::{Question, Ticket},
};

/// One thing for the daemon to do.
pub enum Effect {
    /// Read something for the engine. The result is an [`Event::Answer`](crate::event::Event::Answer).
    Ask(Ticket, Question),
    /// Change one of the eBPF programs' maps.
    Kernel(MapUpdate),
    /// Pass work to the thread that follows trees and attaches probes.
    Follower(Request),
    /// Read what only `/proc` tells. The result is an [`Event::LookedUp`](crate::event::Event::LookedUp).
    LookUp(LookUp),
    /// Compare these pids and images with those that the kernel follows. The result is an
    /// [`Event::Audited`](crate::event::Event::Audited).
    Audit(Vec<(u32, ImageId)>),
    /// Have the kernel stop following a process, if it still runs that image, to save memory. The result is an
    /// [`Event::Evicted`](crate::event::Event::Evicted).
    Evict {
        /// The image to stop following.
        image: ImageId,
        /// Its process.
        pid: u32,
    },
    /// Close a file.
    Close(Closing),
    /// Look for a process's perf map while its root can still be reached.
    FindPerfMap(Arc<JitCode>),
    /// Keep the names that the perf map of an image which has ended gives its frames, and close it.
    ClosePerfMap(Arc<Summary>),
    /// Tell the subscribers.
    Notify(Notice),
    /// Tell the subscribers of incidents, such as running out of memory, with the books if they are to be saved. The result is an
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
    /// Let the kernel walk past one more instruction by itself.
    TeachRule {
        /// The file and the offset, as [`frame_key`](memtrace_common::hash::frame_key) hashes them.
        key: u64,
        /// How to find the caller from there.
        rule: Rule,
    },
    /// The same for most of a page of code.
    TeachPage(Box<PageRules>),
    /// Take back a rule that only said that the file could not be read.
    ForgetRule {
        /// As it was taught.
        key: u64,
    },
    /// Let the kernel read Python's frames in the processes that load this file.
    AddInterpreter {
        /// The [key](memtrace_common::maps::FileStamp::key) of the interpreter's file.
        file_key: u64,
        /// The layout of its structures.
        interpreter: Box<Interpreter>,
    },
    /// Where an image has its Python interpreter; `None` once it has ended.
    SetInterpreter(ImageId, Option<Loaded>),
    /// The frees of these sampled blocks no longer matter.
    ForgetSamples(ImageId, Vec<u64>),
    /// This image has ended, and its counts of lost events are in its summary.
    ForgetLosses(ImageId),
    /// Send each stack and code object again when it is next met.
    ResendDefinitions,
    /// Stop tracing a process's heap, unless it has moved on from that image.
    TurnHeapOff {
        /// The image whose heap it is.
        image: ImageId,
        /// Its process.
        pid: u32,
    },
}

/// Work for the thread that follows trees and attaches probes.
#[derive(Debug)]
pub enum Request {
    /// One of its trees needs something.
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
    Attach {
        /// The image that lacks them.
        image: ImageId,
        /// Its process.
        pid: u32,
    },
    /// The kernel follows this process, but the record of its start was lost.
    Recover {
        /// The image that the books lack.
        image: ImageId,
        /// Its process.
        pid: u32,
    },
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
    /// The image that it should still be running.
    pub image: ImageId,
    /// Its pid.
    pub pid: u32,
    /// Whether its title, cgroup and user are wanted, besides its resident set.
    pub with_details: bool,
}

/// A file with no user left. What its users' reports need has to be read before it is closed.
pub struct Closing {
    /// The file to close.
    pub file: Arc<MappedFile>,
    /// The offsets that need names.
    pub offsets: Vec<u64>,
    /// Whether the gaps of its users depend on the allocators that it holds for the heap.
    pub with_heap: bool,
}

/// Something that has happened to a process.
#[derive(Debug)]
pub struct Notice {
    /// What has happened.
    pub what: Happening,
    /// When it happened.
    pub time: u64,
    /// The process, as it was then.
    pub identity: Identity,
    /// Its resident set, if that is known.
    pub rss: Option<u64>,
}

/// What a [`Notice`] can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    /// It has been forked, has run a new program, or has been found running.
    Started,
    /// Its books are closed.
    Ended(End),
    /// Its resident set has grown a lot.
    Grown {
        /// Its lowest size since the last such notice, in bytes.
        from: u64,
        /// Its size now.
        to: u64,
    },
    /// Its resident set has passed `--snapshot-at-rss`, which is this.
    PassedThreshold(u64),
    /// The kernel has killed it for lack of memory.
    OomKilled,
    /// A request of this size has found no room on a GPU.
    GpuOutOfMemory(Domain, u64),
}

/// The steps by which the engine stays within `--max-memory`, mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relief {
    /// The stacks that hold nothing, now or at the peak, are summed into one.
    ShedIdleStacks,
    /// The smallest stacks are merged into their callers.
    MergeSmallStacks,
    /// The smallest ended processes are folded into totals.
    FoldEndedProcesses,
    /// The heap with the most live blocks is no longer traced.
    TurnHeapOff {
        /// Whose heap it is.
        pid: u32,
    },
    /// The process with the largest books is no longer followed.
    Unfollow {
        /// Which process that is.
        pid: u32,
    },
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
