//! Counting each tree's running images, so that its probes and perf events go when nothing needs them.

use hashbrown::HashMap;

use crate::{
    ImageId, TreeId,
    effect::{Effects, Need},
};

#[derive(Default)]
pub struct Tree {
    /// How many running images it has.
    size: usize,
    /// Whether each of its processes needs perf events, its own or inherited, to be in the scope of its probes.
    pub needs_events: bool,
    /// The user who asked for it, unless that was root.
    pub requester: Option<u32>,
}

#[derive(Default)]
pub struct Trees {
    trees: HashMap<TreeId, Tree>,
    /// How many running images have each [`Identity::events_of`](crate::process::Identity::events_of).
    event_users: HashMap<ImageId, usize>,
}

impl Trees {
    pub fn contains(&self, tree: TreeId) -> bool {
        self.trees.contains_key(&tree)
    }

    /// Adds it if need be.
    pub fn entry(&mut self, tree: TreeId) -> &mut Tree {
        self.trees.entry(tree).or_default()
    }

    pub fn remove(&mut self, tree: TreeId) {
        self.trees.remove(&tree);
    }

    pub fn size(&self, tree: TreeId) -> usize {
        self.trees.get(&tree).map_or(0, |tree| tree.size)
    }

    pub fn join(&mut self, tree: TreeId, events_of: Option<ImageId>) {
        self.entry(tree).size += 1;
        if let Some(image) = events_of {
            *self.event_users.entry(image).or_default() += 1;
        }
    }

    pub fn leave(&mut self, tree: TreeId, events_of: Option<ImageId>, effects: &mut Effects) {
        if let Some(image) = events_of {
            match self.event_users.remove(&image).unwrap_or(1) - 1 {
                0 => effects.need(tree, Need::CloseEvents(image)),
                left => _ = self.event_users.insert(image, left),
            }
        }
        if let Some(state) = self.trees.get_mut(&tree) {
            state.size = state.size.saturating_sub(1);
            if state.size == 0 {
                effects.need(tree, Need::Release);
            }
        }
    }
}
