//! Which allocators a file holds, and whether a process's calls to them were probed.

use std::sync::Arc;

use memtrace_common::site::ProbeSite;

/// A file's allocators come in two parts, since the heap's can be turned on and off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// malloc and its relatives.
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
    /// The instructions to probe.
    pub sites: Vec<ProbeSite>,
    /// Why it has an allocator that can't be probed.
    pub refusal: Option<String>,
    /// Whether its only allocator is glibc's malloc.
    pub is_glibc: bool,
    /// Whether it has one of which only large blocks can be counted.
    pub large_only: bool,
    /// Whether it has PyTorch's allocator for CUDA, with no trace of its own.
    pub torch_without_trace: bool,
    /// The address of the variable that points to that allocator, as the file counts addresses.
    pub torch_allocator: Option<u64>,
}

impl Allocators {
    /// Whether it has no allocator, not even one that can't be probed.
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
    /// It has had them since this time.
    Since(u64),
    /// It can't have them, for this reason.
    Failed(Arc<str>),
}
