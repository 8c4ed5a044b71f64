//! A call to CUDA or PyTorch, and what its thread's earlier calls say about it.

use std::num::NonZeroU64;

use super::contexts::ContextStack;
use crate::{FileId, ledger::PrivatePool, stack::StackRef};

/// The code that has called CUDA.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// PyTorch's allocator.
    Torch,
    /// Any other, in this file if that is known.
    Other(Option<FileId>),
}

/// A call that allocates, outside the heap.
pub struct Call<'a> {
    /// One of [`domain`](memtrace_common::site::domain).
    pub domain: u8,
    /// The new block or handle; `None` if the call has failed.
    pub address: Option<u64>,
    pub size: u64,
    pub stack: &'a StackRef,
    /// Whether CUDA has said that it failed for lack of memory.
    pub out_of_memory: bool,
    pub caller: Caller,
    /// Whether we have seen every cudaSetDevice of the process.
    pub seen_from_start: bool,
}

/// What a thread has asked of PyTorch's caching allocator, which will round the size up.
#[derive(Clone, Copy)]
pub struct Request {
    pub size: u64,
    pub stream: u64,
    pub private_pool: Option<PrivatePool>,
}

impl Request {
    /// Stands in for a request that was not seen.
    pub fn on_default_stream(size: u64) -> Self {
        Self { size, stream: 0, private_pool: None }
    }
}

/// Where the memory of a new handle is to be.
#[derive(Clone, Copy)]
pub enum Location {
    Device(u32),
    Host,
}

impl Location {
    /// From a `CUmemLocation`: a type, and then an index.
    pub fn decode(word: u64) -> Option<Self> {
        match word as u32 {
            1 => Some(Self::Device((word >> 32) as u32)),
            // Anywhere on the host, on a given NUMA node, or on the thread's.
            2..=4 => Some(Self::Host),
            _ => None,
        }
    }
}

/// What one of a thread's calls has told us about the next.
#[derive(Default)]
pub struct Thread {
    pub contexts: ContextStack,
    /// That of the handle which it is creating.
    pub location: Option<Location>,
    /// The block that it has freed since it last allocated. The runtime passes each free on to the driver.
    pub freed: Option<NonZeroU64>,
    /// Its present request to PyTorch.
    pub request: Option<Request>,
}
