//! Where a domain's accounts are kept, and which of them are unpacked.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, Hash},
};

use hashbrown::{DefaultHashBuilder, HashTable};

use super::account::{ACCOUNT_WEIGHT, Account, Backing, Figures, UNPACKED_WEIGHT};

/// An account is packed again once this many others have been unpacked. One that is busy soon no longer fits, and then
/// stays unpacked.
const RECENT: usize = 512;

/// Accounts by their stacks. Each has a place, which it keeps.
pub struct Table<S> {
    /// A place is empty once its account has been dropped, and is then among the `vacant`.
    accounts: Vec<Option<Account<S>>>,
    vacant: Vec<u32>,
    index: HashTable<u32>,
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
            index: HashTable::new(),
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
        table.rebuild_index(0);
        table
    }

    /// Makes an index with room for `more` accounts. Reading them in order is much quicker than letting it grow by itself.
    fn rebuild_index(&mut self, more: usize) {
        self.index = HashTable::new();
        self.index.reserve(self.accounts.len() - self.vacant.len() + more, |_| 0);
        for place in 0..self.accounts.len() {
            self.add_to_index(place as u32);
        }
    }

    /// The index must have room.
    fn add_to_index(&mut self, place: u32) {
        let hash = |&place: &u32| {
            let account = self.accounts[place as usize].as_ref();
            account.map(|it| self.hasher.hash_one((&it.stack, it.backing)))
        };
        if let Some(own) = hash(&place) {
            self.index.insert_unique(own, place, |other| hash(other).unwrap_or(0));
        }
    }

    #[inline]
    pub fn find(&self, stack: &S, backing: Option<Backing>) -> Option<u32> {
        let is_it =
            |&place: &u32| self.get(place).is_some_and(|it| (&it.stack, it.backing) == (stack, backing));
        self.index.find(self.hasher.hash_one((stack, backing)), is_it).copied()
    }

    /// The place of an account, which is opened if there is none.
    #[inline]
    pub fn open(&mut self, stack: &S, backing: Option<Backing>) -> u32 {
        self.find(stack, backing).unwrap_or_else(|| self.open_new(stack, backing))
    }

    #[cold]
    fn open_new(&mut self, stack: &S, backing: Option<Backing>) -> u32 {
        if self.index.len() == self.index.capacity() {
            self.rebuild_index(self.index.len().max(1));
        }
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.accounts.push(None);
            self.accounts.len() as u32 - 1
        });
        self.accounts[place as usize] = Some(Account::new(stack.clone(), backing));
        self.add_to_index(place);
        place
    }

    #[inline]
    pub fn get(&self, place: u32) -> Option<&Account<S>> {
        self.accounts.get(place as usize)?.as_ref()
    }

    #[inline]
    pub fn figures_mut(&mut self, place: u32) -> Option<&mut Figures> {
        if self.get(place)?.is_packed() {
            self.unpack(place);
        }
        Some(self.accounts[place as usize].as_mut()?.unpack(&mut None))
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
        self.rebuild_index(0);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Account<S>> + Clone {
        self.accounts.iter().flatten()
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
        self.index.len()
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        self.len() * ACCOUNT_WEIGHT + self.unpacked * UNPACKED_WEIGHT
    }
}
