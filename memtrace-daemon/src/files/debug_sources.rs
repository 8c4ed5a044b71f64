//! Where the daemon looks for the debug files of a mapped file.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::mpsc,
    time::Duration,
};

use memtrace_core::file::MappedFile;
use memtrace_symbols::{Binary, BuildId, Debuginfod, SYSTEM_FOLDER, Search};

use super::OpenFile;
use crate::linux::{
    file::{has_costly_holes, open_regular},
    pool::{self, Group, Item, Priority, Subject},
    shrink_guard::guarded,
};

/// Less than the time after which the pool gives up on the caller.
const PATIENCE: Duration = Duration::from_millis(1500);

/// Opens a path on another thread. A build's folder may be on a server that has gone, which says nothing against the file
/// system of the binary that names it.
fn open_elsewhere(path: &Path) -> Option<File> {
    let (reply, opened) = mpsc::channel();
    let path = path.to_owned();
    let subject = Subject { group: Group::BuildFolders, item: Item::Any };
    pool::post(subject, Priority::Normal, move || open_regular(&path), move |file| drop(reply.send(file)));
    opened.recv_timeout(PATIENCE).ok()?.ok()?
}

/// Those besides the usual places.
#[derive(Default)]
pub struct DebugSources {
    pub folders: Vec<PathBuf>,
    pub debuginfod: Option<Debuginfod>,
}

pub fn build_id(file: &MappedFile) -> Option<BuildId> {
    BuildId::new(file.info()?.build_id.as_deref()?)
}

impl DebugSources {
    /// Gives `work` a file, and a search for its debug files. Once the file is no longer `open`, its process's are out of
    /// reach. This can block, and belongs on the pool.
    pub fn search<R>(
        &self,
        file: &MappedFile,
        open: Option<&OpenFile>,
        work: impl FnOnce(&Binary, &Search) -> R,
    ) -> R {
        let container = open.and_then(|open| open.container.as_ref());
        let path = container.map_or_else(|| file.path.clone(), |it| it.inside(&file.path));
        let is_near = |other: &Path| {
            other.starts_with(SYSTEM_FOLDER) || path.parent().is_some_and(|it| other.starts_with(it))
        };
        let in_target = |path: &Path| {
            let file = match container {
                Some(container) => container.open(path),
                None if is_near(path) => open.and_then(|_| open_regular(path)),
                None => open.and_then(|_| open_elsewhere(path)),
            };
            file.filter(|file| !has_costly_holes(file))
        };
        let search = Search {
            in_target: &in_target,
            on_host: &open_regular,
            debug_folders: &self.folders,
            debuginfod: self.debuginfod.as_ref(),
        };
        work(
            &Binary { path: &path, build_id: build_id(file), contents: open.map(|it| &*it.descriptor) },
            &search,
        )
    }

    /// See [`memtrace_symbols::debug_frame`].
    pub fn debug_frame(&self, file: &MappedFile, open: &OpenFile) -> Option<Vec<u8>> {
        guarded(|| self.search(file, Some(open), memtrace_symbols::debug_frame))?
    }
}
