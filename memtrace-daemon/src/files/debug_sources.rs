//! Where the daemon looks for the debug files of a mapped file.

use std::path::{Path, PathBuf};

use memtrace_core::file::MappedFile;
use memtrace_symbols::{Binary, BuildId, Debuginfod, Search};

use super::OpenFile;
use crate::linux::{file::open_regular, shrink_guard::guarded};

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
        let in_target = |path: &Path| match container {
            Some(container) => container.open(path),
            None => open.and_then(|_| open_regular(path)),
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
