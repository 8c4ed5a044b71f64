//! What each stack has done in one domain, and its share of the domain's peak. Every change takes constant time.

mod merge;

use std::hash::Hash;

use hashbrown::HashMap;

pub use self::merge::MergePlan;
use super::{Amount, Counters, Timeline};

const DOMAIN_TIMELINE_POINTS: usize = 512;
const STACK_TIMELINE_POINTS: usize = 32;

/// About how much memory an account takes, with a few points in its timeline.
pub const ACCOUNT_WEIGHT: usize = size_of::<Account<usize>>() + 128;

/// Ages are counted in ticks of 2^24 ns, about 17 ms, so that 32 bits last for two years. Later blocks seem that old.
const TICK_BITS: u32 = 24;

/// What is behind a range or a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Backing {
    /// Memory of the process's own.
    Anonymous,
    /// Shared memory.
    Shared,
    /// A file.
    File,
    /// A private copy of a page, made on a write.
    Copied,
}

/// Whom some live bytes are charged to, and since when.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge {
    account: u32,
    born: u32,
}

/// What one stack has done.
#[derive(Clone)]
pub struct Account<S> {
    /// Whose account it is.
    pub stack: S,
    /// In the domains `mapped` and `resident`, a stack has an account for each backing.
    pub backing: Option<Backing>,
    /// Its figures.
    pub counters: Counters,
    /// Its live bytes over time.
    pub timeline: Timeline,
    /// The sum of its live bytes' ticks of birth.
    births: u128,
    /// The peak that `counters.peak` belongs to. If a later one has passed, it found this stack as it is now.
    epoch: u64,
}

/// The figures of a domain, without the blocks behind them.
#[derive(Clone)]
pub struct Statement<S> {
    /// The sum over all stacks.
    pub total: Counters,
    /// How many frees were of blocks that we never saw allocated.
    pub unknown_frees: u64,
    /// The last moment at which the live bytes were at their highest.
    pub peak_time: u64,
    /// The live bytes over time.
    pub timeline: Timeline,
    /// The figures by stack.
    pub accounts: Vec<Account<S>>,
    /// When the first tick began.
    origin: u64,
}

impl<S> Statement<S> {
    /// The mean age of an account's live bytes at `time`.
    pub fn age(&self, account: &Account<S>, time: u64) -> Option<u64> {
        let born = (account.births << TICK_BITS).checked_div(account.counters.live.bytes.into())?;
        Some(time.saturating_sub(self.origin).saturating_sub(born as u64))
    }
}

/// The accounts of stacks that are named by an `S`.
pub struct Accounts<S> {
    total: Counters,
    pub unknown_frees: u64,
    peak_time: u64,
    timeline: Timeline,
    /// A place is empty once its account has been shed, and is then among the `vacant`.
    accounts: Vec<Option<Account<S>>>,
    vacant: Vec<u32>,
    index: HashMap<(S, Option<Backing>), u32>,
    /// When the first tick began.
    origin: Option<u64>,
    /// How many peaks have passed.
    epoch: u64,
    /// Whether nothing has been freed since the domain was last at its highest.
    at_peak: bool,
}

impl<S> Default for Accounts<S> {
    fn default() -> Self {
        Self {
            total: Counters::default(),
            unknown_frees: 0,
            peak_time: 0,
            timeline: Timeline::default(),
            accounts: Vec::new(),
            vacant: Vec::new(),
            index: HashMap::new(),
            origin: None,
            epoch: 0,
            at_peak: false,
        }
    }
}

/// Finds an account without cloning its stack.
#[derive(Hash)]
struct Key<'a, S>(&'a S, Option<Backing>);

impl<S: Eq> hashbrown::Equivalent<(S, Option<Backing>)> for Key<'_, S> {
    fn equivalent(&self, (stack, backing): &(S, Option<Backing>)) -> bool {
        (self.0, self.1) == (stack, *backing)
    }
}

impl<S: Clone + Eq + Hash> Accounts<S> {
    #[inline]
    pub fn add(&mut self, time: u64, stack: &S, backing: Option<Backing>, amount: Amount) -> Charge {
        let born =
            (time.saturating_sub(*self.origin.get_or_insert(time)) >> TICK_BITS).min(u32::MAX.into()) as u32;
        let charge = Charge { account: self.open(stack, backing), born };
        let births = u128::from(amount.bytes) * u128::from(born);
        self.change(time, charge.account, births, |counters| {
            counters.live.add(amount);
            counters.allocated.add(amount);
        });
        self.note_growth(time);
        charge
    }

    #[inline]
    pub fn subtract(&mut self, time: u64, charge: Charge, amount: Amount, temporary: bool) {
        self.shrink(time, charge, amount.bytes, |counters| {
            counters.live.remove(amount);
            if temporary {
                counters.temporary.add(amount);
            }
        });
    }

    /// Takes `bytes` out of one range, of which `pieces` are left.
    pub fn trim(&mut self, time: u64, charge: Charge, bytes: u64, pieces: u64) {
        self.shrink(time, charge, bytes, |counters| {
            counters.live.add(Amount { bytes: 0, count: pieces });
            counters.live.remove(Amount { bytes, count: 1 });
        });
    }

    /// Counts a call that returned nothing.
    pub fn fail(&mut self, stack: &S, backing: Option<Backing>) {
        let index = self.open(stack, backing);
        self.accounts[index as usize].iter_mut().for_each(|account| account.counters.failed += 1);
        self.total.failed += 1;
    }

