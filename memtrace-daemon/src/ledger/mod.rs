//! The books of one domain of one process: which blocks are live, and what each stack has done.
//!
//! Pure accounting: events go in, in order, and figures come out. Every event takes constant time.

mod counters;
mod pool;
#[cfg(test)]
mod tests;
mod timeline;

use std::hash::Hash;

use hashbrown::HashMap;

pub use self::{
    counters::{Amount, Counters},
    pool::{Action, Event, Extent, Pool},
    timeline::Timeline,
};

const DOMAIN_TIMELINE_POINTS: usize = 512;
const STACK_TIMELINE_POINTS: usize = 32;

/// When, and on which thread, something happened.
#[derive(Clone, Copy, Debug)]
pub struct At {
    pub time: u64,
    pub thread: u32,
}

/// What one stack has done.
#[derive(Clone)]
pub struct Account<S> {
    pub stack: S,
    pub counters: Counters,
    pub timeline: Timeline,
    /// The peak that `counters.peak` belongs to. If a later one has passed, it found this stack as it is now.
    epoch: u64,
}

/// The figures of a domain, without the blocks behind them.
#[derive(Clone)]
pub struct Statement<S> {
    pub total: Counters,
    pub unknown_frees: u64,
    pub peak_time: u64,
    pub timeline: Timeline,
    pub accounts: Vec<Account<S>>,
}

#[derive(Clone, Copy)]
struct Block {
    size: u64,
    account: u32,
    /// Tells this block from earlier ones at its address.
    serial: u32,
}

#[derive(Default)]
struct Thread {
    /// The address and serial of its last two allocations.
    recent: [(u64, u32); 2],
    /// The address that it is resizing, and the block there if we know it.
    resizing: Option<(u64, Option<Block>)>,
}

/// The books, for stacks that are named by an `S`.
pub struct Books<S> {
    figures: Statement<S>,
    account_of: HashMap<S, u32>,
    blocks: HashMap<u64, Block>,
    threads: HashMap<u32, Thread>,
    /// How many peaks have passed.
    epoch: u64,
    at_peak: bool,
}

impl<S> Default for Books<S> {
    fn default() -> Self {
        Self {
            figures: Statement {
                total: Counters::default(),
                unknown_frees: 0,
                peak_time: 0,
                timeline: Timeline::default(),
                accounts: Vec::new(),
            },
            account_of: HashMap::new(),
            blocks: HashMap::new(),
            threads: HashMap::new(),
            epoch: 0,
            at_peak: false,
        }
    }
}

impl<S: Clone + Eq + Hash> Books<S> {
    pub fn allocate(&mut self, at: At, stack: &S, address: u64, size: u64) {
        let serial = self.figures.total.allocated.count as u32;
        let block = Block { size, account: self.account(stack), serial };
        if let Some(replaced) = self.blocks.insert(address, block) {
            self.subtract(at.time, replaced, false);
        }
        let recent = &mut self.threads.entry(at.thread).or_default().recent;
        *recent = [(address, serial), recent[0]];
        self.change(at.time, block.account, |counters| {
            counters.live.add(size);
            counters.allocated.add(size);
        });
        self.note_growth(at.time);
    }

    fn note_growth(&mut self, time: u64) {
        let total = &mut self.figures.total;
        if total.live.bytes >= total.peak.bytes {
            (total.peak, self.figures.peak_time, self.at_peak) = (total.live, time, true);
        }
    }

    fn note_shrinking(&mut self) {
        if self.at_peak {
            (self.epoch, self.at_peak) = (self.epoch + 1, false);
        }
    }

    /// Makes the live bytes what the allocator says they are, by charging the difference to the stack `unseen`.
    pub fn reconcile(&mut self, time: u64, unseen: &S, true_total: u64) {
        let live = self.figures.total.live.bytes;
        if true_total > live {
            let account = self.account(unseen);
            self.change(time, account, |counters| counters.live.bytes += true_total - live);
            self.note_growth(time);
        } else if let Some(&account) = self.account_of.get(unseen).filter(|_| true_total < live) {
            let less = (live - true_total).min(self.figures.accounts[account as usize].counters.live.bytes);
            self.note_shrinking();
            self.change(time, account, |counters| counters.live.bytes -= less);
        }
    }

    pub fn holds(&self, address: u64) -> bool {
        self.blocks.contains_key(&address)
    }

    pub fn free(&mut self, at: At, address: u64) {
        let block = self.blocks.remove(&address);
        self.release(at, address, block);
    }

    /// Counts a call that returned no block.
    pub fn fail(&mut self, stack: &S) {
        let account = self.account(stack);
        self.figures.accounts[account as usize].counters.failed += 1;
        self.figures.total.failed += 1;
    }

    /// Sets a block aside. It stays live, but another thread may be given its address before the resize returns.
    pub fn begin_resize(&mut self, at: At, address: u64) {
        // If the end of the last one was lost, it most likely succeeded.
        self.end_resize(at, true);
        self.threads.entry(at.thread).or_default().resizing = Some((address, self.blocks.remove(&address)));
    }

    /// Releases the block that was set aside, or puts it back.
    pub fn end_resize(&mut self, at: At, released: bool) {
        let Some((address, block)) =
            self.threads.get_mut(&at.thread).and_then(|thread| thread.resizing.take())
        else {
            return;
        };
        if released {
            self.release(at, address, block);
        } else if let Some(block) = block
            && self.blocks.try_insert(address, block).is_err()
        {
            self.subtract(at.time, block, false);
        }
    }

    pub fn end_thread(&mut self, at: At) {
        self.end_resize(at, false);
        self.threads.remove(&at.thread);
    }

    pub fn total(&self) -> &Counters {
        &self.figures.total
    }

    pub fn statement(&self) -> Statement<S> {
        let mut statement = self.figures.clone();
        for account in &mut statement.accounts {
            if self.at_peak || account.epoch != self.epoch {
                account.counters.peak = account.counters.live;
            }
        }
        statement
    }

    fn account(&mut self, stack: &S) -> u32 {
        if let Some(&account) = self.account_of.get(stack) {
            return account;
        }
        let account = self.figures.accounts.len() as u32;
        let (counters, timeline) = Default::default();
        self.figures.accounts.push(Account { stack: stack.clone(), counters, timeline, epoch: self.epoch });
        self.account_of.insert(stack.clone(), account);
        account
    }

    fn release(&mut self, at: At, address: u64, block: Option<Block>) {
        let Some(block) = block else {
            self.figures.unknown_frees += 1;
            return;
        };
        let thread = self.threads.get(&at.thread);
        self.subtract(
            at.time,
            block,
            thread.is_some_and(|thread| thread.recent.contains(&(address, block.serial))),
        );
    }

    fn subtract(&mut self, time: u64, block: Block, temporary: bool) {
        self.note_shrinking();
        self.change(time, block.account, |counters| {
            counters.live.remove(block.size);
            if temporary {
                counters.temporary.add(block.size);
            }
        });
    }

    /// Applies one change to a stack's account and to the total.
    fn change(&mut self, time: u64, account: u32, apply: impl Fn(&mut Counters)) {
        let Statement { total, timeline, accounts, .. } = &mut self.figures;
        let account = &mut accounts[account as usize];
        if account.epoch != self.epoch {
            (account.counters.peak, account.epoch) = (account.counters.live, self.epoch);
        }
        apply(&mut account.counters);
        account.timeline.record(time, account.counters.live.bytes, STACK_TIMELINE_POINTS);
        apply(total);
        timeline.record(time, total.live.bytes, DOMAIN_TIMELINE_POINTS);
    }
}
