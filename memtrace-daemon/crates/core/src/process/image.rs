//! One run of one program: what a process is from its fork or exec to its next exec or its exit.

use memtrace_common::{
    maps::Losses,
    record::{Exec, Fork, Standing, flag},
};

use super::{
    Attach, DomainTotals, End, Gap, Gaps, HeapHistory, Identity, LoadedCode, OutsideHeap, Summary, Totals,
    missing::Evidence, survey::Survey,
};
use crate::{
    HeapMode, ImageId, TreeId,
    domain::{Domain, Gpu, Memory, RssHistory},
    file::{Part, UsedFile},
    heap_mode,
    ledger::{Books, Occupancy, Pool},
    stack::{ImageStacks, StackRef},
    text,
};

/// What an image is there for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It runs a program. Only these are in snapshots.
    Program,
    /// It is our own fork, and only waits to exec the command.
    Launcher,
    /// It runs in the memory of this other image until it execs, as after vfork. Its calls go into that one's books.
    VforkChild(ImageId),
}

/// An image that is being traced.
pub struct Image {
    pub identity: Identity,
    pub role: Role,
    pub code: LoadedCode,
    pub stacks: ImageStacks,
    pub memory: Memory,
    pub heap: HeapHistory,
    pub gaps: Gaps,
    /// How and when it ended, if its books are still open for a [`Role::VforkChild`].
    pub ended: Option<(End, u64)>,
    /// See [`Summary::skipped_runs`].
    pub skipped_runs: u64,
    survey: Survey,
}

impl Image {
    pub fn new(identity: Identity, role: Role) -> Self {
        let mut heap = HeapHistory::default();
        heap.add(identity.heap);
        Self {
            identity,
            role,
            code: LoadedCode::default(),
            stacks: ImageStacks::default(),
            memory: Memory::default(),
            heap,
            gaps: Gaps::default(),
            ended: None,
            skipped_runs: 0,
            survey: Survey::default(),
        }
    }

    /// The image whose books take its calls.
    pub fn books_id(&self) -> ImageId {
        if let Role::VforkChild(parent) = self.role { parent } else { self.identity.id }
    }

    /// What its child or its next program starts from.
    fn successor(&self, id: u64, Standing { tree, heap }: Standing, started: u64) -> Identity {
        Identity {
            id: ImageId(id),
            parent: if self.role == Role::Program { Some(self.identity.id) } else { self.identity.parent },
            tree: TreeId(tree),
            heap: heap_mode::decode(heap as u32),
            started,
            oom_killed: false,
            ..self.identity.clone()
        }
    }

    /// The child has its code, and starts with empty books.
    pub fn fork(&self, record: &Fork) -> Self {
        let identity = Identity {
            pid: record.pid as u32,
            parent_pid: self.identity.pid,
            forked: true,
            ..self.successor(record.child, record.standing, record.header.time)
        };
        let shares_memory = record.header.flags & flag::SHARES_MEMORY != 0;
        let mut child = Self::new(
            identity,
            if shares_memory { Role::VforkChild(self.books_id()) } else { Role::Program },
        );
        child.code = self.code.forked(record.header.time);
        child.heap.has_objects = self.heap.has_objects;
        child.memory.rss = self.memory.rss.forked(record.header.time, record.resident);
        child.gaps.extend(self.gaps.iter().filter(|gap| gap.survives_fork(child.identity.heap)).cloned());
        child
    }

    /// The image that replaces it.
    pub fn exec(&self, record: &Exec, arguments: &[u8]) -> Self {
        let identity = Identity {
            command: text::arguments(arguments, record.header.flags & flag::CUT != 0).into(),
            title: None,
            forked: false,
            uid: Some(record.uid),
            owner: (record.privileged == 0).then_some(record.uid),
            ..self.successor(record.next, record.standing, record.header.time)
        };
        let mut next = Self::new(identity, Role::Program);
        next.memory.rss = RssHistory::after_exec(record.peak_pages);
        next.gaps.extend(self.gaps.iter().filter(|gap| gap.survives_exec(next.identity.heap)).cloned());
        next
    }

    /// Changes how its heap is traced. Returns the sampled blocks that the kernel can forget.
    pub fn set_heap(&mut self, mode: HeapMode, now: u64) -> Vec<u64> {
        let was_on = std::mem::replace(&mut self.identity.heap, mode).is_on();
        self.heap.add(mode);
        if mode.is_on() && !was_on {
            self.code.attach = Attach::UnderWay;
            self.heap.started = Some(now);
            self.gaps.add(Gap::HeapStarted);
        } else if was_on && !mode.is_on() {
            self.heap.stopped = Some(now);
            self.gaps.add(Gap::HeapStopped);
            return self.memory.heap.freeze();
        }
        Vec::new()
    }

    /// Prepares for its heap to be turned on. Frees have been missed since it was last on, so its books start again.
    pub fn restart_heap(&mut self) {
        if self.heap.stopped.is_some() {
            self.memory.heap = Books::default();
            self.heap = HeapHistory { was_traced: false, was_sampled: false, stopped: None, ..self.heap };
            self.gaps.remove(|gap| matches!(gap, Gap::HeapStopped | Gap::OverBudget(_)));
        }
        self.gaps.remove(|gap| *gap == Gap::HeapOffForMemory);
    }

