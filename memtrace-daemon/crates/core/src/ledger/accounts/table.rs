//! Where a domain's accounts are kept, and which of them are unpacked.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, Hash},
};

use hashbrown::DefaultHashBuilder;

use super::account::{ACCOUNT_WEIGHT, Account, Backing, Figures, UNPACKED_WEIGHT};
use crate::index::Index;

/// An account is packed again once this many others have been unpacked. One that is busy soon no longer fits, and then
/// stays unpacked.
const RECENT: usize = 512;

/// Accounts by their stacks. Each has a place, which it keeps.
pub struct Table<S> {
    /// A place is empty once its account has been dropped, and is then among the `vacant`.
    accounts: Vec<Option<Account<S>>>,
    vacant: Vec<u32>,
    index: Index,
    hasher: DefaultHashBuilder,
    /// The places of the accounts that were last unpacked, oldest first.
    recent: VecDeque<u32>,
    /// How many accounts are not packed.
    unpacked: usize,
}

impl<S> Default for Table<S> {
    fn default() -> Self {
        Self {
            accounts: Vec::new(),
            vacant: Vec::new(),
            index: Index::default(),
            hasher: DefaultHashBuilder::default(),
            recent: VecDeque::new(),
            unpacked: 0,
        }
    }
}

impl<S: Clone + Eq + Hash> Table<S> {
    /// Each has its index for its place. No two may have the same stack and backing.
    pub fn of(accounts: Vec<Account<S>>) -> Self {
        let unpacked = accounts.iter().filter(|account| !account.is_packed()).count();
        let mut table =
            Self { accounts: accounts.into_iter().map(Some).collect(), unpacked, ..Self::default() };
        table.rebuild_index();
        table
    }

    #[cold]
    fn rebuild_index(&mut self) {
        let entry = |place| self.get(place).map(|it| (self.hash(&it.stack, it.backing), place));
        self.index = Index::new(self.accounts.len(), (0..self.accounts.len() as u32).filter_map(entry));
    }

    #[inline]
    fn hash(&self, stack: &S, backing: Option<Backing>) -> u64 {
        self.hasher.hash_one((stack, backing))
    }

    /// Says that an account is soon to be opened.
    #[inline]
    pub fn prefetch(&self, stack: &S, backing: Option<Backing>) {
        self.index.prefetch(self.hash(stack, backing));
    }

    #[inline]
    pub fn find(&self, stack: &S, backing: Option<Backing>) -> Option<u32> {
        let is_it = |place| self.get(place).is_some_and(|it| (&it.stack, it.backing) == (stack, backing));
        self.index.find(self.hash(stack, backing), is_it)
    }

    /// The place of an account, which is opened if there is none.
    #[inline]
    pub fn open(&mut self, stack: &S, backing: Option<Backing>) -> u32 {
        self.find(stack, backing).unwrap_or_else(|| self.open_new(stack, backing))
    }

    #[cold]
    fn open_new(&mut self, stack: &S, backing: Option<Backing>) -> u32 {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.accounts.push(None);
            self.accounts.len() as u32 - 1
        });
        self.accounts[place as usize] = Some(Account::new(stack.clone(), backing));
        if self.index.has_room_for(place) {
            self.index.insert(self.hash(stack, backing), place);
        } else {
            self.rebuild_index();
        }
        place
    }

    #[inline]
    pub fn get(&self, place: u32) -> Option<&Account<S>> {
        self.accounts.get(place as usize)?.as_ref()
    }

    #[inline(always)]
    pub fn figures_mut(&mut self, place: u32) -> Option<&mut Figures> {
        if self.get(place)?.is_packed() {
            self.unpack(place);
        }
        self.accounts[place as usize].as_mut()?.unpacked()
    }

    /// Unpacks an account, if it can in the memory of the one that was unpacked longest ago.
    #[cold]
    fn unpack(&mut self, place: u32) {
        let oldest = if self.recent.len() < RECENT { None } else { self.recent.pop_front() };
        let mut spare = oldest.and_then(|oldest| self.accounts[oldest as usize].as_mut()?.pack());
        self.unpacked += usize::from(spare.is_none());
        self.recent.push_back(place);
        if let Some(account) = &mut self.accounts[place as usize] {
            account.unpack(&mut spare);
        }
    }

    /// Drops the accounts that are not `wanted`.
    pub fn retain(&mut self, mut wanted: impl FnMut(&Account<S>) -> bool) {
        for (place, slot) in (0..).zip(&mut self.accounts) {
            if let Some(account) = slot.take_if(|account| !wanted(account)) {
                self.unpacked -= usize::from(!account.is_packed());
                self.vacant.push(place);
            }
        }
        self.rebuild_index();
    }

    pub fn iter(&self) -> impl Iterator<Item = &Account<S>> + Clone {
        self.accounts.iter().flatten()
    }

    /// The figures of the accounts that are not packed.
    pub fn unpacked_mut(&mut self) -> impl Iterator<Item = &mut Figures> {
        self.accounts.iter_mut().flatten().filter_map(Account::unpacked)
    }

    /// The places that are in use, in order.
    pub fn places(&self) -> Vec<u32> {
        (0..self.accounts.len() as u32).filter(|&place| self.get(place).is_some()).collect()
    }

    /// In the order of their places.
    pub fn into_accounts(self) -> Vec<Account<S>> {
        #[expect(clippy::filter_map_identity, reason = "unlike `flatten`, it collects into the same memory")]
        let mut accounts: Vec<_> = self.accounts.into_iter().filter_map(|account| account).collect();
        accounts.shrink_to_fit();
        accounts
    }

    pub fn len(&self) -> usize {
        self.accounts.len() - self.vacant.len()
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        self.len() * ACCOUNT_WEIGHT + self.unpacked * UNPACKED_WEIGHT
    }
}
