//! The books of a domain whose memory comes in blocks.

use std::{hash::Hash, num::NonZeroU64, ops::Range};

use memtrace_common::{
    hash::{SEED, mix},
    recorder,
};

use super::{Accounts, Amount, At, MergePlan, accounts::Charge, blocks::Blocks, threads::Threads};

const SIZE_BITS: u32 = 48;
const SAMPLED: u64 = 1 << SIZE_BITS;

const YOUNG_BITS: u32 = 9;

#[inline]
fn young_place(address: u64) -> usize {
    (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - YOUNG_BITS)) as usize
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Block {
    /// Its size; [`SAMPLED`]; and above that, a serial number that tells it from earlier blocks at its address.
    bits: u64,
    charge: Charge,
}

#[derive(Default)]
struct Thread {
    /// Its last two allocations.
    recent: [(u64, Block); 2],
    /// Which of those is the older. Moving one that has just been written would stall the processor.
    older: bool,
    /// The address that it is resizing, and the block there if we know it.
    resizing: Option<(u64, Option<Block>)>,
    /// What it has freed since it last allocated. `operator delete` passes each block on to `free`.
    freed: Option<NonZeroU64>,
}

impl Thread {
    #[inline(always)]
    fn note_allocation(&mut self, address: u64, block: Block) {
        self.recent[usize::from(self.older)] = (address, block);
        self.older = !self.older;
        self.freed = None;
    }
}

/// The books, for stacks that are named by an `S`.
pub struct Books<S> {
    pub accounts: Accounts<S>,
    blocks: Blocks<Block>,
    /// A direct-mapped table of a recorder's latest blocks, most of which are freed before they would enter `blocks`. It is
    /// empty until there is one, and address 0 marks a free place.
    young: Vec<(u64, Block)>,
    threads: Threads<Thread>,
    /// Some of the addresses that were last freed, each with whether a recorder saw that. A probed `operator delete` can
    /// pass its block on to the recorder, which knows the thread by another id.
    freed: [(u64, bool); 16],
    serial: u64,
    /// The mean bytes between samples, once there has been one.
    interval: Option<u64>,
}

impl<S> Default for Books<S> {
    fn default() -> Self {
        Self {
            accounts: Accounts::default(),
            blocks: Blocks::default(),
            young: Vec::new(),
            threads: Threads::default(),
            freed: Default::default(),
            serial: 0,
            interval: None,
        }
    }
}

impl<S: Clone + Eq + Hash> Books<S> {
    #[inline]
    pub fn allocate(&mut self, at: At, stack: &S, address: u64, size: u64) {
        self.add(at, stack, address, size.min(SAMPLED - 1));
    }

    /// For a block that had a chance of its size over `interval` of being traced.
    pub fn allocate_sample(&mut self, at: At, stack: &S, address: u64, size: u64, interval: u64) {
        self.interval = Some(interval);
        self.add(at, stack, address, size.min(SAMPLED - 1) | SAMPLED);
    }

    #[inline]
    fn add(&mut self, at: At, stack: &S, address: u64, bits: u64) {
        self.serial += 1;
        let bits = bits | self.serial << (SIZE_BITS + 1);
        // A block whose free was lost goes first, or it and the new one would count towards a peak together.
        if let Some(replaced) = self.take(address) {
            self.subtract(at.time, address, replaced, false);
        }
        let block =
            Block { bits, charge: self.accounts.add(at.time, stack, None, self.amount(address, bits)) };
        self.blocks.insert(address, block);
        self.threads.entry(at.thread).note_allocation(address, block);
    }

    /// Like [`Self::allocate`], for a recorder's block. One at the same address whose free was lost may stay for longer.
    #[inline]
    pub fn allocate_young(&mut self, at: At, stack: &S, address: u64, size: u64) {
        if self.young.is_empty() {
            self.young.resize(1 << YOUNG_BITS, Default::default());
        }
        let place = young_place(address);
        let (older_address, older) = self.young[place];
        let replaced = match older_address {
            0 => None,
            _ if older_address == address => Some(older),
            _ => self.blocks.insert(older_address, older),
        };
        if let Some(replaced) = replaced {
            self.subtract(at.time, older_address, replaced, false);
        }
        self.serial += 1;
        let amount = Amount { bytes: size.min(SAMPLED - 1), count: 1 };
        let charge = self.accounts.add(at.time, stack, None, amount);
        let block = Block { bits: amount.bytes | self.serial << (SIZE_BITS + 1), charge };
        self.young[place] = (address, block);
        self.threads.entry(at.thread).note_allocation(address, block);
    }

    #[inline(always)]
    fn take(&mut self, address: u64) -> Option<Block> {
        match self.young.get_mut(young_place(address)) {
            Some(entry) if entry.0 == address && address != 0 => Some(std::mem::take(entry).1),
            _ => self.blocks.remove(address),
        }
    }

    /// For a block that its thread frees at once, at `freed`. It never enters the table.
    #[inline]
    pub fn allocate_and_free(&mut self, at: At, stack: &S, size: u64, freed: u64, address: u64) {
        let amount = Amount { bytes: size.min(SAMPLED - 1), count: 1 };
        let charge = self.accounts.add(at.time, stack, None, amount);
        self.accounts.subtract(freed, charge, amount, true);
        let thread = self.threads.entry(at.thread);
        thread.note_allocation(0, Block::default());
        thread.freed = NonZeroU64::new(address);
    }

