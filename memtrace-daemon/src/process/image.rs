//! One run of one program: what a process is from its fork or exec to its next exec or its exit.

use std::{ops::Range, sync::Arc};

use hashbrown::{HashMap, HashSet};
use memtrace_common::{maps::Losses, python::Loaded};

use super::{
    Coverage, FileId, HeapMode, MappedFile, Mapping, Mappings, OutsideHeap, Part, PerfMap, UsedFile,
    gap::{self, Gap},
    place,
    python::ObjectAllocator,
    running,
};
use crate::{
    clock,
    ledger::{Account, MergePlan},
    memory::{DomainSummary, Memory, RssHistory},
    stack::{ImageStacks, Place, StackRef},
};

/// See [`memtrace_common::maps::Process::image`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ImageId(pub u64);

/// Names a followed process together with all that descends from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TreeId(pub u64);

/// Who an image is.
#[derive(Clone, Debug)]
pub struct Identity {
    pub id: ImageId,
    /// The image that forked it, or that it replaced.
    pub parent: Option<ImageId>,
    pub tree: TreeId,
    /// How its heap is traced now.
    pub heap: HeapMode,
    pub uid: Option<u32>,
    /// The user, if any, who may see it without being root. See [`running::owner`].
    pub owner: Option<u32>,
    pub cgroup: Option<Arc<str>>,
    pub oom_killed: bool,
    pub pid: u32,
    pub parent_pid: u32,
    pub command: Arc<[String]>,
    /// The title that it has given itself, if any.
    pub label: String,
    pub started: u64,
    /// Itself or its nearest ancestor that lost its probes and was given new ones, which it has inherited.
    pub holder: Option<ImageId>,
    /// Whether it began with a fork, and so has its parent's command.
    pub forked: bool,
    /// Where the Python interpreter of this image, or else of its nearest ancestor with one, keeps its objects.
    pub objects: Option<ObjectAllocator>,
}

impl Identity {
    /// That of a process that is found running.
    pub fn found(id: ImageId, parent: Option<ImageId>, tree: TreeId, heap: HeapMode, pid: u32) -> Self {
        let parent_pid = running::parent(pid).unwrap_or(0);
        let command = running::command(pid).unwrap_or_default();
        Self {
            id,
            parent,
            tree,
            heap,
            uid: running::uid(pid),
            owner: running::owner(pid),
            cgroup: place::cgroup(pid).map(Into::into),
            oom_killed: false,
            pid,
            parent_pid,
            command: command.into(),
            label: String::new(),
            started: clock::now(),
            holder: None,
            forked: false,
            objects: None,
        }
    }
}

/// Why an image is no longer traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// With this status, as `wait` gives it, unless the record was lost.
    Exit(Option<u32>),
    Exec,
    Unfollow,
}

/// An image that is being traced.
pub struct Image {
    pub identity: Identity,
    /// Whether it only exists to exec: a vfork child, or our own launcher. It is then left out of snapshots.
    pub stand_in: bool,
    /// The image whose memory it runs in, if not its own.
    pub shares: Option<ImageId>,
    /// How many images run in its memory. Its books stay open until they have gone.
    pub sharers: usize,
    /// How and when it ended, while it has sharers.
    pub ended: Option<(End, u64)>,
    pub gaps: Vec<Gap>,
    pub memory: Memory,
    pub stacks: ImageStacks,
    pub mappings: Mappings,
    pub python: Option<(Arc<MappedFile>, Loaded)>,
    /// Set once one of its stacks has had code that is in no file.
    pub perf_map: Option<Option<Arc<PerfMap>>>,
    /// The ways in which its heap has been traced, as bits of [`memtrace_common::maps::heap`].
    pub heap_so_far: u32,
    /// When its heap was last turned on as it ran.
    pub heap_started: Option<u64>,
    /// When its heap stopped being traced.
    pub heap_stopped: Option<u64>,
    /// If it had to be probed as it ran: when that was done. Another gap covers the files that it had by then.
    pub caught_up: u64,
    /// Its resident set's lowest point since it was last announced to have grown.
    pub rss_floor: u64,
    /// Whether it is known to be above `--snapshot-at-rss`.
    pub above_threshold: bool,
    /// When it was last announced to have run out of memory on a GPU.
    pub ran_out_at: Option<u64>,
    /// How many events the kernel has kept from the programs while it ran, of any process on the machine.
    pub skipped_runs: u64,
    /// Every file that it has had mapped.
    pub files: HashMap<FileId, UsedFile>,
    /// The files that are kept open and probed while it runs, because it may load them.
    pub expects: Vec<Arc<MappedFile>>,
}

