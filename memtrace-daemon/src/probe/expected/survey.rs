//! Looking through many libraries for allocators, in a limited time.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use memtrace_common::maps::FileStamp;
use memtrace_core::file::Part;

use crate::{
    linux::file::{open_regular, stamp_of},
    probe::inspect::has_markers,
};

/// The longest that a command waits for this.
const TIME_LIMIT: Duration = Duration::from_secs(3);

/// No allocator fits in a smaller file.
const SMALLEST: u64 = 8 << 10;

const MAX_REMEMBERED: usize = 50_000;

/// What was found in each file, by [`Part`], for the next command in the same environment.
#[derive(Clone, Default)]
pub struct Survey(Arc<Mutex<HashMap<FileStamp, [bool; 2]>>>);

/// The survey for one command.
pub struct Search<'a> {
    survey: &'a Survey,
    with_heap: bool,
    deadline: Instant,
}

impl Survey {
    /// It is never held during a read, which could stall.
    fn known(&self) -> MutexGuard<'_, HashMap<FileStamp, [bool; 2]>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn begin(&self, with_heap: bool) -> Search<'_> {
        if self.known().len() > MAX_REMEMBERED {
            *self.known() = HashMap::new();
        }
        Search { survey: self, with_heap, deadline: Instant::now() + TIME_LIMIT }
    }
}

impl Search<'_> {
    pub fn has_time(&self) -> bool {
        Instant::now() < self.deadline
    }

    /// Whether the file holds one that is to be probed. False once the time is up.
    pub fn has_allocator(&self, path: &Path) -> bool {
        let Some(file) = self.has_time().then(|| open_regular(path)).flatten() else { return false };
        let Some(stamp) = stamp_of(&file).filter(|stamp| stamp.size >= SMALLEST) else { return false };
        let known = self.survey.known().get(&stamp).copied();
        let found = known.unwrap_or_else(|| has_markers(&file));
        self.survey.known().insert(stamp, found);
        Part::traced(self.with_heap).any(|part| found[part as usize])
    }
}
