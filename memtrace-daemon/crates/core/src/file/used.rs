//! One image's use of one file.

use std::sync::Arc;

use super::{Coverage, MappedFile, Part};

/// A file that an image has had mapped.
#[derive(Clone)]
pub struct UsedFile {
    /// The file, which may have been closed since.
    pub file: Arc<MappedFile>,
    /// When it was loaded.
    pub(crate) mapped: u64,
    /// When some of it was last mapped; `None` once it has been unloaded.
    pub(crate) last_mapped: Option<u64>,
    /// By [`Part`].
    pub(crate) coverage: [Coverage; 2],
}

impl UsedFile {
    pub(crate) fn new(file: Arc<MappedFile>, mapped: u64) -> Self {
        Self { file, mapped, last_mapped: Some(mapped), coverage: Default::default() }
    }

    pub(crate) fn is_loaded(&self) -> bool {
        self.last_mapped.is_some()
    }

    /// Whether it holds an allocator, or may, or says something else about its process's figures.
    pub(crate) fn can_leave_gap(&self, with_heap: bool) -> bool {
        self.file.is_32_bit()
            || Part::traced(with_heap).any(|part| self.file.allocators(part).is_none_or(|it| !it.is_empty()))
    }

    /// Whether the part is known to have something to probe, and that has not been probed all along.
    pub(crate) fn is_late(&self, part: Part) -> bool {
        self.file.allocators(part).is_some_and(|it| !it.sites.is_empty())
            && !matches!(self.coverage[part as usize], Coverage::Since(since) if since <= self.mapped)
    }
}
