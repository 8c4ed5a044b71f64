//! What the service needs of the snapshots that the daemon has saved.

use std::{io, path::PathBuf};

use memtrace_proto::{Event, SavedSnapshot};

/// Read-only access to the saved snapshots. The methods that return a `Result` or a path may block on the disk.
pub trait SavedSnapshots: Send + Sync {
    /// Each incident's snapshot with the events that caused it, oldest first.
    fn list(&self) -> io::Result<Vec<SavedSnapshot>>;

    /// Each one's name and size in bytes, oldest first. Unlike `list`, this opens no file.
    fn sizes(&self) -> io::Result<Vec<(String, u64)>>;

    /// The snapshots of the history, oldest first.
    fn history(&self) -> io::Result<Vec<SavedSnapshot>>;

    /// Visits the stored events, in no order. Returns false if the folder has no history at all.
    fn for_each_event(&self, visit: &mut dyn FnMut(Event)) -> io::Result<bool>;
    /// Since when the stored events of these kinds are all there, if older ones have been dropped.
    fn events_whole_since(&self, kinds: &[i32]) -> Option<u64>;

    /// The file of the snapshot called `name`. The name comes from a client, so it must not lead to any other file.
    fn find(&self, name: &str) -> Option<PathBuf>;

    /// How many snapshots could not be saved.
    fn failures(&self) -> u64;
}