/// All that a snapshot needs of an image.
#[derive(Clone)]
pub struct Summary {
    pub identity: Identity,
    /// How and when it ended.
    pub end: Option<(End, u64)>,
    pub losses: Losses,
    /// See [`Image::skipped_runs`].
    pub skipped_runs: u64,
    pub is_python: bool,
    pub gaps: Vec<Gap>,
    pub heap_so_far: u32,
    pub heap_started: Option<u64>,
    pub heap_stopped: Option<u64>,
    pub caught_up: u64,
    pub rss: RssHistory,
    /// The resident bytes in the heap's arenas.
    pub allocator_pages: u64,
    pub outside_heap: Option<OutsideHeap>,
    pub perf_map: Option<Arc<PerfMap>>,
    pub domains: Vec<DomainSummary>,
    pub files: Vec<UsedFile>,
}

impl Image {
    pub fn new(identity: Identity, mappings: Mappings) -> Self {
        let files =
            mappings.files().map(|file| (file.id, UsedFile::new(file.clone(), identity.started))).collect();
        Self {
            perf_map: None,
            heap_so_far: identity.heap.code(),
            heap_started: None,
            heap_stopped: None,
            caught_up: 0,
            rss_floor: u64::MAX,
            above_threshold: false,
            ran_out_at: None,
            skipped_runs: 0,
            identity,
            stand_in: false,
            shares: None,
            sharers: 0,
            ended: None,
            gaps: Vec::new(),
            memory: Memory::default(),
            stacks: ImageStacks::default(),
            mappings,
            python: None,
            files,
            expects: Vec::new(),
        }
    }

    /// The image that its children and its successor name as their parent.
    pub fn visible_id(&self) -> Option<ImageId> {
        if self.stand_in { self.identity.parent } else { Some(self.identity.id) }
    }

    /// Adds a mapping. If its file was not loaded before, `load` is called, and gives the file's coverage in the tree.
    pub fn map(&mut self, mapping: Mapping, time: u64, load: impl FnOnce(&Arc<MappedFile>) -> [Coverage; 2]) {
        if let Some((file, _)) = &mapping.file {
            match self.files.get_mut(&file.id) {
                Some(used) if used.is_loaded() => used.last_mapped = Some(time),
                _ => {
                    let used = UsedFile { coverage: load(file), ..UsedFile::new(file.clone(), time) };
                    if let Some(earlier) = self.files.insert(file.id, used) {
                        self.note_if_late(&earlier);
                    }
                }
            }
        }
        self.mappings.insert(mapping);
    }

    fn note_if_late(&mut self, used: &UsedFile) {
        for part in Part::traced(self.identity.heap.is_on()) {
            gap::if_late(used, part, self.caught_up).into_iter().for_each(|gap| self.note(gap));
        }
    }

    /// Notes the gaps that its files' probes have left so far. Must be called before it is probed anew, as it runs.
    pub fn settle_probes(&mut self) {
        Vec::from_iter(self.files.values().cloned()).iter().for_each(|used| self.note_if_late(used));
    }

    /// Follows an unmapping that `began` at that time, and returns the files that it has unloaded.
    pub fn unmap(&mut self, range: Range<u64>, began: u64) -> Vec<FileId> {
        let was_there =
            |file: &MappedFile| self.files.get(&file.id).is_some_and(|it| it.last_mapped <= Some(began));
        if !self.mappings.remove(range, was_there) {
            return Vec::new();
        }
        let left: HashSet<_> = self.mappings.files().map(|file| file.id).collect();
        let gone = self.files.values_mut().filter(|used| used.is_loaded() && !left.contains(&used.file.id));
        gone.map(|used| {
            used.last_mapped = None;
            used.file.id
        })
        .collect()
    }

