//! Moving running processes from one tree to another, and changing how their heaps are traced.

use hashbrown::HashSet;

use super::{
    Follower,
    tree::{MAX_PASSES, Reach},
};
use crate::{
    clock,
    engine::Member,
    process::{HeapMode, ImageId, Part, TreeId, gap::Gap, running},
    worker::Stopped,
};

impl Follower {
    /// Says how many processes that has changed.
    pub(super) fn set_heap(
        &mut self,
        index: usize,
        heap: HeapMode,
        why: Option<Gap>,
    ) -> Result<u32, Stopped> {
        let id = self.trees[index].id;
        self.trees[index].heap = heap;
        let changed = self.enlist(index, why, |follower| follower.kernel_members(id))?;
        self.trees[index].budget.restart(self.maps.spent(id.0).unwrap_or_default());
        if !heap.is_on() {
            self.drop_scopes(index, |scope| scope.part == Part::Heap)?;
        }
        Ok(changed)
    }

    /// Moves `pid` and its descendants from the tree `from` to the tree `to`.
    pub(super) fn split_off(&mut self, from: usize, to: usize, pid: u32) -> Result<u32, Stopped> {
        let sources = [self.trees[from].id, self.trees[to].id];
        let requester = self.trees[to].requester;
        self.enlist(to, None, |follower| {
            let mut children = running::children();
            let mut family = vec![pid];
            let mut next = 0;
            while let Some(parent) = family.get(next) {
                let may_move = |&child: &u32| {
                    sources.iter().any(|&tree| follower.is_member(child, tree))
                        && requester.is_none_or(|user| running::owner(child) == Some(user))
                };
                family.extend(children.remove(parent).into_iter().flatten().filter(may_move));
                next += 1;
            }
            Ok(family)
        })
    }

    /// Moves all the processes of `from` to the tree `to`.
    pub(super) fn take_back(&mut self, to: usize, from: TreeId) -> Result<u32, Stopped> {
        self.enlist(to, None, |follower| follower.kernel_members(from))
    }

    /// Takes a process out of a tree whose user has no right to it.
    pub(super) fn expel(&mut self, index: usize, pid: u32) -> Result<(), Stopped> {
        let tree = &self.trees[index];
        let Some(member) = self.maps.process(pid).filter(|member| member.tree == tree.id.0) else {
            return Ok(());
        };
        match tree.parent.and_then(|parent| self.index_of(parent)) {
            Some(parent) => drop(self.enlist(parent, None, |_| Ok(vec![pid]))?),
            None => {
                self.maps.unfollow(&[pid]);
                self.engine.call(move |engine| {
                    engine.stop_following([ImageId(member.image)].into(), Gap::Unfollowed)
                })?;
            }
        }
        Ok(())
    }

    /// A child that was forked after its parent had moved, and before that had the tree's probes, has not inherited them.
    fn probe_children(&mut self, index: usize, parents: &HashSet<u32>, moved: u64) {
        let tree = &self.trees[index];
        let until = clock::now();
        if parents.is_empty() || tree.scopes.is_empty() || matches!(tree.reach, Reach::Everywhere) {
            return;
        }
        let was_forked_meanwhile =
            |pid| self.maps.process(pid).is_some_and(|process| (moved..until).contains(&process.since));
        let wanted = |it: &Member| {
            !parents.contains(&it.pid) && parents.contains(&it.parent) && was_forked_meanwhile(it.pid)
        };
        let mut scopes = std::mem::take(&mut self.trees[index].scopes);
        let others = scopes.len() - 1;
        // It only fails if the engine has stopped.
        let _ = self.spread(self.trees[index].id, wanted, |child| {
            let added = scopes.iter_mut().try_for_each(|scope| scope.add(child.pid, None, others));
            self.note(
                child.pid,
                child.image,
                added.map_or_else(|error| Gap::ProbesRefused(error.to_string()), |()| Gap::AttachedLate),
            );
            Ok(())
        });
        self.trees[index].scopes = scopes;
    }

    /// Gives the tree, its mode and its probes to each process in a list that grows meanwhile.
    fn enlist(
        &mut self,
        index: usize,
        why: Option<Gap>,
        list: impl Fn(&Self) -> Result<Vec<u32>, Stopped>,
    ) -> Result<u32, Stopped> {
        let tree = self.trees[index].id;
        let heap = self.trees[index].heap;
        let mut count = 0;
        let began = clock::now();
        let mut arrivals = HashSet::new();
        for _ in 0..MAX_PASSES {
            let differs = |&pid: &u32| {
                self.maps.process(pid).is_some_and(|it| (it.tree, it.heap) != (tree.0, heap.code()))
            };
            let mut pids: HashSet<u32> = list(self)?.into_iter().filter(differs).collect();
            if pids.is_empty() {
                break;
            }
            if heap.is_on() {
                let pids = pids.clone();
                self.engine.call(move |engine| engine.restart_heaps(&pids))?;
            }
            pids.retain(|&pid| self.maps.reassign(pid, tree.0, heap.code()).is_ok());
            count += pids.len() as u32;
            let moved = self.engine.call(move |engine| engine.reassign(&pids, tree, heap))?;
            arrivals.extend(moved.iter().map(|&(pid, _)| pid));
            moved.into_iter().for_each(|(pid, image)| self.add_to_scopes(index, pid, image));
        }
        self.probe_children(index, &arrivals, began);
        self.probe_all(index)?;
        self.engine.call(move |engine| engine.catch_up(tree, why))?;
        Ok(count)
    }
}
