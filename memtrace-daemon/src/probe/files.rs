//! Putting probes on the files that a tree's processes map, and taking them off.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
};

use super::{
    Follower,
    inspect::{self, Finding, inspect},
    set::ProbeSet,
    tree::{Reach, Root, Scope, close_all, each_once},
};
use crate::{
    clock,
    process::{MappedFile, Part, Probing, running},
    worker::Stopped,
};

/// Each inherited scope makes every fork in its tree slower.
const MAX_SCOPES: usize = 32;

fn preempts(file: &MappedFile) -> bool {
    *file.preempts.get_or_init(|| file.contents().is_some_and(inspect::preempts))
}

impl Follower {
    /// For a tree that has no members yet.
    pub(super) fn probe_expected(&mut self, index: usize) -> io::Result<()> {
        let mapped = self.trees[index].root_pid().map(running::executable_mappings).unwrap_or_default();
        let mapped = self.engine.call(|engine| engine.adopt_files(mapped.into_iter().map(|it| it.source)));
        let preempting = mapped.map_err(io::Error::other)?.into_iter().filter(|file| preempts(file));
        self.trees[index].expected.extend(preempting);
        for file in self.trees[index].expected.clone() {
            for part in Part::traced(self.trees[index].heap.is_on()) {
                if let Some(scope) = self.new_scope(index, &file, part)? {
                    self.trees[index].add_scope(scope, 0);
                }
            }
        }
        self.note_scopes(index);
        Ok(())
    }

    /// Probes the allocators in a file, if it has any, in the whole tree: others are likely to map it too.
    pub(super) fn probe_file(&mut self, index: usize, file: &Arc<MappedFile>) -> Result<(), Stopped> {
        let id = self.trees[index].id;
        if self.trees[index].heap.is_on() && preempts(file) && !self.needs_safe_returns(index) {
            self.trees[index].expected.push(file.clone());
            self.drop_scopes(index, |scope| scope.part == Part::Heap);
            return self.probe_all(index);
        }
        for part in Part::traced(self.trees[index].heap.is_on()) {
            let scope = self.new_scope(index, file, part).and_then(|scope| {
                let Some(mut scope) = scope else { return Ok(None) };
                let members =
                    || self.members(id).unwrap_or_default().into_iter().filter(|&it| self.is_member(it, id));
                each_once(|| members().collect(), |pid| scope.add(pid, None))?;
                Ok(Some(scope))
            });
            match scope {
                Ok(Some(scope)) => {
                    self.trees[index].add_scope(scope, clock::now());
                    self.note_scopes(index);
                }
                Ok(None) => {}
                Err(error) => file.note_failure(part, id, format!("its probes could not be set: {error}")),
            }
        }
        Ok(())
    }

    fn needs_safe_returns(&self, index: usize) -> bool {
        self.prober.as_ref().is_some_and(|prober| prober.by_ret)
            || self.trees[index].expected.iter().any(|it| preempts(it))
    }

    /// `None` if the tree needs no new probes for this. The file is then marked with the reason.
    fn new_scope(&mut self, index: usize, file: &Arc<MappedFile>, part: Part) -> io::Result<Option<Scope>> {
        let by_ret = match part {
            Part::Heap => self.needs_safe_returns(index),
            Part::Devices => self.prober.as_ref().is_some_and(|prober| prober.by_ret),
        };
        let tree = &mut self.trees[index];
        // A file that has been touched has a new stamp, and the probes that it had.
        if !file.awaits_probes(part, tree.id) || tree.covers(file, part) {
            return Ok(None);
        }
        if self.must_wait_for_writer(self.trees[index].id, file) {
            return Ok(None);
        }
        let (Some(set), tree) = (self.probes_for(file, part, by_ret)?, &self.trees[index]) else {
            return Ok(None);
        };
        if tree.scopes.len() >= MAX_SCOPES && !matches!(tree.reach, Reach::Everywhere) {
            return Err(io::Error::other(format!("the tree has {MAX_SCOPES} other allocators")));
        }
        Scope::new(tree, set, file.clone(), part).map(Some)
    }

    /// The probes on a part of a file: those of another tree, or new ones.
    fn probes_for(&self, file: &MappedFile, part: Part, by_ret: bool) -> io::Result<Option<Arc<ProbeSet>>> {
        let Some(prober) = &self.prober else { return Ok(None) };
        if let Some(scope) = self
            .trees
            .iter()
            .flat_map(|tree| &tree.scopes)
            .find(|scope| scope.is_on(file, part) && scope.set.by_ret == by_ret)
        {
            file.note_probing(part, None);
            return Ok(Some(scope.set.clone()));
        }
        let contents = file.contents();
        if contents.is_none() && matches!(*file.probing(part), Probing::Possible(_)) {
            // It has been overwritten, and what we knew of it stands for the processes that had it.
            return Ok(None);
        }
        let Finding { sites, refusal, torch_without_trace } =
            contents.map(|contents| inspect(contents, part, by_ret)).unwrap_or_default();
        file.torch_without_trace.fetch_or(torch_without_trace, Ordering::Relaxed);
        let no_probes = refusal.map(Probing::Impossible).or(sites.is_empty().then_some(Probing::Needless));
        let contents = contents.filter(|_| no_probes.is_none());
        file.note_probing(part, no_probes);
        contents.map(|contents| Ok(Arc::new(ProbeSet::new(prober, contents, &sites, by_ret)?))).transpose()
    }

    pub(super) fn drop_scopes(&mut self, index: usize, unwanted: impl Fn(&Scope) -> bool) {
        close_all(self.trees[index].scopes.extract_if(.., |scope| unwanted(scope)));
        self.note_scopes(index);
    }

    /// A tree that never ends must let go of the files that its processes no longer use.
    pub(super) fn drop_idle_scopes(&mut self, index: usize) -> Result<(), Stopped> {
        let tree = &self.trees[index];
        if let (Root::Chosen(_), id, [_, ..]) = (&tree.root, tree.id, &tree.scopes[..]) {
            let mut used = self.engine.call(move |engine| engine.files_in(id))?;
            used.extend(tree.expected.iter().map(|file| (file.id, file.clone())));
            self.drop_scopes(index, |scope| !scope.files.iter().any(|file| used.contains_key(&file.id)));
            // A process that has mapped one of them meanwhile has not asked for probes.
            self.probe_all(index)?;
        }
        Ok(())
    }

    /// Probes whatever the tree's processes have mapped or are expected to.
    pub(super) fn probe_all(&mut self, index: usize) -> Result<(), Stopped> {
        let id = self.trees[index].id;
        let mapped = self.engine.call(move |engine| engine.files_in(id))?.into_values();
        self.trees[index]
            .expected
            .clone()
            .into_iter()
            .chain(mapped)
            .try_for_each(|file| self.probe_file(index, &file))
    }

    fn note_scopes(&self, index: usize) {
        let tree = &self.trees[index];
        let (id, scoped) = (tree.id, !tree.scopes.is_empty() && !matches!(tree.reach, Reach::Everywhere));
        self.engine.post(move |engine| engine.tree(id).scoped = scoped);
    }
}
