//! Putting probes on the files that a tree's processes map, and taking them off.

use std::{
    io,
    sync::{Arc, Weak, mpsc},
    time::{Duration, Instant},
};

use memtrace_core::{
    FileId, SECOND, TreeId,
    event::Event,
    file::{Allocators, Coverage, MappedFile, Part},
    process::Gap,
    text,
};

use super::{
    Membership,
    tree::{ProbedFile, Tree},
    writers::Writers,
};
use crate::{
    engine::Wait,
    files::{OpenFile, Unreadable},
    linux::{clock, file::crowds_its_disk, worker::Stopped},
    probe::{self, ProbeSet, Prober, Returns, Scope, close_all},
};

/// Each inherited scope makes every fork in its tree slower.
const MAX_SCOPES: usize = 32;

/// How long a file has to stay in use before it is probed, if probes on it would be in the way.
const PROBATION: u64 = SECOND / 2;

/// How long each tick waits to hear whether the probed files have been overwritten.
const CHECK_PATIENCE: Duration = Duration::from_millis(100);

/// The probes of all trees.
pub struct Probing {
    /// `None` once every probe has been taken off for good.
    prober: Option<Arc<Prober>>,
    /// For trees that don't need [`Returns::AtInstructions`] anyway.
    returns: Returns,
    /// Trees that use the same file share its probes.
    sets: Vec<Weak<ProbeSet>>,
    writers: Writers,
}

impl Probing {
    pub fn new(prober: Prober, returns: Returns) -> Self {
        Self { prober: Some(prober.into()), returns, sets: Vec::new(), writers: Writers::default() }
    }

    pub(super) fn close(&mut self) {
        self.prober = None;
    }

    /// For a file that has just been mapped.
    ///
    /// Probes hold a file for a few tenths of a second after its last user. If it crowds its disk, that could be too long
    /// for a loop that runs and deletes such files, so it has to stay in use for a while first.
    pub(super) fn probe_new_file(
        &mut self,
        members: &Membership,
        tree: &mut Tree,
        file: Arc<MappedFile>,
    ) -> Result<(), Stopped> {
        let Some(open) = members.files.get(&file) else { return Ok(()) };
        let is_probed = tree.probed.iter().any(|it| it.scope.set.file.info.shares_inode(&open.info));
        if is_probed
            || file.switches_stacks()
            || open.read(|contents, _| crowds_its_disk(contents)) != Ok(true)
        {
            return self.probe_file(members, tree, &file);
        }
        Part::traced(tree.heap.is_on()).for_each(|part| drop(allocators(members, &file, &open, part)));
        tree.postponed.entry(file.id).or_insert((file, clock::now() + PROBATION));
        Ok(())
    }

    pub(super) fn probe_postponed(&mut self, members: &Membership, tree: &mut Tree) -> Result<(), Stopped> {
        let due = Vec::from_iter(tree.postponed.extract_if(|_, (_, time)| *time <= clock::now()));
        due.iter().try_for_each(|(_, (file, _))| self.probe_file(members, tree, file))
    }

    /// Probes whatever the tree's processes have mapped or are expected to.
    pub(super) fn probe_all(&mut self, members: &Membership, tree: &mut Tree) -> Result<(), Stopped> {
        let id = tree.id;
        let mut files =
            members.engine.call(Wait::Nothing, move |engine| Vec::from_iter(engine.files_in(id).cloned()))?;
        // The oldest first, so that libc is never the one that finds no room.
        files.sort_by_key(|file| file.id);
        files.iter().try_for_each(|file| self.probe_file(members, tree, file))
    }

    /// Probes the allocators in a file, if it has any, in the whole tree: others are likely to map it too.
    pub(super) fn probe_file(
        &mut self,
        members: &Membership,
        tree: &mut Tree,
        file: &Arc<MappedFile>,
    ) -> Result<(), Stopped> {
        if tree.heap.is_on()
            && file.switches_stacks()
            && self.returns_for(tree, Part::Heap) == Returns::ByProbe
        {
            tree.switches_stacks = true;
            take_off(members, tree, |probed| probed.scope.set.part == Part::Heap)?;
            return self.probe_all(members, tree);
        }
        for part in Part::traced(tree.heap.is_on()) {
            if let Err(error) = self.probe_part(members, tree, file, part) {
                note_failure(members, tree.id, file, part, &error);
            }
        }
        Ok(())
    }

