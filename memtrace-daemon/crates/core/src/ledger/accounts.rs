//! What each stack has done in one domain, and its share of the domain's peak. Every change takes constant time.

mod account;
mod merge;
mod moments;
mod sampler;
mod samples;
mod table;
#[cfg(test)]
mod tests;

use std::hash::Hash;

pub use self::{
    account::{Account, Backing, Figures},
    merge::MergePlan,
    moments::{Level, Moment},
};
use self::{moments::Moments, sampler::Sampler, table::Table};
use super::{Amount, Counters, Timeline};

const DOMAIN_TIMELINE_POINTS: usize = 512;
const STACK_TIMELINE_POINTS: usize = 32;

/// Ages are counted in ticks of 2^24 ns, about 17 ms, so that 32 bits last for two years. Later blocks seem that old.
const TICK_BITS: u32 = 24;

/// Whom some live bytes are charged to, and since when.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge {
    account: u32,
    born: u32,
}

/// By how much a change moves the live bytes.
#[derive(Clone, Copy)]
enum Change {
    Grows(u64),
    Shrinks(u64),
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
    /// The moments at which the figures of the large stacks are known. The last is the present.
    pub moments: Vec<Moment>,
    /// Every interval of this length in which anything changed has one.
    pub moment_interval: u64,
    /// The figures by stack.
    pub accounts: Vec<Account<S>>,
    /// When the first tick began.
    origin: u64,
}

impl<S> Statement<S> {
    /// The mean age of an account's live bytes at `time`.
    pub fn age(&self, figures: &Figures, time: u64) -> Option<u64> {
        let born = (figures.births << TICK_BITS).checked_div(figures.counters.live.bytes.into())?;
        Some(time.saturating_sub(self.origin).saturating_sub(born as u64))
    }
}

/// The accounts of stacks that are named by an `S`.
pub struct Accounts<S> {
    total: Counters,
    pub(crate) unknown_frees: u64,
    peak_time: u64,
    timeline: Timeline,
    moments: Moments,
    sampler: Sampler,
    table: Table<S>,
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
            moments: Moments::default(),
            sampler: Sampler::default(),
            table: Table::default(),
            origin: None,
            epoch: 0,
            at_peak: false,
        }
    }
}

impl<S: Clone + Eq + Hash> Accounts<S> {
    /// Says that a block is soon to be added for this stack.
    #[inline]
    pub fn prefetch(&self, stack: &S) {
        self.table.prefetch(stack, None);
    }

    /// Charges a new block to a stack.
    #[inline(always)]
    pub fn add(&mut self, time: u64, stack: &S, backing: Option<Backing>, amount: Amount) -> Charge {
        let born =
            (time.saturating_sub(*self.origin.get_or_insert(time)) >> TICK_BITS).min(u32::MAX.into()) as u32;
        let charge = Charge { account: self.table.open(stack, backing), born };
        let births = u128::from(amount.bytes) * u128::from(born);
        self.change(time, charge.account, Change::Grows(amount.bytes), births, |counters| {
            counters.live.add(amount);
            counters.allocated.add(amount);
        });
        self.note_growth(time);
        charge
    }