    /// Says that the block at this address is soon to be freed, or, if it is `new`, to be given to [`Self::allocate_young`].
    #[inline]
    pub fn prefetch(&self, address: u64, new: bool) {
        match self.young.get(young_place(address)) {
            Some(&(held, _)) if held == address || (new && held == 0) => {}
            Some(&(held, _)) if new => self.blocks.prefetch(held),
            _ => self.blocks.prefetch(address),
        }
    }

    /// What a block stands for.
    #[inline]
    fn amount(&self, address: u64, bits: u64) -> Amount {
        let size = bits % SAMPLED;
        let Some(interval) = self.interval.filter(|&interval| bits & SAMPLED != 0 && size < interval) else {
            return Amount { bytes: size, count: 1 };
        };
        // The count is rounded up or down at random, which keeps its mean.
        let dither = mix(mix(SEED, address), bits) % size.max(1);
        Amount { bytes: if size == 0 { 0 } else { interval }, count: (interval + dither) / size.max(1) }
    }

    pub fn holds(&self, address: u64) -> bool {
        self.young.get(young_place(address)).is_some_and(|entry| entry.0 == address && address != 0)
            || self.blocks.contains(address)
    }

    #[inline]
    pub fn free(&mut self, at: At, address: u64) {
        let block = self.take(address);
        self.release(at, address, block);
    }

    /// Counts a call that returned no block.
    pub fn fail(&mut self, stack: &S) {
        self.accounts.fail(stack, None);
    }

    /// Sets a block aside. It stays live, but another thread may be given its address before the resize returns.
    pub fn begin_resize(&mut self, at: At, address: u64) {
        // If the end of the last one was lost, it most likely succeeded.
        self.end_resize(at, true);
        let block = self.take(address);
        self.threads.entry(at.thread).resizing = Some((address, block));
    }

    /// Releases the block that was set aside, or puts it back.
    pub fn end_resize(&mut self, at: At, released: bool) {
        let Some((address, block)) =
            self.threads.get_mut(at.thread).and_then(|thread| thread.resizing.take())
        else {
            return;
        };
        match block {
            _ if released => self.release(at, address, block),
            Some(block) if self.holds(address) => self.subtract(at.time, address, block, false),
            Some(block) => drop(self.blocks.insert(address, block)),
            None => {}
        }
    }

    pub fn end_thread(&mut self, at: At) {
        self.end_resize(at, false);
        self.threads.remove(at.thread);
    }

    /// Forgets the blocks, and keeps the figures as they are. Returns the addresses of the sampled ones.
    pub fn freeze(&mut self) -> Vec<u64> {
        let samples = self.samples();
        self.threads = Threads::default();
        self.young = Vec::new();
        self.blocks = Blocks::default();
        samples
    }

    /// The addresses of the sampled blocks.
    pub fn samples(&self) -> Vec<u64> {
        let sampled =
            self.blocks.iter().filter(|(_, block)| block.bits & SAMPLED != 0).map(|&(address, _)| address);
        if self.interval.is_none() { Vec::new() } else { sampled.collect() }
    }

    pub fn merge(&mut self, plan: &mut impl MergePlan<S>) {
        let Some(renumbering) = self.accounts.merge(plan) else { return };
        let of_threads = self.threads.values_mut().flat_map(|Thread { recent, resizing, .. }| {
            recent
                .iter_mut()
                .map(|(_, block)| block)
                .chain(resizing.iter_mut().filter_map(|(_, block)| block.as_mut()))
        });
        let young = self.young.iter_mut().filter(|entry| entry.0 != 0).map(|(_, block)| block);
        self.blocks
            .values_mut()
            .chain(young)
            .chain(of_threads)
            .for_each(|block| renumbering.apply(&mut block.charge));
    }

    /// The live blocks, in no order, without the samples that stand for others.
    pub(super) fn whole_blocks(&self) -> impl Iterator<Item = (Range<u64>, Charge)> {
        let young = self.young.iter().filter(|entry| entry.0 != 0);
        let resizing =
            self.threads.values().filter_map(|it| it.resizing.and_then(|(at, it)| Some((at, it?))));
        let blocks = self.blocks.iter().chain(young).copied().chain(resizing);
        blocks.filter_map(|(address, Block { bits, charge })| {
            let size = bits % SAMPLED;
            let is_whole = bits & SAMPLED == 0 || self.interval.is_none_or(|interval| size >= interval);
            is_whole.then(|| (address..address.saturating_add(size), charge))
        })
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len() + self.young.iter().filter(|entry| entry.0 != 0).count()
    }

    /// About how much memory they take.
    pub fn weight(&self) -> usize {
        self.blocks.weight() + size_of_val(&*self.young) + self.accounts.weight()
    }

    #[inline(always)]
    fn release(&mut self, at: At, address: u64, block: Option<Block>) {
        let thread = self.threads.entry(at.thread);
        let freed = NonZeroU64::new(address);
        let by_recorder = recorder::ring_of(at.thread).is_some();
        let by_any_thread = &mut self.freed[(address.wrapping_mul(SEED) >> 60) as usize];
        let is_repeat = (std::mem::replace(&mut thread.freed, freed) == freed)
            | (std::mem::replace(by_any_thread, (address, by_recorder)) == (address, !by_recorder));
        match block {
            Some(block) => {
                // A sample never counts as temporary, since the allocations between two samples are not seen.
                let temporary = block.bits & SAMPLED == 0 && thread.recent.contains(&(address, block));
                self.subtract(at.time, address, block, temporary);
            }
            None => self.accounts.unknown_frees += u64::from(!is_repeat && self.interval.is_none()),
        }
    }

    #[inline]
    fn subtract(&mut self, time: u64, address: u64, block: Block, temporary: bool) {
        self.accounts.subtract(time, block.charge, self.amount(address, block.bits), temporary);
    }
}
