//! The reasons why a file's frames lack names or lines.

use std::path::PathBuf;

use crate::build_id::BuildId;

/// What a file's names or lines would have needed. The paths are untrusted text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Missing {
    /// It has no debug information, and no debug file was found.
    DebugInfo {
        /// The name of the debug file that it links to.
        link: Option<PathBuf>,
    },
    /// The debug file at this path is that of another build.
    Mismatched(PathBuf),
    /// The debug information in this file can't be parsed.
    Damaged(PathBuf),
    /// The file that dwz has moved the shared part of its debug information to.
    Supplement(PathBuf, Option<BuildId>),
    /// A `.dwo` file, of which no `.dwp` has the contents either.
    SplitFile(PathBuf),
    /// Room to unpack its compressed debug information.
    Memory,
}
