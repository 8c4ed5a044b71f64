//! Finding the entries of a list by their hashes.
//!
//! With a million stacks, most of the engine's time goes on misses in the processor's cache. A general hash table takes
//! two for each search, and can't be asked to fetch ahead. This one takes one, and can.

/// How many entries' slots are fetched together while an index is made.
const BATCH: usize = 32;

/// Open addressing with linear probing. Nothing is ever removed: it is made anew.
#[derive(Default)]
pub struct Index {
    /// A power of two of them. Each is 0, or has a place plus one in the bits of [`Self::mask`] and a hash in the others.
    slots: Box<[u32]>,
}

impl Index {
    /// Of `entries`, each a hash and a place, with room for all places below `places` at least.
    pub fn new(places: usize, entries: impl Iterator<Item = (u64, u32)>) -> Self {
        let len = (4 * places.div_ceil(3)).next_power_of_two().max(4);
        let mut index = Self { slots: vec![0; len].into() };
        let mut entries = entries.peekable();
        let mut batch = Vec::new();
        while entries.peek().is_some() {
            batch.extend(entries.by_ref().take(BATCH));
            batch.iter().for_each(|&(hash, _)| index.prefetch(hash));
            batch.drain(..).for_each(|(hash, place)| index.insert(hash, place));
        }
        index
    }

    #[inline]
    fn mask(&self) -> usize {
        self.slots.len().wrapping_sub(1)
    }

    #[inline]
    fn home(&self, hash: u64) -> usize {
        ((u128::from(hash.wrapping_mul(0x9e37_79b9_7f4a_7c15)) * self.slots.len() as u128) >> 64) as usize
    }

    /// The place of the entry that has this hash and `is_it`.
    #[inline]
    pub fn find(&self, hash: u64, is_it: impl Fn(u32) -> bool) -> Option<u32> {
        let mask = self.mask();
        let mut slot = self.home(hash);
        loop {
            let found = *self.slots.get(slot)?;
            let place = (found & mask as u32).checked_sub(1)?;
            if (found ^ hash as u32) & !mask as u32 == 0 && is_it(place) {
                return Some(place);
            }
            slot = (slot + 1) & mask;
        }
    }

    /// If not, it has to be made anew for that place.
    #[inline]
    pub fn has_room_for(&self, place: u32) -> bool {
        (place as usize) < self.slots.len() / 4 * 3
    }

    /// It must have room for the place, and not have that yet.
    #[inline]
    pub fn insert(&mut self, hash: u64, place: u32) {
        let mask = self.mask();
        let mut slot = self.home(hash);
        while self.slots[slot] != 0 {
            slot = (slot + 1) & mask;
        }
        self.slots[slot] = (hash as u32 & !mask as u32) | (place + 1);
    }

    /// Starts to fetch what a search for this hash will need.
    #[inline]
    pub fn prefetch(&self, hash: u64) {
        prefetch(self.slots.as_ptr().wrapping_add(self.home(hash)));
    }

    /// The bytes that it takes.
    pub fn weight(&self) -> usize {
        size_of_val(&*self.slots)
    }
}

/// Starts to fetch a line into the processor's cache.
#[inline]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: any address will do, and every such processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0)
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the same.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
    };
}

#[cfg(test)]
mod tests {
    use memtrace_common::hash::{SEED, mix};

    use super::*;

    #[test]
    fn finds_each_entry_as_it_grows_although_hashes_collide() {
        let hash = |place: u32| mix(SEED, (place / 3).into());
        let mut index = Index::default();
        for place in 0..5000 {
            assert_eq!(index.find(hash(place), |found| found == place), None);
            if !index.has_room_for(place) {
                index = Index::new(place as usize + 1, (0..place).map(|place| (hash(place), place)));
            }
            index.insert(hash(place), place);
            let earlier = place * 2 / 3;
            assert_eq!(index.find(hash(earlier), |found| found == earlier), Some(earlier));
        }
        assert_eq!(index.weight(), 4 * 8192);
    }
}
