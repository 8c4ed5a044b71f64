//! The files whose probes have been taken off for a writer, and when they can go back on.

use std::sync::Arc;

use memtrace_core::{SECOND, file::MappedFile};

use crate::{files::OpenFiles, linux::clock, probe::Lease};

/// A writer that would not wait has this long to try again.
const PAUSE: u64 = 5 * SECOND;

/// Each file with the time at which its probes were taken off. All are known to take leases.
#[derive(Default)]
pub struct Writers(Vec<(Arc<MappedFile>, u64)>);

/// `None` if the file is closed, or no longer has these contents.
fn has_writer(files: &OpenFiles, file: &MappedFile) -> Option<bool> {
    files.get(file)?.read(|contents, _| Lease::take(contents).is_none()).ok()
}

impl Writers {
    pub fn add(&mut self, file: Arc<MappedFile>) {
        self.0.push((file, clock::now()));
    }

    /// Forgets the files whose writers are done, and says whether there were any.
    pub fn forget_finished(&mut self, files: &OpenFiles) -> bool {
        let before = self.0.len();
        self.0.retain(|(file, since)| clock::now() < since + PAUSE || has_writer(files, file) == Some(true));
        self.0.len() < before
    }

    /// Whether the writer that took the file's probes off still has it open, or may try again.
    pub fn holds_back(&mut self, files: &OpenFiles, file: &Arc<MappedFile>) -> bool {
        let Some((written, since)) = self.0.iter_mut().find(|(it, _)| it.shares_inode(file)) else {
            return false;
        };
        let may_retry = clock::now() < *since + PAUSE && has_writer(files, written).is_some();
        let holds_back = may_retry || has_writer(files, file) == Some(true);
        if holds_back {
            // The contents may be newer.
            *written = file.clone();
        }
        holds_back
    }
}
