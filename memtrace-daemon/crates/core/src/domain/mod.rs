//! All the domains of one image, and which of them each call belongs to.

mod cuda;
mod paging;
mod rss;
mod torch;

use std::collections::BTreeMap;

use hashbrown::HashMap;

pub use self::{
    cuda::Outcome,
    paging::AddressSpace,
    rss::{Rss, RssHistory},
};
use crate::{
    ledger::{Accounts, Amount, At, Books, MergePlan, Pool, Statement},
    stack::StackRef,
};

/// The first and the latest are kept, since a program can catch any number.
const MAX_OUT_OF_MEMORY: usize = 8;

/// How many of the stacks that were live are kept with each.
const MAX_LIVE_STACKS: usize = 1000;

/// A domain on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Domain {
    Heap,
    Torch(u32),
    TorchCpu,
    Cuda(Option<u32>),
    Pinned,
    Resident,
    Mapped,
}

impl Domain {
    pub fn name(self) -> &'static str {
        match self {
            Self::Heap => "heap",
            Self::Torch(_) | Self::TorchCpu => "torch",
            Self::Cuda(_) => "cuda",
            Self::Pinned => "pinned",
            Self::Resident => "resident",
            Self::Mapped => "mapped",
        }
    }

    pub fn device(self) -> Option<String> {
        match self {
            Self::Torch(index) | Self::Cuda(Some(index)) => Some(format!("cuda:{index}")),
            Self::TorchCpu => Some("cpu".into()),
            Self::Heap | Self::Cuda(None) | Self::Pinned | Self::Resident | Self::Mapped => None,
        }
    }
}

/// A request that a device had no room for.
#[derive(Clone)]
pub struct OutOfMemory {
    pub at: At,
    pub requested: u64,
    pub stack: StackRef,
    pub allocated: u64,
    pub reserved: u64,
    /// The largest of the stacks that were live.
    pub live: Vec<(StackRef, Amount)>,
    /// Whether it is a call to CUDA that PyTorch made.
    by_torch: bool,
}

#[derive(Default)]
struct Ledger {
    books: Books<StackRef>,
    pool: Pool<StackRef>,
    out_of_memory: Vec<OutOfMemory>,
    /// The sizes of the blocks that PyTorch has taken from CUDA.
    held_by_torch: HashMap<u64, u64>,
    /// Whether PyTorch has told us its totals for this GPU. A trace doesn't, and without them zeros would pass for exact.
    has_totals: bool,
}

impl Ledger {
    fn run_out(&mut self, at: At, requested: u64, stack: &StackRef, by_torch: bool) {
        // PyTorch tries twice.
        let is_first_try = |last: &OutOfMemory| {
            (last.at.thread, last.requested) == (at.thread, requested)
                && last.stack.python == stack.python
                && last.stack != *stack
        };
        if by_torch && self.out_of_memory.last().is_some_and(is_first_try) {
            return;
        }
        let accounts = self.books.accounts.statement().accounts.into_iter();
        let mut live: Vec<_> =
            accounts.map(|it| (it.stack, it.counters.live)).filter(|(_, live)| live.bytes > 0).collect();
        live.sort_by_key(|(_, live)| std::cmp::Reverse(live.bytes));
        live.truncate(MAX_LIVE_STACKS);
        if self.out_of_memory.len() == MAX_OUT_OF_MEMORY {
            self.out_of_memory.remove(1);
        }
        let allocated = self.books.accounts.total().live.bytes;
        let reserved = self.pool.reserved;
        self.out_of_memory.push(OutOfMemory {
            at,
            requested,
            stack: stack.clone(),
            allocated,
            reserved,
            live,
            by_torch,
        });
    }
}

/// What a snapshot needs of one domain.
#[derive(Clone)]
pub struct DomainSummary {
    pub domain: Domain,
    pub statement: Statement<StackRef>,
    pub pool: Pool<StackRef>,
    pub out_of_memory: Vec<OutOfMemory>,
    /// The live bytes that are not PyTorch's.
    pub outside_torch: u64,
}

impl DomainSummary {
    /// Every stack that it refers to.
    pub fn stacks(&self) -> impl Iterator<Item = &StackRef> {
        let pool = &self.pool;
        let extents = pool.segments.values().chain(pool.events.iter().map(|event| &event.extent));
        self.statement
            .accounts
            .iter()
            .map(|account| &account.stack)
            .chain(extents.flat_map(|extent| &extent.stack))
            .chain(
                self.out_of_memory
                    .iter()
                    .flat_map(|it| it.live.iter().map(|(stack, _)| stack).chain([&it.stack])),
            )
    }
}

/// What one of a thread's calls has told us about the next.
#[derive(Default)]
struct Thread {
    /// What it has passed to cudaSetDevice.
    device: Option<u32>,
    /// The device that its present driver call names.
    named_device: Option<u32>,
    /// The block that it last freed, which the runtime then passes on to the driver.
    freed: u64,
    /// The size and stream of its present request to PyTorch.
    request: Option<(u64, u64)>,
}

