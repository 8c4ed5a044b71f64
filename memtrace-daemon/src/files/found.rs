//! Opening the files that the daemon finds by itself, and not in the kernel's records.

use std::{fs, io::ErrorKind, ops::Range, path::PathBuf, sync::Arc};

use super::{OpenFile, OpenFiles};
use crate::linux::{
    maps::{self, Source},
    pool::{self, Group, Item, Subject},
    process,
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
            let name = path.clone();
            let open = move || match fs::metadata(&link) {
                // A device holds no allocator, and a process that has gone needs none.
                Ok(found) if !found.is_file() => None,
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                _ => Some(files.open_link(pid, &link, &name)),
            };
            pool::call(subject, open).unwrap_or(Some(None)).map(|open| Found { path, open })
        }
    };
    let found =
        |maps::Mapping { addresses, offset, source }| FoundRange { addresses, offset, file: open(source) };
    let mut ranges = Vec::from_iter(maps::executable(pid)?.into_iter().map(found));
    restore_moved_code(files, pid, &mut ranges);
    Some(ranges)
}

/// Puts the program's own file in place of the copies of its code that it has made, to have that on huge pages.
fn restore_moved_code(files: &OpenFiles, pid: u32, ranges: &mut Vec<FoundRange>) -> Option<()> {
    let is_anonymous =
        |range: &FoundRange| range.file.as_ref().is_none_or(|it| it.path.ends_with("anon_hugepage"));
    ranges.iter().find(|range| is_anonymous(range))?;
    let code = process::program_code(pid)?;
    let is_copy =
        |it: &FoundRange| is_anonymous(it) && it.addresses.start < code.end && code.start < it.addresses.end;
    ranges.iter().find(|range| is_copy(range))?;
    let files = files.clone();
    let (path, open) = pool::call(process::subject(pid), move || {
        let link = PathBuf::from(format!("/proc/{pid}/exe"));
        let path = maps::link_target(&link)?;
        files.open_link(pid, &link, &path).map(|open| (path, open))
    })
    .ok()??;
    let shift =
        code.start.wrapping_sub(open.info.segments.code().map(|(addresses, _)| addresses.start).min()?);
    ranges.retain(|range| !is_copy(range));
    ranges.extend(
        open.info
            .segments
            .code()
            .map(|(addresses, offset)| FoundRange {
                addresses: addresses.start.wrapping_add(shift)..addresses.end.wrapping_add(shift),
                offset,
                file: Some(Found { path: path.clone(), open: Some(open.clone()) }),
            })
            .filter(|range| !range.addresses.is_empty()),
    );
    Some(())
}

/// Those of `paths` that can be opened; none if that stalls. `group` is that of the processes which may map them.
pub fn open_all(files: &OpenFiles, paths: Vec<PathBuf>, group: Group) -> Vec<Found> {
    let files = files.clone();
    let open = move |path: PathBuf| Some(Found { open: Some(files.open_path(&path)?), path });
    let item = Item::of_paths(&paths);
    pool::call(Subject { group, item }, || paths.into_iter().filter_map(open).collect()).unwrap_or_default()
}
