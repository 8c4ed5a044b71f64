//! Putting probes on the files that a tree's processes map, and taking them off.

use std::{fs::File, io, path::PathBuf, sync::Arc};

use super::{
    Follower,
    inspect::{self, allocators_in, preempts},
    set::ProbeSet,
    tree::{Reach, Scope, close_all},
};
use crate::{
    clock,
    engine::Expected,
    process::{
        Coverage, FileId, ImageId, MappedFile, Part, crowds_its_disk, open_regular,
        running::{self, Source},
    },
    worker::Stopped,
};

/// Each inherited scope makes every fork in its tree slower.
const MAX_SCOPES: usize = 32;

/// See [`Follower::probe_new_file`].
const PROBATION: u64 = clock::SECOND / 2;

fn open_all(paths: &[PathBuf]) -> Vec<Source> {
    paths.iter().filter_map(|path| Some(Source::File(path.clone(), open_regular(path)?))).collect()
}

impl Follower {
    /// For a tree that has no members yet: probes the host's libc, and the files at `paths`.
    pub(super) fn probe_expected(&mut self, index: usize, paths: &[PathBuf]) -> io::Result<()> {
        let id = self.trees[index].id;
        let common = open_all(&self.common_files);
        let own = open_all(paths);
        let (common, own) = self
            .engine
            .call(move |engine| {
                (engine.expect(id, common, Expected::Always), engine.expect(id, own, Expected::UntilFirstUse))
            })
            .map_err(io::Error::other)?;
        let mapped = self.trees[index].root_pid().map(running::executable_mappings).unwrap_or_default();
        self.trees[index].preempts = own.iter().any(|file| preempts(file))
            || mapped
                .iter()
                .any(|it| matches!(&it.source, Source::File(_, file) if inspect::imports_preemption(file)));
        for (file, is_needed) in common.iter().map(|it| (it, true)).chain(own.iter().map(|it| (it, false))) {
            for part in Part::traced(self.trees[index].heap.is_on()) {
                match self.probe_part(index, file, part) {
                    // If not even libc can be probed, there is no point in going on.
                    Err(error) if is_needed && error.raw_os_error().is_some() => return Err(error),
                    Err(error) => self.note_failure(index, file, part, &error),
                    Ok(()) => {}
                }
            }
        }
        Ok(())
    }

    /// Probes the libraries of the command's environment again, for a Python that starts after the last one has ended.
    pub(super) fn probe_libraries(&mut self, index: usize, image: ImageId) -> Result<(), Stopped> {
        let sources = open_all(&self.trees[index].libraries);
        if sources.is_empty() {
            return Ok(());
        }
        let files = self.engine.call(move |engine| engine.expect_for(image, sources))?;
        files.iter().try_for_each(|file| self.probe_file(index, file))
    }

    /// For a file that has just been mapped.
    ///
    /// Probes hold a file for a few tenths of a second after its last user. If it crowds its disk, that could be too long
    /// for a loop that runs and deletes such files, so it has to stay in use for a while first.
    pub(super) fn probe_new_file(&mut self, index: usize, file: Arc<MappedFile>) -> Result<(), Stopped> {
        let tree = &mut self.trees[index];
        let is_probed = tree.scopes.iter().any(|scope| scope.probed.0.shares_inode(&file));
        if is_probed || preempts(&file) || !file.descriptor().is_some_and(|it| crowds_its_disk(&it)) {
            return self.probe_file(index, &file);
        }
        inspect::inspect_now(&file, tree.heap.is_on());
        tree.postponed.entry(file.id).or_insert((file, clock::now() + PROBATION));
        Ok(())
    }

    pub(super) fn probe_postponed(&mut self, index: usize) -> Result<(), Stopped> {
        let due =
            Vec::from_iter(self.trees[index].postponed.extract_if(|_, (_, time)| *time <= clock::now()));
        due.iter().try_for_each(|(_, (file, _))| self.probe_file(index, file))
    }

    /// Probes the allocators in a file, if it has any, in the whole tree: others are likely to map it too.
    pub(super) fn probe_file(&mut self, index: usize, file: &Arc<MappedFile>) -> Result<(), Stopped> {
        if self.trees[index].heap.is_on() && preempts(file) && !self.needs_safe_returns(index, Part::Heap) {
            self.trees[index].preempts = true;
            self.drop_scopes(index, |scope| scope.part == Part::Heap)?;
            return self.probe_all(index);
        }
        for part in Part::traced(self.trees[index].heap.is_on()) {
            if let Err(error) = self.probe_part(index, file, part) {
                self.note_failure(index, file, part, &error);
            }
        }
        Ok(())
    }

    fn needs_safe_returns(&self, index: usize, part: Part) -> bool {
        self.prober.as_ref().is_some_and(|prober| prober.by_ret)
            || (part == Part::Heap && self.trees[index].preempts)
    }

