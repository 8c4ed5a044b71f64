//! All the domains of one image.

use std::collections::BTreeMap;

use hashbrown::HashMap;

use super::{
    AddressSpace, Domain, DomainSummary, RssHistory, call::Thread, device::DeviceBooks, driver::Driver,
};
use crate::{
    ledger::{Accounts, At, Books, MergePlan, Pool},
    stack::StackRef,
};

/// The books of one image, in every domain.
#[derive(Default)]
pub struct Memory {
    /// Apart from the others, since nearly every event is the heap's.
    pub heap: Books<StackRef>,
    pub space: AddressSpace,
    pub rss: RssHistory,
    /// The device and the size of a request that has just found no room, until that has been announced.
    pub out_of_memory: Option<(Domain, u64)>,
    /// CUDA's and PyTorch's domains.
    pub(super) devices: BTreeMap<Domain, DeviceBooks>,
    pub(super) driver: Driver,
    pub(super) threads: HashMap<u32, Thread>,
    /// Whether PyTorch has no trace, so that its segments have to be taken from its calls to CUDA.
    pub(super) segments_are_inferred: bool,
    /// Whether PyTorch has allocated from CUDA.
    pub(super) torch_uses_cuda: bool,
}

impl Memory {
    pub(super) fn device(&mut self, domain: Domain) -> &mut DeviceBooks {
        self.devices.entry(domain).or_default()
    }

    pub(super) fn thread(&mut self, at: At) -> &mut Thread {
        self.threads.entry(at.thread).or_default()
    }

    pub fn end_thread(&mut self, at: At) {
        self.heap.end_thread(at);
        self.devices.values_mut().for_each(|device| device.books.end_thread(at));
        self.space.abandon_move(at);
        self.threads.remove(&at.thread);
    }

    fn books(&self) -> impl Iterator<Item = &Books<StackRef>> {
        self.devices.values().map(|device| &device.books).chain([&self.heap])
    }

    pub fn live_blocks(&self) -> u64 {
        self.books().map(|books| books.block_count() as u64).sum()
    }

    /// About how much of the daemon's memory it takes, besides its stacks.
    pub fn weight(&self) -> usize {
        let pools: usize = self.devices.values().map(|device| device.pool.weight()).sum();
        self.books().map(Books::weight).sum::<usize>() + pools + self.driver.weight() + self.space.weight()
    }

    /// See [`Accounts::shed`].
    pub fn shed(&mut self, rest: &StackRef) -> bool {
        let books = self.devices.values_mut().map(|device| &mut device.books).chain([&mut self.heap]);
        let paging = [&mut self.space.mapped.accounts, &mut self.space.resident.accounts];
        let mut has_shed = false;
        for accounts in books.map(|books| &mut books.accounts).chain(paging) {
            has_shed |= accounts.shed(rest);
        }
        has_shed
    }

    /// How many accounts each domain has.
    pub fn account_counts(&self) -> impl Iterator<Item = usize> {
        let paging = [&self.space.mapped.accounts, &self.space.resident.accounts];
        self.books().map(|books| &books.accounts).chain(paging).map(Accounts::len)
    }

    pub fn merge(&mut self, plan: &mut impl MergePlan<StackRef>) {
        self.heap.merge(plan);
        self.devices.values_mut().for_each(|device| device.books.merge(plan));
        self.space.merge(plan);
    }

    /// Whether PyTorch gets memory from CUDA and its caching allocator has said nothing of it.
    pub fn torch_bypasses_its_cache(&self) -> bool {
        self.torch_uses_cuda && !self.devices.values().any(|device| device.totals.is_some())
    }

    /// The accounts of each domain that has figures, in the order of [`Domain`].
    pub fn accounts(&self) -> impl Iterator<Item = (Domain, &Accounts<StackRef>)> + Clone {
        let devices = self.devices_with_figures().map(|(&domain, device)| (domain, &device.books.accounts));
        let paging = [
            (Domain::Resident, &self.space.resident.accounts),
            (Domain::Mapped, &self.space.mapped.accounts),
        ];
        [(Domain::Heap, &self.heap.accounts)].into_iter().chain(devices).chain(paging)
    }

    /// PyTorch's segments and blocks in a domain, if that is one of its GPUs.
    pub fn pool(&self, domain: Domain) -> Option<&Pool<StackRef>> {
        self.devices.get(&domain).filter(|_| matches!(domain, Domain::Torch(_))).map(|it| &it.pool)
    }

    fn devices_with_figures(&self) -> impl Iterator<Item = (&Domain, &DeviceBooks)> + Clone {
        self.devices
            .iter()
            .filter(|(domain, device)| !matches!(domain, Domain::Torch(_)) || device.totals.is_some())
    }

    /// In the order of [`Domain`].
    pub fn summaries(&self, with_heap: bool) -> Vec<DomainSummary> {
        let plain = |domain, accounts: &Accounts<StackRef>| DomainSummary {
            domain,
            statement: accounts.statement(),
            pool: Pool::default(),
            out_of_memory: Vec::new(),
        };
        let devices = self.devices_with_figures().map(|(&domain, device)| DomainSummary {
            domain,
            statement: device.books.accounts.statement(),
            pool: device.pool.clone(),
            // The caching allocator empties its cache and tries again, and says so itself if that fails too.
            out_of_memory: device
                .out_of_memory
                .iter()
                .filter(|it| !it.by_torch || self.torch_bypasses_its_cache())
                .cloned()
                .collect(),
        });
        let heap = with_heap.then(|| plain(Domain::Heap, &self.heap.accounts));
        let paging = [
            plain(Domain::Resident, &self.space.resident.accounts),
            plain(Domain::Mapped, &self.space.mapped.accounts),
        ];
        heap.into_iter().chain(devices).chain(paging).collect()
    }
}
