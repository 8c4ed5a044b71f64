//! The live blocks, by address.
//!
//! They are most of the daemon's memory. A general hash table doubles, and keeps what it has deleted, so it can take
//! four times an entry's size for each. This one grows by a quarter, in parts, so that it never holds up the engine.

use std::{hash::BuildHasher, ops::Range, sync::LazyLock};

use memtrace_common::{arch::LARGEST_PAGE, hash::mix};

use crate::index::prefetch;

/// A table of this many blocks is split into `PARTS`.
const SPLIT_AT: usize = 1 << 15;
const PARTS: usize = 256;

/// So that a process can't choose addresses that collide.
static SEED: LazyLock<u64> = LazyLock::new(|| std::hash::RandomState::new().hash_one(0));

/// Open addressing with linear probing. Address 0 marks an empty slot.
#[derive(Clone, Default)]
struct Part<V> {
    slots: Box<[(u64, V)]>,
    len: usize,
}

pub struct Blocks<V> {
    /// One, or `PARTS`.
    parts: Vec<Part<V>>,
    seed: u64,
}

impl<V: Copy + Default> Default for Blocks<V> {
    fn default() -> Self {
        Self { parts: vec![Part::default()], seed: *SEED }
    }
}

impl<V: Copy + Default> Part<V> {
    fn home(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.slots.len() as u128) >> 64) as usize
    }

    fn after(&self, slot: usize) -> usize {
        if slot + 1 == self.slots.len() { 0 } else { slot + 1 }
    }

    /// The slot that has `address`, or else the empty one in which it belongs.
    #[inline]
    fn find(&self, hash: u64, address: u64) -> usize {
        let mut slot = self.home(hash);
        while self.slots[slot].0 != address && self.slots[slot].0 != 0 {
            slot = self.after(slot);
        }
        slot
    }

    #[cold]
    fn resize(&mut self, seed: u64) {
        let slots = vec![(0, V::default()); 8 + self.len * 25 / 16].into();
        let old = std::mem::replace(&mut self.slots, slots);
        for &entry in old.iter().filter(|entry| entry.0 != 0) {
            let slot = self.find(mix(seed, entry.0), entry.0);
            self.slots[slot] = entry;
        }
        give_back(old.into_vec());
    }
}

/// Frees a table, and its pages too. glibc would keep them, in holes that are too small for the next table.
fn give_back<T: Copy>(mut table: Vec<T>) {
    let Range { start, end } = table.as_mut_ptr_range();
    let first = start.cast::<u8>().map_addr(|address| address.next_multiple_of(LARGEST_PAGE));
    let len = end.addr().saturating_sub(first.addr()) / LARGEST_PAGE * LARGEST_PAGE;
    if len > 0 {
        // SAFETY: the pages lie inside the table, which is not read again.
        unsafe { libc::madvise(first.cast(), len, libc::MADV_DONTNEED) };
    }
}

impl<V: Copy + Default> Blocks<V> {
    fn part_of(&self, hash: u64) -> usize {
        hash as usize & (self.parts.len() - 1)
    }

    /// Returns the block that was at that address, which must not be 0.
    #[inline]
    pub fn insert(&mut self, address: u64, value: V) -> Option<V> {
        if self.parts.len() == 1 && self.parts[0].len >= SPLIT_AT {
            self.split();
        }
        let hash = mix(self.seed, address);
        let part = self.part_of(hash);
        let part = &mut self.parts[part];
        if part.len * 5 >= part.slots.len() * 4 {
            part.resize(self.seed);
        }
        let slot = part.find(hash, address);
        let (old_address, old) = std::mem::replace(&mut part.slots[slot], (address, value));
        part.len += usize::from(old_address == 0);
        (old_address != 0).then_some(old)
    }

    #[cold]
    fn split(&mut self) {
        let whole = std::mem::replace(&mut self.parts, vec![Part::default(); PARTS]).remove(0);
        // They come in the order of their hashes, and would pile up at the start of a part that is still growing.
        for part in &mut self.parts {
            part.slots = vec![(0, V::default()); 2 * SPLIT_AT / PARTS].into();
        }
        for (address, value) in whole.slots.into_iter().filter(|entry| entry.0 != 0) {
            self.insert(address, value);
        }
    }

    #[inline]
    pub fn remove(&mut self, address: u64) -> Option<V> {
        let (part, mut hole) = self.locate(address)?;
        let part = &mut self.parts[part];
        let value = part.slots[hole].1;
        let mut next = part.after(hole);
        // Whatever had to pass this slot moves back, so nothing marks that it was used.
        while part.slots[next].0 != 0 {
            let home = part.home(mix(self.seed, part.slots[next].0));
            let stays = if hole < next { hole < home && home <= next } else { hole < home || home <= next };
            if !stays {
                part.slots[hole] = part.slots[next];
                hole = next;
            }
            next = part.after(next);
        }
        part.slots[hole].0 = 0;
        part.len -= 1;
        if part.slots.len() > 256 && part.len * 3 < part.slots.len() {
            part.resize(self.seed);
        }
        Some(value)
    }

    /// Starts to fetch what a change at this address will need.
    #[inline]
    pub fn prefetch(&self, address: u64) {
        // A table that has not been split is in the cache.
        if self.parts.len() > 1 {
            let hash = mix(self.seed, address);
            let part = &self.parts[self.part_of(hash)];
            let home = part.slots.as_ptr().wrapping_add(part.home(hash));
            // Most searches and removals go on into the next cache line.
            [0, 64].into_iter().for_each(|bytes| prefetch(home.wrapping_byte_add(bytes)));
        }
    }

    pub fn contains(&self, address: u64) -> bool {
        self.locate(address).is_some()
    }

    #[inline]
    fn locate(&self, address: u64) -> Option<(usize, usize)> {
        let hash = mix(self.seed, address);
        let index = self.part_of(hash);
        let part = Some(&self.parts[index]).filter(|part| part.len != 0)?;
        Some((index, part.find(hash, address))).filter(|&(_, slot)| part.slots[slot].0 != 0)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(u64, V)> {
        self.parts.iter().flat_map(|part| &part.slots).filter(|entry| entry.0 != 0)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        let slots = self.parts.iter_mut().flat_map(|part| &mut part.slots);
        slots.filter(|entry| entry.0 != 0).map(|(_, value)| value)
    }

    pub fn len(&self) -> usize {
        self.parts.iter().map(|part| part.len).sum()
    }

    /// The bytes that it takes.
    pub fn weight(&self) -> usize {
        self.parts.iter().map(|part| size_of_val(&*part.slots)).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn agrees_with_a_hash_map_as_it_grows_splits_and_shrinks() {
        let mut blocks = Blocks { seed: 1, ..Blocks::default() };
        let mut model = HashMap::new();
        for step in 0..1_200_000u64 {
            let random = mix(7, step);
            let growing = step < 400_000;
            let address = 16 + 16 * ((random >> 8) % 150_000);
            if random % 16 < if growing { 12 } else { 1 } {
                assert_eq!(blocks.insert(address, [step; 2]), model.insert(address, [step; 2]));
            } else {
                assert_eq!(blocks.remove(address), model.remove(&address));
            }
            if step == 400_000 {
                assert!(blocks.parts.len() == PARTS && blocks.weight() <= 44 * model.len());
            }
        }
        assert_eq!(blocks.iter().copied().collect::<HashMap<_, _>>(), model);
        assert!(blocks.len() == model.len() && blocks.weight() <= 256 * 24 * PARTS);
    }
}