    fn returns_for(&self, tree: &Tree, part: Part) -> Returns {
        if part == Part::Heap && tree.switches_stacks { Returns::AtInstructions } else { self.returns }
    }

    pub(super) fn probe_part(
        &mut self,
        members: &Membership,
        tree: &mut Tree,
        file: &Arc<MappedFile>,
        part: Part,
    ) -> io::Result<()> {
        // A file that is closed has no users, and those of one that can't be read have a gap.
        let Some(open) = members.files.get(file) else { return Ok(()) };
        let result = match allocators(members, file, &open, part) {
            Ok(found) if found.sites.is_empty() => Ok(()),
            found => match found.and_then(|found| open.read(|_, _| found)) {
                Ok(found) => self.put_on(members, tree, file, open, part, &found),
                Err(Unreadable::Stalled) => Err(Unreadable::Stalled.into()),
                Err(Unreadable::Overwritten | Unreadable::Failed) => Ok(()),
            },
        };
        if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut) {
            tree.postponed.insert(file.id, (file.clone(), clock::now()));
            return Ok(());
        }
        result
    }

    /// Gives the tree the probes for the allocators that were `found` in a part of a file.
    fn put_on(
        &mut self,
        members: &Membership,
        tree: &mut Tree,
        file: &Arc<MappedFile>,
        open: Arc<OpenFile>,
        part: Part,
        found: &Allocators,
    ) -> io::Result<()> {
        if let Some(since) = tree.covers(file, &open.info, part) {
            note_coverage(members, tree.id, file, part, Coverage::Since(since));
            return Ok(());
        }
        if self.writers.holds_back(&members.files, file) {
            note_writer(members, tree.id, file.clone());
            return Ok(());
        }
        if tree.probed.len() >= MAX_SCOPES && tree.needs_events() {
            return Err(io::Error::other(format!("its tree has {MAX_SCOPES} other allocators in use")));
        }
        let Some(set) = self.set_for(tree, open, part, found)? else { return Ok(()) };
        let mut scope = Scope::new(tree.id, tree.reach.clone(), set)?;
        members.visit_all(tree.id, |_| true, |member| scope.add(member.pid, None, tree.probed.len() + 1))?;
        let since = clock::now();
        note_coverage(members, tree.id, file, part, Coverage::Since(since));
        tree.probed.push(ProbedFile { scope, files: vec![file.clone()], since });
        note_needs_events(members, tree);
        Ok(())
    }

    /// The probes on a part of a file: those of another tree, or new ones. `None` once there are to be no more.
    fn set_for(
        &mut self,
        tree: &Tree,
        file: Arc<OpenFile>,
        part: Part,
        found: &Allocators,
    ) -> io::Result<Option<Arc<ProbeSet>>> {
        let Some(prober) = &self.prober else { return Ok(None) };
        let returns = self.returns_for(tree, part);
        self.sets.retain(|set| set.strong_count() > 0);
        let mut existing = self.sets.iter().filter_map(Weak::upgrade);
        if let Some(set) = existing.find(|set| set.returns == returns && set.is_on(&file.info, part)) {
            return Ok(Some(set));
        }
        let with_rets;
        let sites = match returns {
            Returns::ByProbe => &found.sites,
            Returns::AtInstructions => {
                let inspected = file.read(move |contents, _| probe::inspect(contents, part, returns));
                with_rets = inspected?;
                if let Some(why) =
                    with_rets.refusal.as_ref().filter(|&why| found.refusal.as_ref() != Some(why))
                {
                    return Err(io::Error::other(why.clone()));
                }
                &with_rets.sites
            }
        };
        prober.check_room(sites.len(), || tree.probed.iter().map(|it| it.scope.set.site_count()).sum())?;
        let set = Arc::new(ProbeSet::new(prober, file, part, returns, sites)?);
        self.sets.push(Arc::downgrade(&set));
        Ok(Some(set))
    }

    /// Takes the probes off the files that somebody wants to write to, and puts back those whose writers are done.
    pub(super) fn make_way_for_writers(
        &mut self,
        members: &Membership,
        trees: &mut [Tree],
    ) -> Result<(), Stopped> {
        let (done, checks) = mpsc::channel();
        let sets = trees.iter().flat_map(|tree| &tree.probed).map(|probed| &probed.scope.set);
        sets.for_each(|set| set.guard.check(&set.file, done.clone()));
        drop(done);
        // A slow file system's result counts at the next tick.
        let deadline = Instant::now() + CHECK_PATIENCE;
        while checks.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok() {}

        for tree in trees.iter_mut() {
            let outdated = tree.probed.iter().filter(|probed| probed.scope.set.guard.has_writer());
            let files: Vec<_> = outdated.flat_map(|probed| probed.files.clone()).collect();
            let is_on_them =
                |probed: &ProbedFile| probed.files.iter().any(|own| files.iter().any(|it| it.id == own.id));
            let leased =
                tree.probed.iter().filter(|probed| is_on_them(probed) && probed.scope.set.guard.has_lease());
            leased.filter_map(|probed| probed.files.first()).for_each(|file| self.writers.add(file.clone()));
            take_off(members, tree, is_on_them)?;
            files.into_iter().for_each(|file| note_writer(members, tree.id, file));
        }
        if self.writers.forget_finished(&members.files) {
            trees.iter_mut().try_for_each(|tree| self.probe_all(members, tree))?;
        }
        Ok(())
    }
}

