//! The memory that cuMemCreate makes, which lives until it has no reference and no mapping left.
//!
//! The driver may give a handle's number to other memory once the last reference is gone, while a mapping still keeps the
//! first alive. So the books know each piece by a key of our own.

use std::{collections::BTreeMap, ops::Range};

use hashbrown::HashMap;

/// No address is this high.
const FIRST_KEY: u64 = 1 << 63;

/// About what one entry of any of the tables takes.
const ENTRY_WEIGHT: usize = 64;

struct Handle {
    key: u64,
    references: u64,
}

struct Mapping {
    key: u64,
    end: u64,
}

#[derive(Default)]
pub struct Handles {
    /// By the driver's number.
    handles: HashMap<u64, Handle>,
    /// By their first address.
    mappings: BTreeMap<u64, Mapping>,
    /// By key: how many of those two there are.
    users: HashMap<u64, u64>,
    /// Where memory that is older than the trace has been unmapped: each start, and its end.
    vacated: BTreeMap<u64, u64>,
    created: u64,
    /// The keys that have lost their last user.
    dead: Vec<u64>,
}

impl Handles {
    fn leave(&mut self, key: u64) {
        let Some(users) = self.users.get_mut(&key) else { return };
        *users -= 1;
        if *users == 0 {
            self.users.remove(&key);
            self.dead.push(key);
        }
    }

    fn open(&mut self, handle: u64, key: u64) {
        *self.users.entry(key).or_default() += 1;
        // One that has this number still is one whose release was lost.
        if let Some(old) = self.handles.insert(handle, Handle { key, references: 1 }) {
            self.leave(old.key);
        }
    }

    /// Returns the key of the new memory.
    pub fn create(&mut self, handle: u64) -> u64 {
        let key = FIRST_KEY + self.created;
        self.created += 1;
        self.open(handle, key);
        key
    }

    /// Adds a reference to whatever is mapped at `address`.
    pub fn retain(&mut self, handle: u64, address: u64) {
        let before = self.mappings.range(..=address).next_back();
        let Some(key) = before.filter(|(_, it)| address < it.end).map(|(_, it)| it.key) else { return };
        match self.handles.get_mut(&handle).filter(|it| it.key == key) {
            Some(known) => known.references += 1,
            None => self.open(handle, key),
        }
    }

    /// A handle that is not known is older than the trace, or stands for another process's memory.
    pub fn release(&mut self, handle: u64) {
        let Some(known) = self.handles.get_mut(&handle) else { return };
        known.references -= 1;
        if known.references == 0 {
            let key = known.key;
            self.handles.remove(&handle);
            self.leave(key);
        }
    }

    pub fn map(&mut self, handle: u64, address: u64, size: u64) {
        // The driver maps nothing over a mapping, so any that is here has had its end lost.
        self.remove_mappings(address, size.max(1));
        if let Some(&Handle { key, .. }) = self.handles.get(&handle) {
            *self.users.entry(key).or_default() += 1;
            self.mappings.insert(address, Mapping { key, end: address.saturating_add(size) });
        }
    }

    /// One call can take several mappings, but the driver refuses to take a part of one.
    pub fn unmap(&mut self, address: u64, size: u64) {
        let before = self.mappings.len();
        self.remove_mappings(address, size);
        if self.mappings.len() == before {
            self.vacated.insert(address, address.saturating_add(size));
        }
    }

    /// Whether memory that is older than the trace has been mapped at this address.
    pub fn was_in_use(&self, address: u64) -> bool {
        self.vacated.range(..=address).next_back().is_some_and(|(_, &end)| address < end)
    }

    fn remove_mappings(&mut self, address: u64, size: u64) {
        let end = address.saturating_add(size);
        let gone = Vec::from_iter(self.mappings.extract_if(address..end, |_, it| it.end <= end));
        gone.into_iter().for_each(|(_, mapping)| self.leave(mapping.key));
    }

    /// The keys of the memory that has gone back since the last call.
    pub fn take_dead(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.dead)
    }

    /// The addresses at which each key is mapped.
    pub fn ranges(&self) -> HashMap<u64, Vec<Range<u64>>> {
        let mut ranges = HashMap::<_, Vec<_>>::new();
        for (&start, mapping) in &self.mappings {
            ranges.entry(mapping.key).or_default().push(start..mapping.end);
        }
        ranges
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        (self.handles.len() + self.mappings.len() + self.users.len() + self.vacated.len()) * ENTRY_WEIGHT
    }
}