    /// Makes the live bytes what the allocator says they are, by charging the difference to the stack `unseen`.
    pub fn reconcile(&mut self, time: u64, unseen: &S, true_total: u64) {
        let live = self.total.live.bytes;
        if true_total > live {
            self.origin.get_or_insert(time);
            let account = self.open(unseen, None);
            self.change(time, account, 0, |counters| counters.live.bytes += true_total - live);
            self.note_growth(time);
        } else if let Some(&account) = self.index.get(&Key(unseen, None)).filter(|_| true_total < live) {
            let held = self.accounts[account as usize].as_ref().map_or(0, |it| it.counters.live.bytes);
            let less = (live - true_total).min(held);
            self.shrink(time, Charge { account, born: 0 }, less, |counters| counters.live.bytes -= less);
        }
    }

    /// Moves the figures of the stacks that hold nothing, now or at the peak, to `rest`. Says whether there were any.
    pub fn shed(&mut self, rest: &S) -> bool {
        let mut sum = Counters::default();
        let before = self.vacant.len();
        for index in 0..self.accounts.len() {
            let at_peak = self.at_peak;
            let epoch = self.epoch;
            let is_idle = |it: &mut Account<S>| {
                let in_peak = !at_peak && it.epoch == epoch && it.counters.peak != Amount::default();
                it.counters.live == Amount::default() && !in_peak && it.stack != *rest
            };
            if let Some(idle) = self.accounts[index].take_if(is_idle) {
                sum.fold(&Counters { peak: Amount::default(), ..idle.counters });
                self.index.remove(&(idle.stack, idle.backing));
                self.vacant.push(index as u32);
            }
        }
        if self.vacant.len() == before {
            return false;
        }
        let index = self.open(rest, None);
        self.accounts[index as usize].iter_mut().for_each(|account| account.counters.fold(&sum));
        true
    }

    pub fn total(&self) -> &Counters {
        &self.total
    }

    /// Every account. Its share of the peak is only up to date in a [`Statement`].
    pub fn iter(&self) -> impl Iterator<Item = &Account<S>> + Clone {
        self.accounts.iter().flatten()
    }

    pub(crate) fn len(&self) -> usize {
        self.index.len()
    }

    pub fn peak_time(&self) -> u64 {
        self.peak_time
    }

    pub fn stack_of(&self, charge: Charge) -> Option<&S> {
        self.accounts[charge.account as usize].as_ref().map(|account| &account.stack)
    }

    pub fn backing_of(&self, charge: Charge) -> Option<Backing> {
        self.accounts[charge.account as usize].as_ref()?.backing
    }

    /// About how much memory they take.
    pub fn weight(&self) -> usize {
        self.index.len() * ACCOUNT_WEIGHT
    }

    pub fn statement(&self) -> Statement<S> {
        let mut accounts: Vec<_> = self.accounts.iter().flatten().cloned().collect();
        for account in &mut accounts {
            if self.at_peak || account.epoch != self.epoch {
                account.counters.peak = account.counters.live;
            }
        }
        let Self { total, unknown_frees, peak_time, .. } = *self;
        let timeline = self.timeline.clone();
        let origin = self.origin.unwrap_or(0);
        Statement { total, unknown_frees, peak_time, timeline, accounts, origin }
    }

    #[inline]
    fn open(&mut self, stack: &S, backing: Option<Backing>) -> u32 {
        match self.index.get(&Key(stack, backing)) {
            Some(&index) => index,
            None => self.open_new(stack, backing),
        }
    }

    #[cold]
    fn open_new(&mut self, stack: &S, backing: Option<Backing>) -> u32 {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.accounts.push(None);
            self.accounts.len() as u32 - 1
        });
        let counters = Counters::default();
        let timeline = Timeline::default();
        let epoch = self.epoch;
        self.accounts[index as usize] =
            Some(Account { stack: stack.clone(), backing, counters, timeline, births: 0, epoch });
        self.index.insert((stack.clone(), backing), index);
        index
    }

    fn note_growth(&mut self, time: u64) {
        if self.total.live.bytes >= self.total.peak.bytes {
            self.total.peak = self.total.live;
            self.peak_time = time;
            self.at_peak = true;
        }
    }

    #[inline]
    fn shrink(&mut self, time: u64, charge: Charge, bytes: u64, apply: impl Fn(&mut Counters)) {
        if self.at_peak {
            self.epoch += 1;
            self.at_peak = false;
        }
        self.change(
            time,
            charge.account,
            (u128::from(bytes) * u128::from(charge.born)).wrapping_neg(),
            apply,
        );
    }

    /// Applies one change to a stack's account and to the total.
    #[inline]
    fn change(&mut self, time: u64, account: u32, births: u128, apply: impl Fn(&mut Counters)) {
        let Some(account) = &mut self.accounts[account as usize] else { return };
        if account.epoch != self.epoch {
            account.counters.peak = account.counters.live;
            account.epoch = self.epoch;
        }
        account.births = account.births.wrapping_add(births);
        apply(&mut account.counters);
        account.timeline.record(time, account.counters.live.bytes, STACK_TIMELINE_POINTS);
        apply(&mut self.total);
        self.timeline.record(time, self.total.live.bytes, DOMAIN_TIMELINE_POINTS);
    }
}
