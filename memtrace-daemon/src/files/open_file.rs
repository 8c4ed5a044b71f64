//! One open file, which is only ever read on the pool.

use std::{
    fs::File,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
};

use memtrace_common::maps::FileStamp;
use memtrace_core::file::{Allocators, FileInfo};

use super::container::Container;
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
    /// A read has given an error, or its contents have made a parser panic.
    Failed,
}

impl From<Unreadable> for io::Error {
    fn from(why: Unreadable) -> Self {
        let kind = if why == Unreadable::Stalled { io::ErrorKind::TimedOut } else { io::ErrorKind::Other };
        Self::new(kind, "its file could not be read")
    }
}

/// It is closed when the last reference to it goes.
pub struct OpenFile {
    pub descriptor: Descriptor,
    pub info: Arc<FileInfo>,
    /// By [`Part`](memtrace_core::file::Part), so that two threads that need them don't both search the file.
    pub allocators: [OnceLock<Arc<Allocators>>; 2],
    /// Set if the process that first mapped it has another root or other mounts than the daemon.
    pub(super) container: Option<Container>,
}

impl OpenFile {
    /// Runs `work` on the pool, and waits for it.
    pub fn read<R: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&File, &FileInfo) -> R + Send + 'static,
    ) -> Result<R, Unreadable> {
        let result = pool::call(self.descriptor.subject, self.if_unchanged(work));
        result.map_err(|Stalled| Unreadable::Stalled)?
    }

    /// The same for the engine, which doesn't wait. See [`pool::post`].
    pub fn post<R: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&File, &FileInfo) -> R + Send + 'static,
        done: impl Fn(Result<R, Unreadable>) + Send + Sync + 'static,
    ) {
        let done = move |result: Result<_, _>| done(result.unwrap_or(Err(Unreadable::Stalled)));
        pool::post(self.descriptor.subject, Priority::Urgent, self.if_unchanged(work), done);
    }

    fn if_unchanged<R, F: FnOnce(&File, &FileInfo) -> R>(
        self: &Arc<Self>,
        work: F,
    ) -> impl FnOnce() -> Result<R, Unreadable> + use<R, F> {
        let this = self.clone();
        let checked = move || this.check().map(|()| work(&this.descriptor, &this.info));
        || {
            catch_unwind(AssertUnwindSafe(|| elf::unless_reads_fail(checked)))
                .ok()
                .flatten()
                .ok_or(Unreadable::Failed)?
        }
    }

    /// Whether it still has its contents. Renaming a file changes its stamp too, so only its build id or its date can
    /// tell. This can block.
    pub(super) fn check(&self) -> Result<(), Unreadable> {
        let opened = self.info.stamp;
        let now = stamp_of(&self.descriptor).ok_or(Unreadable::Failed)?;
        let is_unchanged = match &self.info.build_id {
            _ if now == opened || opened == FileStamp::VDSO => true,
            Some(id) => now.size == opened.size && elf::build_id(&self.descriptor).as_ref() == Some(id),
            None => now.lasting() == opened.lasting(),
        };
        if is_unchanged { Ok(()) } else { Err(Unreadable::Overwritten) }
    }
}
