//! The books of resident pages, of which one stands for each [window](memtrace_common::paging).

use std::{collections::BTreeMap, hash::Hash, ops::Range};

use memtrace_common::paging::{WINDOW, WINDOW_PAGES, sampled_page};

use super::{Accounts, Amount, Backing, accounts::Charge};

const SAMPLE: Amount = Amount { bytes: WINDOW, count: WINDOW_PAGES };

#[derive(Clone, Copy)]
struct Page {
    charge: Charge,
    /// When it last faulted.
    touched: u64,
}

/// Pages that are still live, but have left their addresses while mremap works. By offset.
#[derive(Default)]
pub struct Lifted(Vec<(u64, Page)>);

pub struct Pages<S> {
    pub accounts: Accounts<S>,
    pages: BTreeMap<u64, Page>,
}

impl<S> Default for Pages<S> {
    fn default() -> Self {
        Self { accounts: Accounts::default(), pages: BTreeMap::new() }
    }
}

impl<S: Clone + Eq + Hash> Pages<S> {
    /// Every page of the range is resident. One that was already stays with the stack that first touched it.
    pub fn touch(&mut self, time: u64, stack: &S, backing: Backing, range: Range<u64>) {
        let windows = (range.start / WINDOW..range.end.div_ceil(WINDOW)).map(|window| window * WINDOW);
        for address in windows.map(sampled_page).filter(|address| range.contains(address)) {
            if backing == Backing::Copied {
                self.claim_moved(address);
            }
            let new =
                || Page { charge: self.accounts.add(time, stack, Some(backing), SAMPLE), touched: time };
            self.pages.entry(address).or_insert_with(new).touched = time;
        }
    }

    /// mremap leaves samples at addresses that are not sampled. A page that is copied was there before, so if it has no
    /// sample, one of those near it has been standing for it.
    fn claim_moved(&mut self, address: u64) {
        let near = address.saturating_sub(2 * WINDOW)..address.saturating_add(WINDOW);
        if !self.pages.contains_key(&address)
            && let Some((_, page)) = { self.pages.extract_if(near, |&it, _| it != sampled_page(it)).next() }
        {
            self.pages.insert(address, page);
        }
    }

    /// Takes out the range's pages, except those that have been touched since `began`.
    pub fn release(&mut self, time: u64, began: u64, range: Range<u64>) {
        for (_, page) in self.pages.extract_if(range, |_, page| page.touched <= began) {
            self.accounts.subtract(time, page.charge, SAMPLE, false);
        }
    }

    pub fn lift(&mut self, range: Range<u64>) -> Lifted {
        let start = range.start;
        Lifted(
            self.pages
                .extract_if(range, |_, _| true)
                .map(|(address, page)| (address - start, page))
                .collect(),
        )
    }

    /// Puts pages down in `range`, and releases those that it has no room for.
    pub fn put(&mut self, time: u64, lifted: Lifted, range: Range<u64>) {
        for (offset, page) in lifted.0 {
            let fits = offset < range.end - range.start;
            if let Some(gone) = if fits {
                self.pages.insert(range.start + offset, Page { touched: time, ..page })
            } else {
                Some(page)
            } {
                self.accounts.subtract(time, gone.charge, SAMPLE, false);
            }
        }
    }

    /// The bytes in `range` that are the process's own.
    pub fn private_in(&self, range: Range<u64>) -> u64 {
        let is_private = |page: &Page| self.accounts.backing_of(page.charge) != Some(Backing::Shared);
        self.pages.range(range).filter(|(_, page)| is_private(page)).count() as u64 * WINDOW
    }

    /// About how much memory they take.
    pub fn weight(&self) -> usize {
        self.pages.len() * 48 + self.accounts.weight()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn live(pages: &Pages<&'static str>) -> Vec<(&'static str, u64)> {
        pages
            .accounts
            .statement()
            .accounts
            .iter()
            .map(|it| (it.stack, it.counters.live.bytes / MIB))
            .collect()
    }

    #[test]
    fn pages_stay_with_their_first_toucher_wherever_they_move() {
        let mut pages = Pages::default();
        pages.touch(1, &"first", Backing::Anonymous, 0..8 * MIB);
        pages.touch(2, &"second", Backing::Shared, 4 * MIB..10 * MIB);
        assert_eq!(
            (live(&pages), pages.private_in(MIB..u64::MAX)),
            (vec![("first", 8), ("second", 2)], 7 * MIB)
        );

        let lifted = pages.lift(0..10 * MIB);
        pages.release(3, 3, 0..10 * MIB);
        pages.put(4, lifted, 100 * MIB..109 * MIB);
        // An unmap of that place that began earlier.
        pages.release(5, 3, 100 * MIB..109 * MIB);
        assert_eq!(live(&pages), [("first", 8), ("second", 1)]);

        pages.touch(6, &"third", Backing::Anonymous, 90 * MIB..91 * MIB);
        pages.release(7, 5, 90 * MIB..102 * MIB);
        assert_eq!(live(&pages), [("first", 6), ("second", 1), ("third", 1)]);
    }

    #[test]
    fn pages_that_are_moved_and_then_copied_count_once() {
        let (mut pages, to) = (Pages::default(), 1000 * MIB + 7 * 4096);
        pages.touch(1, &"first", Backing::Anonymous, 0..100 * MIB);
        let lifted = pages.lift(0..100 * MIB);
        pages.put(2, lifted, to..to + 100 * MIB);
        pages.touch(3, &"copier", Backing::Copied, to..to + 100 * MIB);
        assert_eq!(live(&pages).iter().map(|(_, live)| live).sum::<u64>(), 100);
    }
}
