//! All the followed trees, and a list of them that other threads can read while the follower is busy.

use std::{
    ops::{Deref, DerefMut},
    sync::{Arc, Mutex, PoisonError},
};

use memtrace_core::{HeapMode, TreeId};

use super::tree::Tree;

/// What a status shows of a tree.
#[derive(Clone, Copy)]
pub struct ListedTree {
    pub id: TreeId,
    /// `None` for the processes that a selector chooses.
    pub root_pid: Option<u32>,
    pub heap: HeapMode,
    pub requester: Option<u32>,
    pub overhead_percent: Option<f64>,
    pub deadline: Option<u64>,
}

/// The trees as they were after the follower's last piece of work.
#[derive(Clone, Default)]
pub struct TreeList(Arc<Mutex<Vec<ListedTree>>>);

impl TreeList {
    pub fn get(&self) -> Vec<ListedTree> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// Oldest first. An index holds until a tree is removed.
pub struct Trees {
    trees: Vec<Tree>,
    list: TreeList,
}

impl Trees {
    pub fn new(list: TreeList) -> Self {
        Self { trees: Vec::new(), list }
    }

    /// Returns its index.
    pub fn add(&mut self, tree: Tree) -> usize {
        self.trees.push(tree);
        self.trees.len() - 1
    }

    /// The trees that were split off it get its parent.
    pub fn remove(&mut self, index: usize) -> Tree {
        let removed = self.trees.remove(index);
        self.iter_mut()
            .filter(|tree| tree.parent == Some(removed.id))
            .for_each(|tree| tree.parent = removed.parent);
        removed
    }

    pub fn remove_all(&mut self) -> Vec<Tree> {
        std::mem::take(&mut self.trees)
    }

    pub fn index_of(&self, id: TreeId) -> Option<usize> {
        self.iter().position(|tree| tree.id == id)
    }

    pub fn parent_of(&self, index: usize) -> Option<usize> {
        self.index_of(self[index].parent?)
    }

    /// The mode of the nearest tree, from `index` outwards, that is not `user`'s. The user can't go below it.
    pub fn least_heap(&self, index: usize, user: u32) -> HeapMode {
        let mut outwards =
            std::iter::successors(Some(index), |&index| self.parent_of(index)).map(|index| &self[index]);
        outwards.find(|tree| tree.requester != Some(user)).map_or(HeapMode::Off, |tree| tree.heap)
    }

    /// Brings the [`TreeList`] up to date.
    pub fn publish(&self) {
        let listed = self.iter().map(|tree| ListedTree {
            id: tree.id,
            root_pid: tree.root_pid(),
            heap: tree.heap,
            requester: tree.requester,
            overhead_percent: tree.budget.percent,
            deadline: tree.deadline.map(|deadline| deadline.time),
        });
        *self.list.0.lock().unwrap_or_else(PoisonError::into_inner) = listed.collect();
    }
}

impl Deref for Trees {
    type Target = [Tree];

    fn deref(&self) -> &[Tree] {
        &self.trees
    }
}

impl DerefMut for Trees {
    fn deref_mut(&mut self) -> &mut [Tree] {
        &mut self.trees
    }
}
