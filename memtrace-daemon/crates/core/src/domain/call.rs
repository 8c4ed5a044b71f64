//! A call to CUDA or PyTorch, and what its thread's earlier calls say about it.

use std::num::NonZeroU64;

use crate::stack::StackRef;

/// A call that allocates, outside the heap.
pub struct Call<'a> {
    /// One of [`domain`](memtrace_common::site::domain).
    pub domain: u8,
    /// The new block; `None` if the call has failed.
    pub address: Option<u64>,
    pub size: u64,
    pub stack: &'a StackRef,
    /// Whether CUDA has said that it failed for lack of memory.
    pub out_of_memory: bool,
    /// Whether PyTorch's allocator made it.
    pub by_torch: bool,
    /// Whether we have seen every cudaSetDevice of the process.
    pub seen_from_start: bool,
}

/// What a thread has asked of PyTorch's caching allocator, which will round the size up.
#[derive(Clone, Copy)]
pub struct Request {
    pub size: u64,
    pub stream: u64,
}

impl Request {
    /// Stands in for a request that was not seen.
    pub fn on_default_stream(size: u64) -> Self {
        Self { size, stream: 0 }
    }
}

/// What one of a thread's calls has told us about the next.
#[derive(Default)]
pub struct Thread {
    /// What it has passed to cudaSetDevice.
    pub device: Option<u32>,
    /// The device that its present driver call names.
    pub named_device: Option<u32>,
    /// The block that it has freed since it last allocated. The runtime passes each free on to the driver.
    pub freed: Option<NonZeroU64>,
    /// Its present request to PyTorch.
    pub request: Option<Request>,
}