    /// Notes the gaps that a use of a file has left, before its coverage is forgotten or changed.
    pub fn note_late_probes(&mut self, used: &UsedFile) {
        let attach = self.code.attach;
        self.gaps
            .extend(Part::traced(self.identity.heap.is_on()).filter_map(|part| attach.gap_for(used, part)));
    }

    /// Whether every call that it has made to CUDA has been probed.
    pub fn has_had_device_probes(&self) -> bool {
        !self.gaps.iter().any(|gap| matches!(gap, Gap::AttachedLate | Gap::ProbesDropped))
            && !self.code.files().any(|used| used.is_late(Part::Devices))
    }

    fn gpus(&self) -> Vec<Gpu> {
        self.memory.gpus(|id| self.code.file(id).map(|used| text::path(&used.file.path)))
    }

    /// Whether it may hold memory on a GPU that none of its probed calls has shown.
    fn may_have_unseen_gpus(&self) -> bool {
        self.code.files().any(|used| used.file.is_cuda_driver()) && !self.has_had_device_probes()
    }

    /// About how much of the daemon's memory it takes, besides its stacks.
    pub fn weight(&self) -> usize {
        4096 + self.memory.weight() + self.stacks.weight() + self.code.files().len() * 256
    }

    fn noted_gaps(&self) -> Gaps {
        let mut gaps = self.gaps.clone();
        gaps.extend(self.memory.torch_bypasses_its_cache().then_some(Gap::TorchBypassed));
        let has_other_recorder = self.heap.was_traced
            && !(self.identity.is_fast || self.heap.has_recorder)
            && self.code.files().any(|used| used.file.is_recorder());
        gaps.extend(has_other_recorder.then_some(Gap::OtherRecorder));
        gaps
    }

    pub fn totals(&self, losses: Losses) -> Totals {
        let has_figures = |domain| !self.code.is_32_bit() && (domain != Domain::Heap || self.heap.was_traced);
        let domains = Vec::from_iter(self.memory.accounts().filter(|&(domain, _)| has_figures(domain)));
        let evidence = Evidence {
            noted: &self.noted_gaps(),
            heap: self.heap,
            attach: self.code.attach,
            losses,
            skipped_runs: self.skipped_runs,
            uses_torch: domains.iter().any(|(domain, _)| matches!(domain, Domain::Torch(_))),
        };
        let accounts = domains.iter().flat_map(|&(domain, all)| all.iter().map(move |it| (domain, it)));
        let totals = domains.iter().map(|&(domain, accounts)| DomainTotals {
            domain,
            counters: *accounts.total(),
            unknown_frees: accounts.unknown_frees,
            reserved: self.memory.pool(domain).map(|pool| pool.reserved),
            private_free: self.memory.pool(domain).and_then(Pool::private_free),
        });
        Totals {
            identity: self.identity.clone(),
            heap: self.heap,
            rss: self.memory.rss.last.map(|rss| rss.total()),
            lost_events: losses.iter().sum(),
            domains: totals.collect(),
            gpus: self.gpus(),
            may_have_unseen_gpus: self.may_have_unseen_gpus(),
            gaps: evidence.gaps(self.code.files(), accounts),
        }
    }

    /// See [`Survey::watch`].
    pub fn watch_heap(&mut self, time: u64) -> u64 {
        self.survey.watch(&self.memory, &self.code, self.heap, time)
    }

    pub fn summary(&self, losses: Losses, now: u64) -> Summary {
        self.summary_with(losses, self.survey.occupancy(&self.memory, &self.code, self.heap, now))
    }

    fn summary_with(&self, losses: Losses, occupancy: Option<Occupancy<StackRef>>) -> Summary {
        let has_whole_heap = self.identity.heap.is_on() && self.heap.started.is_none();
        Summary {
            identity: self.identity.clone(),
            end: self.ended,
            losses,
            skipped_runs: self.skipped_runs,
            is_python: self.code.python.is_some(),
            gaps: self.noted_gaps(),
            heap: self.heap,
            attach: self.code.attach,
            rss: self.memory.rss.clone(),
            allocator_pages: self.memory.space.allocator_pages(),
            occupancy,
            before_teardown: None,
            outside_heap: has_whole_heap.then(|| OutsideHeap::of(&self.memory.space, &self.code)).flatten(),
            jit: self.code.jit.clone(),
            domains: if self.code.is_32_bit() {
                Vec::new()
            } else {
                self.memory.summaries(self.heap.was_traced)
            },
            gpus: self.gpus(),
            may_have_unseen_gpus: self.may_have_unseen_gpus(),
            files: self.code.files().cloned().collect(),
        }
    }

    /// Closes the books, and lets go of the files that neither a frame nor a gap can need.
    pub fn close(mut self, end: End, time: u64, losses: Losses) -> Summary {
        let occupancy = self.survey.occupancy(&self.memory, &self.code, self.heap, time);
        let before_teardown = occupancy.as_ref().and_then(|last| self.survey.before_teardown(last));
        // The heap can have a million accounts, so they are moved and not copied.
        let heap = std::mem::take(&mut self.memory.heap).accounts;
        let heap = heap.into_statement();
        let mut summary =
            Summary { end: Some((end, time)), before_teardown, ..self.summary_with(losses, occupancy) };
        if let Some(domain) = summary.domains.iter_mut().find(|it| it.domain == Domain::Heap) {
            domain.statement = heap;
        }
        let in_stacks = summary.files_in_stacks();
        summary
            .files
            .retain(|used| in_stacks.contains(&used.file.id) || used.can_leave_gap(self.heap.was_traced));
        summary
    }
}
