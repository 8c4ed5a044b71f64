//! One open file, which is only ever read on the pool.

use std::{
    fs::File,
    sync::{Arc, OnceLock},
};

use memtrace_common::maps::FileStamp;
use memtrace_core::file::{Allocators, FileInfo};

use crate::{
    elf,
    linux::{
        file::{Descriptor, stamp_of},
        pool::{self, Priority, Stalled},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// Its file system doesn't answer. It may again later.
    Stalled,
    /// It no longer has the contents that it was opened with.
    Overwritten,
}

/// It is closed when the last reference to it goes.
pub struct OpenFile {
    pub descriptor: Descriptor,
    pub info: Arc<FileInfo>,
    /// By [`Part`](memtrace_core::file::Part), so that two threads that need them don't both search the file.
    pub allocators: [OnceLock<Arc<Allocators>>; 2],
}

impl OpenFile {
    /// Runs `work` on the pool, and waits for it.
    pub fn read<R: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&File, &FileInfo) -> R + Send + 'static,
    ) -> Result<R, Unreadable> {
        let result = pool::call(self.descriptor.subject, self.if_unchanged(work));
        result.map_err(|Stalled| Unreadable::Stalled)?.ok_or(Unreadable::Overwritten)
    }

    /// The same for the engine, which doesn't wait. See [`pool::post`].
    pub fn post<R: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&File, &FileInfo) -> R + Send + 'static,
        done: impl Fn(Option<R>) + Send + Sync + 'static,
    ) {
        let done = move |result: Result<_, _>| done(result.ok().flatten());
        pool::post(self.descriptor.subject, Priority::Urgent, self.if_unchanged(work), done);
    }

    fn if_unchanged<R, F: FnOnce(&File, &FileInfo) -> R>(
        self: &Arc<Self>,
        work: F,
    ) -> impl FnOnce() -> Option<R> + use<R, F> {
        let this = self.clone();
        move || this.is_unchanged().then(|| work(&this.descriptor, &this.info))
    }

    /// Renaming a file changes its stamp too, so only its build id or its date can tell. This can block.
    pub(super) fn is_unchanged(&self) -> bool {
        let opened = self.info.stamp;
        let Some(now) = stamp_of(&self.descriptor).filter(|_| opened != FileStamp::VDSO) else { return true };
        match &self.info.build_id {
            _ if now == opened => true,
            Some(id) => now.size == opened.size && elf::build_id(&self.descriptor).as_ref() == Some(id),
            None => now.lasting() == opened.lasting(),
        }
    }
}
