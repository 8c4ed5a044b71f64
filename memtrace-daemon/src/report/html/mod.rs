//! The report as one page that works offline.

use std::io::{self, Write};

use memtrace_proto::Snapshot;

use super::Selection;

/// The snapshot has been narrowed by `selection`, and its frames chosen.
pub fn write(_: &Snapshot, _: &Selection, _: &mut dyn Write) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
