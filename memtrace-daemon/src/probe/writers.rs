//! Taking the probes off a file while somebody writes to it, and putting them back.

use std::sync::Arc;

use super::{Follower, lease::Lease, tree::Scope};
use crate::{
    clock::{self, SECOND},
    process::{MappedFile, TreeId, gap::Gap, text},
    worker::Stopped,
};

/// A writer that would not wait has this long to try again.
const PAUSE: u64 = 5 * SECOND;

/// For a file that is known to take leases.
fn has_writer(file: &MappedFile) -> bool {
    file.contents().is_some_and(|contents| Lease::take(&contents).is_none())
}

impl Follower {
    pub(super) fn make_way_for_writers(&mut self) -> Result<(), Stopped> {
        for index in 0..self.trees.len() {
            let outdated = self.trees[index].scopes.iter().filter(|scope| scope.is_outdated());
            let files: Vec<_> = outdated.flat_map(|scope| scope.files.clone()).collect();
            if files.is_empty() {
                continue;
            }
            let is_on_them =
                |scope: &Scope| files.iter().any(|file| scope.files.iter().any(|it| it.id == file.id));
            let leased =
                self.trees[index].scopes.iter().filter(|it| is_on_them(it) && it.set.lease.get().is_some());
            self.yielded.extend(leased.map(|scope| (scope.probed.0.clone(), clock::now())));
            self.drop_scopes(index, is_on_them)?;
            files.into_iter().for_each(|file| self.note_writer(self.trees[index].id, file));
        }
        let before = self.yielded.len();
        self.yielded.retain(|(file, since)| clock::now() < since + PAUSE || has_writer(file));
        if self.yielded.len() < before {
            (0..self.trees.len()).try_for_each(|index| self.probe_all(index))?;
        }
        Ok(())
    }

    /// Whether the writer that took the file's probes off still has it open, or may try again. Its users in `tree` then get a gap.
    pub(super) fn must_wait_for_writer(&mut self, tree: TreeId, file: &Arc<MappedFile>) -> bool {
        let Some(entry) = self.yielded.iter_mut().find(|(it, _)| it.shares_inode(file)) else { return false };
        let may_retry = clock::now() < entry.1 + PAUSE && entry.0.contents().is_some();
        let waits = may_retry || has_writer(file);
        if waits {
            // The contents may be newer.
            entry.0 = file.clone();
            self.note_writer(tree, file.clone());
        }
        waits
    }

    fn note_writer(&self, tree: TreeId, file: Arc<MappedFile>) {
        self.engine
            .post(move |engine| engine.note_users(tree, file.id, Gap::Written(text::path(&file.path))));
    }
}