    /// Frees a block.
    #[inline(always)]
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
        let place = self.table.open(stack, backing);
        self.table.figures_mut(place).into_iter().for_each(|figures| figures.counters.failed += 1);
        self.total.failed += 1;
    }

    /// Makes the live bytes what the allocator says they are, by charging the difference to the stack `unseen`.
    pub fn reconcile(&mut self, time: u64, unseen: &S, true_total: u64) {
        let live = self.total.live.bytes;
        if true_total > live {
            self.origin.get_or_insert(time);
            let account = self.table.open(unseen, None);
            let more = true_total - live;
            self.change(time, account, Change::Grows(more), 0, |counters| counters.live.bytes += more);
            self.note_growth(time);
        } else if let Some(account) = self.table.find(unseen, None).filter(|_| true_total < live) {
            let held = self.table.get(account).map_or(0, |it| it.counters().live.bytes);
            let less = (live - true_total).min(held);
            self.shrink(time, Charge { account, born: 0 }, less, |counters| counters.live.bytes -= less);
        }
    }

    /// Moves the figures of the small stacks that hold nothing, now or at the peak, to `rest`. Says whether there were any.
    pub fn shed(&mut self, rest: &S) -> bool {
        let mut sum = Counters::default();
        let before = self.table.len();
        self.table.retain(|account| {
            let (counters, epoch) = account.counters_and_epoch();
            let in_peak = !self.at_peak && epoch == self.epoch && counters.peak != Amount::default();
            let is_idle = counters.live == Amount::default()
                && !in_peak
                && !account.has_samples()
                && account.stack != *rest;
            if is_idle {
                sum.fold(&Counters { peak: Amount::default(), ..counters });
            }
            !is_idle
        });
        if self.table.len() == before {
            return false;
        }
        let place = self.table.open(rest, None);
        self.table.figures_mut(place).into_iter().for_each(|figures| figures.counters.fold(&sum));
        true
    }

    pub(crate) fn total(&self) -> &Counters {
        &self.total
    }

    /// Every account. Its share of the peak is only up to date in a [`Statement`].
    pub fn iter(&self) -> impl Iterator<Item = &Account<S>> + Clone {
        self.table.iter()
    }

    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    pub(crate) fn peak_time(&self) -> u64 {
        self.peak_time
    }

    pub(crate) fn stack_of(&self, charge: Charge) -> Option<&S> {
        self.table.get(charge.account).map(|account| &account.stack)
    }

    /// What the charge's stack holds in all.
    pub fn live_of(&self, charge: Charge) -> Amount {
        self.table.get(charge.account).map_or_else(Amount::default, |account| account.counters().live)
    }

    /// When the charge was made, or up to a tick before.
    pub fn birth_of(&self, charge: Charge) -> u64 {
        self.origin.unwrap_or(0) + (u64::from(charge.born) << TICK_BITS)
    }

    pub(crate) fn backing_of(&self, charge: Charge) -> Option<Backing> {
        self.table.get(charge.account)?.backing
    }

    /// About how much memory they take.
    pub fn weight(&self) -> usize {
        self.table.weight() + self.moments.weight() + self.sampler.weight()
    }

    /// A copy of the figures.
    pub fn statement(&self) -> Statement<S> {
        let mut accounts = Vec::with_capacity(self.table.len());
        accounts.extend(self.table.iter().cloned());
        self.statement_of(accounts)
    }

    /// The same with no copy of the accounts.
    pub fn into_statement(mut self) -> Statement<S> {
        let accounts = std::mem::take(&mut self.table).into_accounts();
        self.statement_of(accounts)
    }

    fn statement_of(&self, mut accounts: Vec<Account<S>>) -> Statement<S> {
        self.settle_peaks(&mut accounts);
        let Self { total, unknown_frees, peak_time, .. } = *self;
        let timeline = self.timeline.clone();
        let origin = self.origin.unwrap_or(0);
        let moments = self.moments.list(&total);
        let moment_interval = self.moments.interval();
        Statement { total, unknown_frees, peak_time, timeline, moments, moment_interval, accounts, origin }
    }

    /// Brings each account's share of the peak up to date, and packs it.
    fn settle_peaks(&self, accounts: &mut [Account<S>]) {
        let mut spare = None;
        for account in accounts {
            let (counters, epoch) = account.counters_and_epoch();
            if (self.at_peak || epoch != self.epoch) && counters.peak != counters.live {
                account.unpack(&mut spare).counters.peak = counters.live;
            }
            spare = account.pack().or(spare);
        }
    }

    #[inline(always)]
    fn note_growth(&mut self, time: u64) {
        if self.total.live.bytes >= self.total.peak.bytes {
            self.total.peak = self.total.live;
            self.peak_time = time;
            self.at_peak = true;
        }
    }

    #[inline(always)]
    fn shrink(&mut self, time: u64, charge: Charge, bytes: u64, apply: impl Fn(&mut Counters)) {
        if self.at_peak {
            self.epoch += 1;
            self.at_peak = false;
        }
        self.change(
            time,
            charge.account,
            Change::Shrinks(bytes),
            (u128::from(bytes) * u128::from(charge.born)).wrapping_neg(),
            apply,
        );
    }

    /// Applies one change to a stack's account and to the total.
    #[inline(always)]
    fn change(
        &mut self,
        time: u64,
        account: u32,
        change: Change,
        births: u128,
        apply: impl Fn(&mut Counters),
    ) {
        let Some(account) = self.table.figures_mut(account) else { return };
        let (grows, after) = match change {
            Change::Grows(bytes) => (bytes, self.total.live.bytes.saturating_add(bytes)),
            Change::Shrinks(bytes) => (0, self.total.live.bytes.saturating_sub(bytes)),
        };
        self.moments.before_change(time, &self.total, after);
        self.sampler.before_change(account, grows, &self.moments);
        if account.epoch != self.epoch {
            account.counters.peak = account.counters.live;
            account.epoch = self.epoch;
        }
        account.births = account.births.wrapping_add(births);
        apply(&mut account.counters);
        account.timeline.record(time, account.counters.live.bytes, STACK_TIMELINE_POINTS);
        apply(&mut self.total);
        self.timeline.record(time, self.total.live.bytes, DOMAIN_TIMELINE_POINTS);
        if self.sampler.is_full() {
            self.sampler.thin(self.table.unpacked_mut(), &self.moments.list(&self.total));
        }
    }
}
