//! Moving running processes from one tree to another, and changing how their heaps are traced.

use hashbrown::HashSet;
use memtrace_core::{HeapMode, TreeId, engine::Member, file::Part, heap_mode, process::Gap};

use super::{Membership, Probing, adopt, probing::take_off, tree::Tree};
use crate::{
    engine::Wait,
    linux::{clock, process, worker::Stopped},
    probe::MAX_PASSES,
};

/// Gives running processes the id, the heap's mode and the probes of `tree`. Each method says how many it has changed.
pub struct Reassignment<'a> {
    pub members: &'a Membership,
    pub probing: &'a mut Probing,
    pub tree: &'a mut Tree,
}

impl Reassignment<'_> {
    /// Changes the tree's own mode. Its processes get the gap `why`.
    pub fn set_heap(mut self, heap: HeapMode, why: Option<Gap>) -> Result<u32, Stopped> {
        let id = self.tree.id;
        self.tree.heap = heap;
        let changed = self.assign(Wait::Tree(id), why, |members| members.pids(id))?;
        self.tree.budget.restart(self.members.maps.spent(id.0).unwrap_or_default());
        if !heap.is_on() {
            take_off(self.members, self.tree, |probed| probed.scope.set.part == Part::Heap)?;
        }
        Ok(changed)
    }

    /// Takes `pid` and its descendants from the tree `from`.
    pub fn take_subtree(mut self, from: TreeId, pid: u32) -> Result<u32, Stopped> {
        let sources = [from, self.tree.id];
        let requester = self.tree.requester;
        self.assign(Wait::AllTrees, None, |members| {
            let may_move = |&child: &u32| {
                members.tree_of(child).is_some_and(|tree| sources.contains(&tree))
                    && requester.is_none_or(|user| process::owner(child) == Some(user))
            };
            let mut children = process::children();
            let mut subtree = vec![pid];
            let mut next = 0;
            while let Some(parent) = subtree.get(next) {
                subtree.extend(children.remove(parent).into_iter().flatten().filter(may_move));
                next += 1;
            }
            Ok(subtree)
        })
    }

    /// Takes all the processes of the tree `from`.
    pub fn take_all(mut self, from: TreeId) -> Result<u32, Stopped> {
        self.assign(Wait::AllTrees, None, |members| members.pids(from))
    }

    pub fn take_process(mut self, pid: u32) -> Result<u32, Stopped> {
        self.assign(Wait::AllTrees, None, |_| Ok(vec![pid]))
    }

    /// The processes in `list` can fork meanwhile, so it is read again until it has no new ones. `wait` must cover
    /// the trees that they are in.
    fn assign(
        &mut self,
        wait: Wait,
        why: Option<Gap>,
        list: impl Fn(&Membership) -> Result<Vec<u32>, Stopped>,
    ) -> Result<u32, Stopped> {
        let Membership { maps, engine, .. } = self.members;
        let tree = self.tree.id;
        let heap = self.tree.heap;
        let code = heap_mode::encode(heap);
        let began = clock::now();
        let mut count = 0;
        let mut arrivals = HashSet::new();
        // Or the records that are parked by now would be booked in the new mode.
        engine.call(wait, |_| ())?;
        for _ in 0..MAX_PASSES {
            let differs =
                |&pid: &u32| maps.process(pid).is_some_and(|it| (it.tree, it.heap) != (tree.0, code));
            let mut pids: HashSet<u32> = list(self.members)?.into_iter().filter(differs).collect();
            if pids.is_empty() {
                break;
            }
            if heap.is_on() {
                let pids = pids.clone();
                engine.call(Wait::Nothing, move |engine| engine.restart_heaps(&pids))?;
            }
            pids.retain(|&pid| maps.reassign(pid, tree.0, code).is_ok());
            count += pids.len() as u32;
            for (pid, image) in
                engine.call(Wait::Nothing, move |engine| engine.reassign(&pids, tree, heap))?
            {
                arrivals.insert(pid);
                adopt::attach(self.members, self.tree, pid, image);
            }
        }
        self.probe_children(&arrivals, began);
        self.probing.probe_all(self.members, self.tree)?;
        let attached = clock::now();
        engine.call(wait, move |engine| engine.finish_attach(tree, attached, why.as_ref()))?;
        Ok(count)
    }

    /// A child that was forked after its parent had `moved`, and before that had the tree's probes, has not inherited them.
    fn probe_children(&mut self, parents: &HashSet<u32>, moved: u64) {
        if parents.is_empty() || !self.tree.needs_events() {
            return;
        }
        let id = self.tree.id;
        let meanwhile = moved..clock::now();
        let wanted = |it: &Member| {
            !parents.contains(&it.pid)
                && parents.contains(&it.parent_pid)
                && self.members.maps.process(it.pid).is_some_and(|process| meanwhile.contains(&process.since))
        };
        // It only fails if the engine has stopped.
        let _ = self.members.visit_all(id, wanted, |child| {
            let added = self.tree.add_process(child.pid, None);
            let gap =
                added.map_or_else(|error| Gap::ProbesRefused(error.to_string()), |()| Gap::AttachedLate);
            self.members.add_gap(child.pid, child.image, gap);
            Ok(())
        });
    }
}
