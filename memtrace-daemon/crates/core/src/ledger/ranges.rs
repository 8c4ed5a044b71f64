//! The books of mapped ranges, which can be split, trimmed and replaced.

use std::{hash::Hash, ops::Range};

use rangemap::RangeMap;

use super::{Accounts, Amount, Backing, MergePlan, accounts::Charge};

#[derive(Clone, Copy, PartialEq, Eq)]
struct Piece {
    charge: Charge,
    mapped: u64,
    /// Keeps neighbours apart, which the map would join if they were equal.
    serial: u64,
}

pub struct Ranges<S> {
    pub accounts: Accounts<S>,
    pieces: RangeMap<u64, Piece>,
}

impl<S> Default for Ranges<S> {
    fn default() -> Self {
        Self { accounts: Accounts::default(), pieces: RangeMap::new() }
    }
}

impl<S: Clone + Eq + Hash> Ranges<S> {
    /// Adds a range in place of whatever it covers.
    pub fn map(&mut self, time: u64, stack: &S, backing: Backing, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        self.unmap(time, u64::MAX, range.clone());
        let charge = self.accounts.add(
            time,
            stack,
            Some(backing),
            Amount { bytes: range.end - range.start, count: 1 },
        );
        self.pieces
            .insert(range, Piece { charge, mapped: time, serial: self.accounts.total().allocated.count });
    }

    /// Takes out what was mapped in the range by the time `began`, and says whether there was any. A call's record
    /// can come after that of another thread, which was given the addresses that the call had released.
    pub fn unmap(&mut self, time: u64, began: u64, range: Range<u64>) -> bool {
        let older =
            self.pieces.overlapping(&range).filter(|(_, piece)| piece.mapped <= began && !range.is_empty());
        let older: Vec<_> = older.map(|(whole, piece)| (whole.clone(), piece.charge)).collect();
        for (whole, charge) in &older {
            let gone = whole.start.max(range.start)..whole.end.min(range.end);
            let pieces = u64::from(whole.start < gone.start) + u64::from(gone.end < whole.end);
            self.accounts.trim(time, *charge, gone.end - gone.start, pieces);
            self.pieces.remove(gone);
        }
        !older.is_empty()
    }

    pub fn merge(&mut self, plan: &mut impl MergePlan<S>) {
        let Some(renumbering) = self.accounts.merge(plan) else { return };
        let pieces = std::mem::take(&mut self.pieces).into_iter().map(|(range, mut piece)| {
            renumbering.apply(&mut piece.charge);
            (range, piece)
        });
        self.pieces = pieces.collect();
    }

    /// The piece that holds `address`.
    pub fn at(&self, address: u64) -> Option<(Range<u64>, Backing)> {
        let (range, piece) = self.pieces.get_key_value(&address)?;
        Some((range.clone(), self.accounts.backing_of(piece.charge)?))
    }

    /// The stack that has mapped `address`.
    pub fn stack_at(&self, address: u64) -> Option<&S> {
        self.accounts.stack_of(self.pieces.get(&address)?.charge)
    }

    /// About how much memory they take.
    pub fn weight(&self) -> usize {
        self.pieces.len() * 80 + self.accounts.weight()
    }
}

#[cfg(test)]
mod tests {
    use memtrace_common::hash::mix;

    use super::*;

    #[test]
    fn agrees_with_a_table_of_pages() {
        // For each page, the call that mapped it.
        let mut ranges = Ranges::default();
        let mut pages = [None; 64];
        for call in 0..5000 {
            let [start, len, chance, ..] = mix(3, call).to_le_bytes().map(u64::from);
            let range = start % 48..start % 48 + len % 16;
            let owner = (chance % 2 == 0).then_some(call);
            match owner {
                Some(_) => ranges.map(call, &(call % 3), Backing::Anonymous, range.clone()),
                None => drop(ranges.unmap(call, call, range.clone())),
            }
            pages[range.start as usize..range.end as usize].fill(owner);
            for account in ranges.accounts.statement().accounts {
                let runs = pages
                    .chunk_by(|a, b| a == b)
                    .filter(|run| run[0].is_some_and(|it| it % 3 == account.stack));
                let expected = Amount {
                    bytes: runs.clone().map(|run| run.len() as u64).sum(),
                    count: runs.count() as u64,
                };
                assert_eq!(account.counters().live, expected);
            }
        }
    }

    #[test]
    fn a_late_unmap_spares_what_has_been_mapped_in_its_place() {
        let mut ranges = Ranges::default();
        ranges.map(1, &"old", Backing::File, 0..10);
        ranges.map(3, &"new", Backing::Shared, 4..8);
        ranges.unmap(4, 2, 0..10);
        assert_eq!(ranges.accounts.total().live, Amount { bytes: 4, count: 1 });
        assert_eq!(ranges.at(5), Some((4..8, Backing::Shared)));
    }
}
