//! What is read out of an image: all that a snapshot needs, or only its totals.

use std::{collections::BTreeSet, sync::Arc};

use hashbrown::HashSet;
use memtrace_common::maps::Losses;

use super::{Attach, End, Gap, Gaps, HeapHistory, Identity, JitCode, OutsideHeap, missing::Evidence};
use crate::{
    FileId,
    domain::{Domain, DomainSummary, Gpu, RssHistory},
    file::UsedFile,
    ledger::{Account, Counters, MergePlan, Occupancy, Pin},
    stack::{StackRef, distinct_frames},
    text,
};

/// All that a snapshot needs of an image.
#[derive(Clone)]
pub struct Summary {
    /// Who it is.
    pub identity: Identity,
    /// How and when it ended.
    pub end: Option<(End, u64)>,
    /// How many of its events the eBPF programs have dropped, by cause.
    pub losses: Losses,
    /// How many events the kernel has kept from the programs while it ran, of any process on the machine.
    pub skipped_runs: u64,
    /// Whether it has loaded a Python interpreter whose frames can be read.
    pub is_python: bool,
    /// Those that were noted as they came about. [`Self::all_gaps`] has the rest too.
    pub(super) gaps: Gaps,
    /// How its heap has been traced.
    pub heap: HeapHistory,
    pub(super) attach: Attach,
    /// Its resident set, as the kernel counts it.
    pub rss: RssHistory,
    /// The resident bytes in the heap's arenas.
    pub allocator_pages: u64,
    /// How its heap's blocks lie on those, if the heap is being traced.
    pub occupancy: Option<Occupancy<StackRef>>,
    /// The same from shortly before its end, with the time, if it then freed the blocks that pinned much.
    pub before_teardown: Option<(u64, Occupancy<StackRef>)>,
    /// Set if many of its pages are in no block of its heap.
    pub outside_heap: Option<OutsideHeap>,
    /// Set if any of its stacks has had code that is in no file.
    pub jit: Option<Arc<JitCode>>,
    /// The domains that have figures, in the order of [`Domain`].
    pub domains: Vec<DomainSummary>,
    /// What it holds on each GPU.
    pub gpus: Vec<Gpu>,
    /// Whether it may use others, because it has CUDA's driver and some of its calls were not probed.
    pub may_have_unseen_gpus: bool,
    /// The files that its frames or its gaps can refer to.
    pub files: Vec<UsedFile>,
}

impl Summary {
    /// The accounts of all its domains.
    pub fn accounts(&self) -> impl Iterator<Item = &Account<StackRef>> + Clone {
        self.domains.iter().flat_map(|domain| &domain.statement.accounts)
    }

    /// How many accounts each of its domains has.
    pub fn account_counts(&self) -> impl Iterator<Item = usize> {
        self.domains.iter().map(|domain| domain.statement.accounts.len())
    }

    /// Every gap that is known before its frames are named.
    pub fn all_gaps(&self) -> Vec<Gap> {
        let evidence = Evidence {
            noted: &self.gaps,
            heap: self.heap,
            attach: self.attach,
            losses: self.losses,
            skipped_runs: self.skipped_runs,
            uses_torch: self.domains.iter().any(|it| matches!(it.domain, Domain::Torch(_))),
        };
        let accounts = self
            .domains
            .iter()
            .flat_map(|it| it.statement.accounts.iter().map(|account| (it.domain, account)));
        let mut gaps = evidence.gaps(self.files.iter(), accounts);
        gaps.extend(self.without_python_frames());
        gaps
    }

    /// Set if its interpreter has allocated much, and yet no stack has a Python frame.
    fn without_python_frames(&self) -> Option<Gap> {
        /// More than an interpreter takes before it runs its first frame.
        const MUCH: u64 = 2 << 20;
        /// Fewer frames than this are a call of the C API by a program that embeds it.
        const MIN_FRAMES: usize = 4;
        let interpreter = &self.files.iter().find(|used| used.file.python_build().is_some())?.file;
        self.accounts().all(|account| account.stack.python.is_empty()).then_some(())?;
        let is_deep_inside = |stack: &StackRef| {
            stack.cut.is_none()
                && stack.frames().filter(|it| it.file() == Some(interpreter.id)).count() >= MIN_FRAMES
        };
        let domains = self.domains.iter().filter(|it| matches!(it.domain, Domain::Heap | Domain::Resident));
        let accounts = domains.flat_map(|it| &it.statement.accounts).filter(|it| is_deep_inside(&it.stack));
        let allocated = accounts.map(|it| it.counters().allocated.bytes).fold(0, u64::saturating_add);
        let why = "none of its stacks has a frame that is known to evaluate bytecode. A tail-calling build needs its symbols \
                   for that, so use one that is not stripped";
        (allocated >= MUCH).then(|| Gap::PythonUnreadable(text::path(&interpreter.path), why.into()))
    }

    pub(crate) fn add_gap(&mut self, gap: Gap) {
        self.gaps.add(gap);
    }

    pub(crate) fn merge(&mut self, plan: &mut impl MergePlan<StackRef>) {
        self.domains.iter_mut().for_each(|domain| domain.statement.merge(plan));
    }

    /// What pins its heap's free memory, or did [before its teardown](Self::before_teardown).
    pub fn pins(&self) -> &[Pin<StackRef>] {
        let earlier = self.before_teardown.as_ref().map(|(_, it)| it);
        earlier.or(self.occupancy.as_ref()).map_or(&[], |it| &it.pins)
    }

    /// Every stack that it refers to. One can come up many times.
    pub fn stacks(&self) -> impl Iterator<Item = &StackRef> {
        let pins = self.pins().iter().map(|pin| &pin.stack);
        self.domains.iter().flat_map(DomainSummary::stacks).chain(pins)
    }

    /// The addresses of its frames that are in no file.
    pub fn anonymous_frames(&self) -> BTreeSet<u64> {
        let frames = distinct_frames(self.stacks()).into_iter();
        frames.filter(|frame| frame.file().is_none()).map(|frame| frame.offset()).collect()
    }

    /// The files in which it has frames.
    pub fn files_in_stacks(&self) -> HashSet<FileId> {
        distinct_frames(self.stacks()).into_iter().filter_map(|frame| frame.file()).collect()
    }
}

/// What the metrics need of a running image. Unlike a [`Summary`], it has no copy of any account.
pub struct Totals {
    /// Who it is.
    pub identity: Identity,
    /// How its heap has been traced.
    pub heap: HeapHistory,
    /// The bytes in its resident set, if that is known.
    pub rss: Option<u64>,
    /// How many of its events the eBPF programs have dropped.
    pub lost_events: u64,
    /// The domains that have figures, in the order of [`Domain`].
    pub domains: Vec<DomainTotals>,
    /// What it holds on each GPU.
    pub gpus: Vec<Gpu>,
    /// Whether it may use others, because it has CUDA's driver and some of its calls were not probed.
    pub may_have_unseen_gpus: bool,
    /// See [`Summary::all_gaps`].
    pub gaps: Vec<Gap>,
}

/// The figures of a whole domain.
pub struct DomainTotals {
    /// Which domain it is.
    pub domain: Domain,
    /// The sum over all its stacks.
    pub counters: Counters,
    /// How many frees were of blocks that we never saw allocated.
    pub unknown_frees: u64,
    /// What PyTorch has reserved, if this is one of its GPUs.
    pub reserved: Option<u64>,
    /// See [`Pool::private_free`](crate::ledger::Pool::private_free).
    pub private_free: Option<u64>,
}