/// What a part of a file holds. If that had to be read, the engine is told.
fn allocators(
    members: &Membership,
    file: &Arc<MappedFile>,
    open: &Arc<OpenFile>,
    part: Part,
) -> Result<Arc<Allocators>, Unreadable> {
    if let Some(known) = file.allocators(part) {
        return Ok(known.clone());
    }
    probe::allocators_in(open, part)
        .inspect(|found| members.engine.tell(Event::Inspected(file.clone(), part, found.clone())))
}

/// Takes some of a tree's probes off, although their files may have users.
pub fn take_off(
    members: &Membership,
    tree: &mut Tree,
    unwanted: impl Fn(&ProbedFile) -> bool,
) -> Result<(), Stopped> {
    let taken = Vec::from_iter(tree.probed.extract_if(.., |probed| unwanted(probed)));
    if taken.is_empty() {
        return Ok(());
    }
    for ProbedFile { scope, files, .. } in &taken {
        files.iter().for_each(|file| note_coverage(members, tree.id, file, scope.set.part, Coverage::None));
    }
    note_needs_events(members, tree);
    // The engine must know before any call is missed.
    let told = members.engine.call(Wait::Nothing, |_| ());
    close_all(taken.into_iter().map(|probed| probed.scope));
    told
}

/// Takes the probes off those of `files` that still have no user in the tree.
pub fn take_off_unused(members: &Membership, tree: &mut Tree, files: Vec<FileId>) -> Result<(), Stopped> {
    let id = tree.id;
    let unused = members.engine.call(Wait::Tree(id), move |engine| engine.give_up_probes(id, files))?;
    tree.probed.iter_mut().for_each(|probed| probed.files.retain(|file| !unused.contains(&file.id)));
    take_off(members, tree, |probed| probed.files.is_empty())
}

pub fn note_failure(
    members: &Membership,
    tree: TreeId,
    file: &Arc<MappedFile>,
    part: Part,
    error: &io::Error,
) {
    let why = match error.raw_os_error() {
        Some(_) => format!("its probes could not be set: {error}"),
        None => error.to_string(),
    };
    note_coverage(members, tree, file, part, Coverage::Failed(why.into()));
}

fn note_coverage(members: &Membership, tree: TreeId, file: &Arc<MappedFile>, part: Part, coverage: Coverage) {
    let file = file.clone();
    members.engine.post(move |engine| engine.set_coverage(tree, &file, part, &coverage));
}

fn note_writer(members: &Membership, tree: TreeId, file: Arc<MappedFile>) {
    let gap = Gap::Written(text::path(&file.path));
    members.engine.post(move |engine| engine.add_gap_to_users(tree, file.id, &gap));
}

fn note_needs_events(members: &Membership, tree: &Tree) {
    let id = tree.id;
    let needs_events = tree.needs_events();
    members.engine.post(move |engine| engine.set_needs_events(id, needs_events));
}