    fn probe_part(&mut self, index: usize, file: &Arc<MappedFile>, part: Part) -> io::Result<()> {
        let id = self.trees[index].id;
        // A file that is closed has no users, and those of one that has been overwritten get a gap.
        let (Some(contents), Some(found)) = (file.contents(), allocators_in(file, part)) else {
            return Ok(());
        };
        if found.sites.is_empty() {
            return Ok(());
        }
        // A file that has been touched has a new stamp, and the probes that it had.
        if let Some(since) = self.trees[index].covers(file, part) {
            self.note_coverage(index, file, part, Coverage::Since(since));
            return Ok(());
        }
        if self.must_wait_for_writer(id, file) {
            return Ok(());
        }
        let tree = &self.trees[index];
        if tree.scopes.len() >= MAX_SCOPES && !matches!(tree.reach, Reach::Everywhere) {
            return Err(io::Error::other(format!("its tree has {MAX_SCOPES} other allocators in use")));
        }
        let Some(set) = self.probes_for(index, file, &contents, part)? else { return Ok(()) };
        let mut scope = Scope::new(tree, set, (file.clone(), contents), part)?;
        self.spread(id, |_| true, |member| scope.add(member.pid, None, tree.scopes.len()))?;
        scope.since = clock::now();
        self.note_coverage(index, file, part, Coverage::Since(scope.since));
        self.trees[index].scopes.push(scope);
        self.note_scopes(index);
        Ok(())
    }

    /// The probes on a part of a file: those of another tree, or new ones. `None` once the follower is closed.
    fn probes_for(
        &self,
        index: usize,
        file: &MappedFile,
        contents: &File,
        part: Part,
    ) -> io::Result<Option<Arc<ProbeSet>>> {
        let (Some(prober), Some(found)) = (&self.prober, allocators_in(file, part)) else { return Ok(None) };
        let by_ret = self.needs_safe_returns(index, part);
        let mut scopes = self.trees.iter().flat_map(|tree| &tree.scopes);
        if let Some(scope) = scopes.find(|scope| scope.is_on(file, part) && scope.set.by_ret == by_ret) {
            return Ok(Some(scope.set.clone()));
        }
        let safe = by_ret.then(|| inspect::inspect(contents, part, true));
        if let Some(why) = safe
            .as_ref()
            .and_then(|safe| safe.refusal.clone())
            .filter(|why| found.refusal.as_ref() != Some(why))
        {
            return Err(io::Error::other(why));
        }
        let sites = &safe.as_ref().unwrap_or(found).sites;
        let held = || self.trees[index].scopes.iter().map(|scope| scope.set.site_count()).sum();
        prober.check_room(sites.len(), held)?;
        Ok(Some(Arc::new(ProbeSet::new(prober, contents, sites, by_ret)?)))
    }

    fn note_failure(&self, index: usize, file: &Arc<MappedFile>, part: Part, error: &io::Error) {
        let why = match error.raw_os_error() {
            Some(_) => format!("its probes could not be set: {error}"),
            None => error.to_string(),
        };
        self.note_coverage(index, file, part, Coverage::Failed(why.into()));
    }

    fn note_coverage(&self, index: usize, file: &Arc<MappedFile>, part: Part, coverage: Coverage) {
        let id = self.trees[index].id;
        let file = file.clone();
        self.engine.post(move |engine| engine.cover(id, &file, part, coverage));
    }

    /// Takes some of a tree's probes off, although their files may have users.
    pub(super) fn drop_scopes(
        &mut self,
        index: usize,
        unwanted: impl Fn(&Scope) -> bool,
    ) -> Result<(), Stopped> {
        let scopes = Vec::from_iter(self.trees[index].scopes.extract_if(.., |scope| unwanted(scope)));
        for scope in &scopes {
            scope.files.iter().for_each(|file| self.note_coverage(index, file, scope.part, Coverage::None));
        }
        self.note_scopes(index);
        // The engine must know before any call is missed.
        let told = self.engine.call(|_| ());
        close_all(scopes);
        told
    }

    /// Takes the probes off those of `files` that still have no user in the tree.
    pub(super) fn unprobe(&mut self, index: usize, files: Vec<FileId>) -> Result<(), Stopped> {
        let id = self.trees[index].id;
        let unused = self.engine.call(move |engine| engine.give_up_probes(id, files))?;
        for scope in &mut self.trees[index].scopes {
            scope.files.retain(|file| !unused.contains(&file.id));
        }
        self.drop_scopes(index, |scope| scope.files.is_empty())
    }

    /// Probes whatever the tree's processes have mapped or are expected to.
    pub(super) fn probe_all(&mut self, index: usize) -> Result<(), Stopped> {
        let id = self.trees[index].id;
        let mut files = self.engine.call(move |engine| engine.files_in(id))?;
        // The oldest first, so that libc is never the one that finds no room.
        files.sort_by_key(|file| file.id.0);
        files.iter().try_for_each(|file| self.probe_file(index, file))
    }

    fn note_scopes(&self, index: usize) {
        let tree = &self.trees[index];
        let id = tree.id;
        let scoped = !tree.scopes.is_empty() && !matches!(tree.reach, Reach::Everywhere);
        self.engine.post(move |engine| engine.tree(id).scoped = scoped);
    }
}
