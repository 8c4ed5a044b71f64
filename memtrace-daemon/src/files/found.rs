//! Opening the files that the daemon finds by itself, and not in the kernel's records.

use std::{fs, io::ErrorKind, ops::Range, path::PathBuf, sync::Arc};

use super::{OpenFile, OpenFiles};
use crate::linux::{
    maps::{self, Source},
    pool::{self, Group, Item, Subject},
};

pub struct Found {
    pub path: PathBuf,
    /// `None` if it could not be opened.
    pub open: Option<Arc<OpenFile>>,
}

/// An executable mapping.
pub struct FoundRange {
    pub addresses: Range<u64>,
    /// The offset in the file that the first address shows.
    pub offset: u64,
    pub file: Option<Found>,
}

/// The code that a running process has mapped. `None` if it has gone, or can't be read.
pub fn mapped_by(files: &OpenFiles, pid: u32) -> Option<Vec<FoundRange>> {
    let open = |source| match source {
        Source::Anonymous => None,
        Source::Vdso => Some(Found { path: "[vdso]".into(), open: files.vdso() }),
        Source::File { path, link, subject } => {
            let files = files.clone();
            let open = move || match fs::metadata(&link) {
                // A device holds no allocator, and a process that has gone needs none.
                Ok(found) if !found.is_file() => None,
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                _ => Some(files.open_path(&link)),
            };
            pool::call(subject, open).unwrap_or(Some(None)).map(|open| Found { path, open })
        }
    };
    let found =
        |maps::Mapping { addresses, offset, source }| FoundRange { addresses, offset, file: open(source) };
    Some(maps::executable(pid)?.into_iter().map(found).collect())
}

/// Those of `paths` that can be opened; none if that stalls. `group` is that of the processes which may map them.
pub fn open_all(files: &OpenFiles, paths: Vec<PathBuf>, group: Group) -> Vec<Found> {
    let files = files.clone();
    let open = move |path: PathBuf| Some(Found { open: Some(files.open_path(&path)?), path });
    let item = Item::of_paths(&paths);
    pool::call(Subject { group, item }, || paths.into_iter().filter_map(open).collect()).unwrap_or_default()
}
