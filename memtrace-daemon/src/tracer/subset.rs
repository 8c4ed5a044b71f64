//! Leaving out of a capture what its reader has no use for, before any stack is named.

use hashbrown::HashSet;
use memtrace_core::{
    TreeId,
    process::{Capture, End, Folded},
};

#[derive(Clone, Copy)]
pub enum Subset {
    All,
    Running,
    /// What is or was in a tree, with any tree that has been split off it.
    Tree(TreeId),
}

impl Subset {
    pub(super) fn narrow(self, capture: &mut Capture) {
        match self {
            Self::All => return,
            Self::Running => capture.images.retain(|image| image.end.is_none()),
            Self::Tree(tree) => {
                capture.images.sort_by_key(|image| (image.identity.started, image.identity.id));
                let mut family = HashSet::new();
                capture.images.retain(|image| {
                    let it = &image.identity;
                    let is_child = it.parent.is_some_and(|parent| family.contains(&parent));
                    // A launcher that was followed already has an image of its own, from before the command.
                    let is_launcher =
                        family.is_empty() && it.forked && matches!(image.end, Some((End::Exec, _)));
                    (is_child || it.tree == tree) && family.insert(it.id) && !is_launcher
                });
            }
        }
        capture.folded = Folded::default();
    }
}
