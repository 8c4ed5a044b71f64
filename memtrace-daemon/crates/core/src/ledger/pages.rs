//! The books of resident pages, of which one stands for each [window](memtrace_common::paging).

use std::{collections::BTreeMap, hash::Hash, ops::Range};

use hashbrown::HashMap;
use memtrace_common::paging::{WINDOW, WINDOW_PAGES, sampled_page};

use super::{Accounts, Amount, Backing, MergePlan, accounts::Charge};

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
    /// The time of a peak, and what [`Self::outside_at_peak`] has of the pages that were released after it.
    released_outside: (u64, HashMap<S, u64>),
}

impl<S> Default for Pages<S> {
    fn default() -> Self {
        Self { accounts: Accounts::default(), pages: BTreeMap::new(), released_outside: (0, HashMap::new()) }
    }
}

/// The stack of a page that is anonymous, and was there at the peak.
fn toucher_at_peak<'a, S: Clone + Eq + Hash>(accounts: &'a Accounts<S>, page: &Page) -> Option<&'a S> {
    let counts =
        page.touched <= accounts.peak_time() && accounts.backing_of(page.charge) == Some(Backing::Anonymous);
    accounts.stack_of(page.charge).filter(|_| counts)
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

    /// Takes out the range's pages, except those that have been touched since `began`. `is_heaps` tells whether the
    /// heap has had blocks at an address.
    pub fn release(&mut self, time: u64, began: u64, range: Range<u64>, is_heaps: impl Fn(u64) -> bool) {
        let (peak_time, outside) = &mut self.released_outside;
        if std::mem::replace(peak_time, self.accounts.peak_time()) != *peak_time {
            outside.clear();
        }
        for (address, page) in self.pages.extract_if(range, |_, page| page.touched <= began) {
            if let Some(stack) = toucher_at_peak(&self.accounts, &page).filter(|_| !is_heaps(address)) {
                *outside.entry(stack.clone()).or_default() += WINDOW;
            }
            self.accounts.subtract(time, page.charge, SAMPLE, false);
        }
    }

    /// By stack, the anonymous bytes that were resident at the peak, where the heap has had no blocks.
    pub fn outside_at_peak(&self, is_heaps: impl Fn(u64) -> bool) -> HashMap<&S, u64> {
        let (peak_time, released) = &self.released_outside;
        let released = released.iter().filter(|_| *peak_time == self.accounts.peak_time());
        let mut outside: HashMap<_, _> = released.map(|(stack, &bytes)| (stack, bytes)).collect();
        for (&address, page) in &self.pages {
            if let Some(stack) = toucher_at_peak(&self.accounts, page).filter(|_| !is_heaps(address)) {
                *outside.entry(stack).or_default() += WINDOW;
            }
        }
        outside
    }

    /// `lifted` are those of its pages that are being moved.
    pub fn merge<'a>(&mut self, plan: &mut impl MergePlan<S>, lifted: impl Iterator<Item = &'a mut Lifted>) {
        let Some(renumbering) = self.accounts.merge(plan) else { return };
        self.pages.values_mut().for_each(|page| renumbering.apply(&mut page.charge));
        lifted.flat_map(|it| &mut it.0).for_each(|(_, page)| renumbering.apply(&mut page.charge));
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

    /// The addresses of the private samples in `range`, each with whether it was made empty at `since` or later.
    pub fn samples_in(&self, range: Range<u64>, since: u64) -> impl Iterator<Item = (u64, bool)> {
        self.pages.range(range).filter_map(move |(&address, page)| {
            match self.accounts.backing_of(page.charge) {
                Some(Backing::Shared) => None,
                backing => Some((
                    address,
                    backing == Some(Backing::Anonymous) && self.accounts.birth_of(page.charge) >= since,
                )),
            }
        })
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
            .map(|it| (it.stack, it.counters().live.bytes / MIB))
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
        pages.release(3, 3, 0..10 * MIB, |_| true);
        pages.put(4, lifted, 100 * MIB..109 * MIB);
        // An unmap of that place that began earlier.
        pages.release(5, 3, 100 * MIB..109 * MIB, |_| true);
        assert_eq!(live(&pages), [("first", 8), ("second", 1)]);

        pages.touch(6, &"third", Backing::Anonymous, 90 * MIB..91 * MIB);
        pages.release(7, 5, 90 * MIB..102 * MIB, |_| true);
        assert_eq!(live(&pages), [("first", 6), ("second", 1), ("third", 1)]);
    }

    #[test]
    fn what_was_outside_the_heap_at_the_peak_is_known_after_its_release() {
        let mut pages = Pages::default();
        let is_heaps = |address| address < 8 * MIB;
        pages.touch(1, &"earlier", Backing::Anonymous, 50 * MIB..52 * MIB);
        pages.release(2, 2, 50 * MIB..52 * MIB, is_heaps);
        pages.touch(3, &"both", Backing::Anonymous, 0..20 * MIB);
        pages.touch(4, &"copier", Backing::Copied, 30 * MIB..40 * MIB);
        pages.release(5, 5, 4 * MIB..16 * MIB, is_heaps);
        pages.touch(6, &"later", Backing::Anonymous, 60 * MIB..61 * MIB);
        assert_eq!(pages.outside_at_peak(is_heaps), [(&"both", 12 * MIB)].into());
    }

    #[test]
    fn pages_that_are_moved_and_then_copied_count_once() {
        let mut pages = Pages::default();
        let to = 1000 * MIB + 7 * 4096;
        pages.touch(1, &"first", Backing::Anonymous, 0..100 * MIB);
        let lifted = pages.lift(0..100 * MIB);
        pages.put(2, lifted, to..to + 100 * MIB);
        pages.touch(3, &"copier", Backing::Copied, to..to + 100 * MIB);
        assert_eq!(live(&pages).iter().map(|(_, live)| live).sum::<u64>(), 100);
    }
}