    /// The file whose code made the innermost call of a stack.
    pub fn calling_file(&self, stack: &StackRef) -> Option<&MappedFile> {
        let Place::File(id, _) = stack.frames.first()?.place() else { return None };
        self.files.get(&id).map(|used| &*used.file)
    }

    /// Whether every call that it has made to CUDA has been probed.
    pub fn has_had_device_probes(&self) -> bool {
        !self.gaps.iter().any(|gap| matches!(gap, Gap::AttachedLate | Gap::ProbesDropped))
            && !self.files.values().any(|used| used.is_late(Part::Devices))
    }

    /// The files that are kept open for it.
    pub fn files_in_use(&self) -> impl Iterator<Item = &Arc<MappedFile>> {
        self.files.values().filter(|used| used.is_loaded()).map(|used| &used.file).chain(&self.expects)
    }

    /// Forgets the files that it has unloaded, unless a gap or a stack can need them. A program can load any number.
    pub fn forget_unloaded(&mut self, has_frames: impl Fn(FileId) -> bool) {
        let with_heap = self.heap_so_far != 0;
        self.files.retain(|&id, used| used.is_loaded() || has_frames(id) || used.can_leave_gap(with_heap));
    }

    /// About how much of the daemon's memory it takes, besides its stacks.
    pub fn weight(&self) -> usize {
        4096 + self.memory.weight() + self.stacks.weight() + self.files.len() * 256
    }

    pub fn note(&mut self, gap: Gap) {
        if !self.gaps.contains(&gap) {
            self.gaps.push(gap);
        }
    }

    pub fn summary(&self, losses: Losses) -> Summary {
        Summary {
            identity: self.identity.clone(),
            end: self.ended,
            losses,
            skipped_runs: self.skipped_runs,
            is_python: self.python.is_some(),
            gaps: self
                .gaps
                .iter()
                .cloned()
                .chain(self.memory.torch_bypasses_its_cache().then_some(Gap::TorchBypassed))
                .collect(),
            heap_so_far: self.heap_so_far,
            heap_started: self.heap_started,
            heap_stopped: self.heap_stopped,
            caught_up: self.caught_up,
            rss: self.memory.rss.clone(),
            allocator_pages: self.memory.space.allocator_pages(),
            outside_heap: OutsideHeap::of(self),
            perf_map: self.perf_map.clone().flatten(),
            domains: match self.files.values().any(|used| used.file.is_32_bit) {
                true => Vec::new(),
                false => self.memory.summaries(self.heap_so_far != 0),
            },
            files: self.files.values().cloned().collect(),
        }
    }

    /// Closes the books, and lets go of the files that neither a frame nor a gap can need.
    pub fn close(self, end: End, time: u64, losses: Losses) -> Summary {
        let mut summary = Summary { end: Some((end, time)), ..self.summary(losses) };
        let in_stacks = summary.files_in_stacks();
        summary
            .files
            .retain(|used| in_stacks.contains(&used.file.id) || used.can_leave_gap(summary.heap_so_far != 0));
        // Its /tmp may go with it. A snapshot reports what is wrong with the file.
        summary.perf_map.iter().for_each(|map| map.hold());
        summary
    }
}

impl Summary {
    pub fn accounts(&self) -> impl Iterator<Item = &Account<StackRef>> + Clone {
        self.domains.iter().flat_map(|domain| &domain.statement.accounts)
    }

    pub fn merge(&mut self, plan: &mut impl MergePlan<StackRef>) {
        self.domains.iter_mut().for_each(|domain| domain.statement.merge(plan));
    }

    /// The addresses of its frames that are in no file.
    pub fn anonymous_frames(&self) -> impl Iterator<Item = u64> {
        self.domains.iter().flat_map(DomainSummary::stacks).flat_map(|stack| stack.anonymous())
    }

    pub fn files_in_stacks(&self) -> HashSet<FileId> {
        let frames = self
            .domains
            .iter()
            .flat_map(DomainSummary::stacks)
            .collect::<HashSet<_>>()
            .into_iter()
            .flat_map(|stack| &stack.frames);
        frames.filter_map(|frame| frame.file()).collect()
    }
}
