//! The ids by which one image's records name its stacks.
//!
//! There can be a million. In a list with an index they take two thirds of what a map would, and less while they grow.

use std::hash::BuildHasher;

use hashbrown::DefaultHashBuilder;

use super::StackRef;
use crate::index::Index;

struct Definition {
    id: u64,
    stack: StackRef,
    /// When it was last sent.
    time: u64,
}

#[derive(Default)]
pub struct StackIds {
    definitions: Vec<Definition>,
    index: Index,
    hasher: DefaultHashBuilder,
}

impl StackIds {
    #[inline]
    fn place(&self, id: u64) -> Option<usize> {
        let is_it = |place: u32| self.definitions[place as usize].id == id;
        self.index.find(self.hasher.hash_one(id), is_it).map(|place| place as usize)
    }

    #[inline]
    pub fn get(&self, id: u64) -> Option<&StackRef> {
        self.place(id).map(|place| &self.definitions[place].stack)
    }

    /// Says that `id` is soon to be defined or looked up.
    #[inline]
    pub fn prefetch(&self, id: u64) {
        self.index.prefetch(self.hasher.hash_one(id));
    }

    /// From `time` on, `id` names `stack`.
    pub fn define(&mut self, id: u64, stack: StackRef, time: u64) {
        let definition = Definition { id, stack, time };
        if let Some(place) = self.place(id) {
            self.definitions[place] = definition;
            return;
        }
        let place = self.definitions.len() as u32;
        self.definitions.push(definition);
        if self.index.has_room_for(place) {
            self.index.insert(self.hasher.hash_one(id), place);
        } else {
            self.rebuild_index();
        }
    }

    #[cold]
    fn rebuild_index(&mut self) {
        let hashes = self.definitions.iter().map(|definition| self.hasher.hash_one(definition.id));
        self.index = Index::new(self.definitions.len(), hashes.zip(0..));
    }

    pub fn stacks(&self) -> impl Iterator<Item = &StackRef> {
        self.definitions.iter().map(|definition| &definition.stack)
    }

    /// Drops the ids that were last sent before `time`.
    pub fn forget_before(&mut self, time: u64) {
        self.definitions.retain(|definition| definition.time >= time);
        self.definitions.shrink_to_fit();
        self.rebuild_index();
    }

    /// About how much memory they take, without their stacks.
    pub fn weight(&self) -> usize {
        size_of_val(&*self.definitions) + self.index.weight()
    }
}
