//! Which allocators a file holds, and whether a process's calls to them were probed.

use std::sync::Arc;

use memtrace_common::site::ProbeSite;

use super::MappedFile;

/// A file's allocators come in two parts, since the heap's can be turned on and off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Heap,
    /// CUDA's and PyTorch's.
    Devices,
}

impl Part {
    /// The parts that are probed with the heap on or off.
    pub fn traced(heap: bool) -> impl Iterator<Item = Self> + Clone {
        heap.then_some(Self::Heap).into_iter().chain([Self::Devices])
    }
}

/// What one part of a file holds. By default, nothing.
#[derive(Debug, Default)]
pub struct Allocators {
    pub sites: Vec<ProbeSite>,
    /// Why it has an allocator that can't be probed.
    pub refusal: Option<String>,
    /// Whether it has one of which only large blocks can be counted.
    pub large_only: bool,
    /// Whether it has PyTorch's allocator for CUDA, with no trace of its own.
    pub torch_without_trace: bool,
}

impl Allocators {
    pub fn is_empty(&self) -> bool {
        self.sites.is_empty() && self.refusal.is_none()
    }
}

/// Whether a tree has the probes of one part of a file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Coverage {
    /// Not yet, or it needs none.
    #[default]
    None,
    Since(u64),
    /// It can't have them, for this reason.
    Failed(Arc<str>),
}

/// A file that an image has had mapped.
#[derive(Clone)]
pub struct UsedFile {
    pub file: Arc<MappedFile>,
    /// When it was loaded.
    pub mapped: u64,
    /// When some of it was last mapped; `None` once it has been unloaded.
    pub last_mapped: Option<u64>,
    /// By [`Part`].
    pub coverage: [Coverage; 2],
}

impl UsedFile {
    pub fn new(file: Arc<MappedFile>, mapped: u64) -> Self {
        Self { file, mapped, last_mapped: Some(mapped), coverage: Default::default() }
    }

    pub fn is_loaded(&self) -> bool {
        self.last_mapped.is_some()
    }

    /// Whether it holds an allocator, or may, or says something else about its process's figures.
    pub fn can_leave_gap(&self, with_heap: bool) -> bool {
        self.file.is_32_bit
            || Part::traced(with_heap)
                .any(|part| self.file.allocators(part).get().is_none_or(|it| !it.is_empty()))
    }

    /// Whether the part is known to have something to probe, and that has not been probed all along.
    pub fn is_late(&self, part: Part) -> bool {
        self.file.allocators(part).get().is_some_and(|it| !it.sites.is_empty())
            && !matches!(self.coverage[part as usize], Coverage::Since(since) if since <= self.mapped)
    }
}
