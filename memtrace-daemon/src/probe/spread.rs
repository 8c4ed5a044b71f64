//! Giving probes to the running processes of a tree, while they start others.

use std::io;

use hashbrown::HashMap;

use super::Follower;
use crate::{
    clock,
    engine::Member,
    process::{TreeId, gap::Gap},
};

/// Only a chain of processes that each start the next and end takes more than two or three.
const MAX_PASSES: usize = 32;

impl Follower {
    /// Calls `add` for each member that is `wanted`, and for each that comes from one of those, until all that are new
    /// must have inherited what `add` gives.
    pub(super) fn spread(
        &self,
        tree: TreeId,
        wanted: impl Fn(&Member) -> bool,
        mut add: impl FnMut(&Member) -> io::Result<()>,
    ) -> io::Result<()> {
        // By pid, the time from which its children inherit.
        let mut done = HashMap::new();
        let mut last_listing = 0;
        for pass in 0..=MAX_PASSES {
            let mut is_settled = true;
            let listed = std::mem::replace(&mut last_listing, clock::now());
            for member in self.engine.call(move |engine| engine.family(tree)).map_err(io::Error::other)? {
                let parent_done = done.get(&member.parent).copied();
                if done.contains_key(&member.pid) || (parent_done.is_none() && !wanted(&member)) {
                    continue;
                }
                let forked = self.maps.process(member.pid).filter(|it| it.tree == tree.0).map(|it| it.since);
                // One that has gone may have left a child. It was forked after the last pass had listed the tree.
                let has_inherited = parent_done.is_some_and(|done| done < forked.unwrap_or(listed));
                is_settled &= has_inherited;
                // A fork that was under way may not have inherited, so this is done for all.
                if forked.is_some() {
                    add(&member)?;
                }
                if pass == MAX_PASSES && !has_inherited {
                    self.note(member.pid, member.image, Gap::OutranProbes);
                }
                done.insert(member.pid, if has_inherited { 0 } else { clock::now() });
            }
            if is_settled {
                break;
            }
        }
        Ok(())
    }
}
