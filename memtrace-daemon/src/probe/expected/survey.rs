//! Looking through many libraries for allocators, in a limited time.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use memtrace_common::maps::FileStamp;

use crate::{
    probe::inspect,
    process::{Part, open_regular, stamp},
};

/// The longest that a command waits for this.
const TIME_LIMIT: Duration = Duration::from_secs(3);

/// No allocator fits in a smaller file.
const SMALLEST: u64 = 8 << 10;

const MAX_REMEMBERED: usize = 50_000;

/// What was found in each file, by [`Part`], for the next command in the same environment.
#[derive(Default)]
pub struct Survey(HashMap<FileStamp, [bool; 2]>);

/// The survey for one command.
pub struct Search<'a> {
    survey: &'a mut Survey,
    with_heap: bool,
    deadline: Instant,
}

impl Survey {
    pub(super) fn begin(&mut self, with_heap: bool) -> Search<'_> {
        if self.0.len() > MAX_REMEMBERED {
            self.0 = HashMap::new();
        }
        Search { survey: self, with_heap, deadline: Instant::now() + TIME_LIMIT }
    }
}

impl Search<'_> {
    pub fn has_time(&self) -> bool {
        Instant::now() < self.deadline
    }

    /// Whether the file holds one that is to be probed. False once the time is up.
    pub fn has_allocator(&mut self, path: &Path) -> bool {
        let Some(file) = self.has_time().then(|| open_regular(path)).flatten() else { return false };
        let Some(stamp) = stamp(&file).filter(|stamp| stamp.size >= SMALLEST) else { return false };
        let found = *self.survey.0.entry(stamp).or_insert_with(|| inspect::has_markers(&file));
        Part::traced(self.with_heap).any(|part| found[part as usize])
    }
}
