//! The ids by which one image's records name its stacks.
//!
//! There can be a million. In a list with an index they take two thirds of what a map would, and less while they grow.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::StackRef;

struct Definition {
    id: u64,
    stack: StackRef,
    /// When it was last sent.
    time: u64,
}

#[derive(Default)]
pub struct StackIds {
    definitions: Vec<Definition>,
    index: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl StackIds {
    #[inline]
    fn place(&self, id: u64) -> Option<usize> {
        let is_it = |&place: &u32| self.definitions[place as usize].id == id;
        self.index.find(self.hasher.hash_one(id), is_it).map(|&place| place as usize)
    }

    #[inline]
    pub fn get(&self, id: u64) -> Option<&StackRef> {
        self.place(id).map(|place| &self.definitions[place].stack)
    }

    /// From `time` on, `id` names `stack`.
    pub fn define(&mut self, id: u64, stack: StackRef, time: u64) {
        let definition = Definition { id, stack, time };
        if let Some(place) = self.place(id) {
            self.definitions[place] = definition;
            return;
        }
        if self.index.len() == self.index.capacity() {
            self.rebuild_index(2 * self.definitions.len() + 1);
        }
        self.definitions.push(definition);
        self.add_to_index(self.definitions.len() - 1);
    }

    /// Reading the list in order is much quicker than letting the index grow by itself.
    fn rebuild_index(&mut self, capacity: usize) {
        self.index = HashTable::with_capacity(capacity);
        (0..self.definitions.len()).for_each(|place| self.add_to_index(place));
    }

    fn add_to_index(&mut self, place: usize) {
        let hash = |&place: &u32| self.hasher.hash_one(self.definitions[place as usize].id);
        self.index.insert_unique(hash(&(place as u32)), place as u32, hash);
    }

    pub fn stacks(&self) -> impl Iterator<Item = &StackRef> {
        self.definitions.iter().map(|definition| &definition.stack)
    }

    /// Drops the ids that were last sent before `time`.
    pub fn forget_before(&mut self, time: u64) {
        self.definitions.retain(|definition| definition.time >= time);
        self.definitions.shrink_to_fit();
        self.rebuild_index(self.definitions.len());
    }

    /// About how much memory they take, without their stacks.
    pub fn weight(&self) -> usize {
        size_of_val(&*self.definitions) + self.index.allocation_size()
    }
}