#[derive(Default)]
pub struct Memory {
    /// Apart from the others, since nearly every event is the heap's.
    pub heap: Books<StackRef>,
    pub space: AddressSpace,
    pub rss: RssHistory,
    /// The device and the size of a request that has just found no room.
    pub ran_out: Option<(Domain, u64)>,
    others: BTreeMap<Domain, Ledger>,
    threads: HashMap<u32, Thread>,
    /// Whether PyTorch tells us of its segments, or we have to take them from its calls to CUDA.
    segments_are_inferred: bool,
    /// Whether PyTorch has allocated from CUDA.
    torch_uses_cuda: bool,
}

impl Memory {
    fn ledger(&mut self, domain: Domain) -> &mut Ledger {
        self.others.entry(domain).or_default()
    }

    fn thread(&mut self, at: At) -> &mut Thread {
        self.threads.entry(at.thread).or_default()
    }

    pub fn end_thread(&mut self, at: At) {
        self.heap.end_thread(at);
        self.others.values_mut().for_each(|ledger| ledger.books.end_thread(at));
        self.space.abandon_move(at);
        self.threads.remove(&at.thread);
    }

    fn books(&self) -> impl Iterator<Item = &Books<StackRef>> {
        self.others.values().map(|ledger| &ledger.books).chain([&self.heap])
    }

    pub fn live_blocks(&self) -> u64 {
        self.books().map(|books| books.block_count() as u64).sum()
    }

    /// About how much of the daemon's memory it takes, besides its stacks.
    pub fn weight(&self) -> usize {
        let pools: usize = self.others.values().map(|ledger| ledger.pool.weight()).sum();
        self.books().map(Books::weight).sum::<usize>() + pools + self.space.weight()
    }

    /// See [`Accounts::shed`].
    pub fn shed(&mut self, rest: &StackRef) -> bool {
        let books = self.others.values_mut().map(|ledger| &mut ledger.books).chain([&mut self.heap]);
        let paging = [&mut self.space.mapped.accounts, &mut self.space.resident.accounts];
        books
            .map(|books| &mut books.accounts)
            .chain(paging)
            .filter_map(|it| it.shed(rest).then_some(()))
            .count()
            > 0
    }

    /// How many accounts each domain has.
    pub fn account_counts(&self) -> impl Iterator<Item = usize> {
        let paging = [&self.space.mapped.accounts, &self.space.resident.accounts];
        self.books().map(|books| &books.accounts).chain(paging).map(Accounts::len)
    }

    pub fn merge(&mut self, plan: &mut impl MergePlan<StackRef>) {
        self.heap.merge(plan);
        self.others.values_mut().for_each(|ledger| ledger.books.merge(plan));
        self.space.merge(plan);
    }

    /// Whether PyTorch gets memory from CUDA and its caching allocator has said nothing of it.
    pub fn torch_bypasses_its_cache(&self) -> bool {
        self.torch_uses_cuda && !self.others.values().any(|ledger| ledger.has_totals)
    }

    /// The accounts of each domain that has figures, in the order of [`Domain`].
    pub fn accounts(&self) -> impl Iterator<Item = (Domain, &Accounts<StackRef>)> + Clone {
        let others = self.known_ledgers().map(|(&domain, ledger)| (domain, &ledger.books.accounts));
        let paging = [
            (Domain::Resident, &self.space.resident.accounts),
            (Domain::Mapped, &self.space.mapped.accounts),
        ];
        [(Domain::Heap, &self.heap.accounts)].into_iter().chain(others).chain(paging)
    }

    /// What PyTorch has reserved in a domain, if that is one of its GPUs.
    pub fn reserved(&self, domain: Domain) -> Option<u64> {
        self.others.get(&domain).filter(|_| matches!(domain, Domain::Torch(_))).map(|it| it.pool.reserved)
    }

    fn known_ledgers(&self) -> impl Iterator<Item = (&Domain, &Ledger)> + Clone {
        self.others.iter().filter(|(domain, ledger)| !matches!(domain, Domain::Torch(_)) || ledger.has_totals)
    }

    /// In the order of [`Domain`].
    pub fn summaries(&self, with_heap: bool) -> Vec<DomainSummary> {
        let plain = |domain, accounts: &Accounts<StackRef>| DomainSummary {
            domain,
            statement: accounts.statement(),
            pool: Pool::default(),
            out_of_memory: Vec::new(),
            outside_torch: 0,
        };
        let others = self.known_ledgers().map(|(&domain, ledger)| DomainSummary {
            domain,
            statement: ledger.books.accounts.statement(),
            pool: ledger.pool.clone(),
            // The caching allocator empties its cache and tries again, and says so itself if that fails too.
            out_of_memory: ledger
                .out_of_memory
                .iter()
                .filter(|it| !it.by_torch || self.torch_bypasses_its_cache())
                .cloned()
                .collect(),
            outside_torch: ledger
                .held_by_torch
                .values()
                .fold(ledger.books.accounts.total().live.bytes, |rest, &size| rest.saturating_sub(size)),
        });
        let heap = with_heap.then(|| plain(Domain::Heap, &self.heap.accounts));
        let paging = [
            plain(Domain::Resident, &self.space.resident.accounts),
            plain(Domain::Mapped, &self.space.mapped.accounts),
        ];
        heap.into_iter().chain(others).chain(paging).collect()
    }
}
