//! Working out a heap's [`Occupancy`], sparingly: it takes a pass over the live blocks, on the engine's thread.

use std::cell::RefCell;

use super::{Attach, HeapHistory, LoadedCode};
use crate::{
    domain::Memory,
    file::{MappedFile, Part},
    ledger::Occupancy,
    stack::StackRef,
};

/// With fewer blocks, a pass takes a few milliseconds at most.
const MANY_BLOCKS: u64 = 200_000;

/// A result is reused for this many nanoseconds for each block, which is some fifty times what the pass took.
const REUSE_PER_BLOCK: u64 = 1000;

/// But only while the live heap and its pages stay within one part in this many.
const REUSE_TOLERANCE: u64 = 64;

/// glibc's malloc has at least so many frames above a system call. Another allocator has only libc's wrappers.
const GLIBC_FRAMES: usize = 3;

struct Earlier {
    until: u64,
    /// The live bytes, and the resident ones.
    sizes: [u64; 2],
    occupancy: Occupancy<StackRef>,
}

/// The last result for a large heap.
#[derive(Default)]
pub struct Survey(RefCell<Option<Earlier>>);

impl Survey {
    /// `None` unless the heap is being traced.
    pub fn occupancy(
        &self,
        memory: &Memory,
        code: &LoadedCode,
        heap: HeapHistory,
        now: u64,
    ) -> Option<Occupancy<StackRef>> {
        let earlier = self.0.take();
        if !heap.was_traced || heap.stopped.is_some() {
            return None;
        }
        let blocks = memory.heap.block_count() as u64;
        if blocks < MANY_BLOCKS {
            return Some(measure(memory, code, heap));
        }
        let sizes = [&memory.heap.accounts, &memory.space.resident.accounts].map(|it| it.total().live.bytes);
        let is_near = |(then, now): (&u64, u64)| then.abs_diff(now) <= sizes[1] / REUSE_TOLERANCE;
        let latest = earlier.filter(|it| now < it.until && it.sizes.iter().zip(sizes).all(is_near));
        let latest = latest.unwrap_or_else(|| Earlier {
            until: now.saturating_add(blocks * REUSE_PER_BLOCK),
            sizes,
            occupancy: measure(memory, code, heap),
        });
        Some(self.0.borrow_mut().insert(latest).occupancy.clone())
    }
}

fn is_glibc(file: &MappedFile) -> bool {
    file.allocators(Part::Heap).is_some_and(|it| it.is_glibc)
}

fn measure(memory: &Memory, code: &LoadedCode, heap: HeapHistory) -> Occupancy<StackRef> {
    let probed_since = match code.attach {
        Attach::Inherited => 0,
        Attach::UnderWay => u64::MAX,
        Attach::Done(time) => time,
    };
    let is_other = |file: &MappedFile| {
        file.allocators(Part::Heap).is_some_and(|it| !it.is_empty() && !it.is_glibc) && !file.is_recorder()
    };
    let has_only_glibc = !heap.has_objects && !code.files().any(|used| is_other(&used.file));
    let is_mapped_by_glibc = |stack: &StackRef| {
        let files = stack.frames().take(GLIBC_FRAMES).filter_map(|frame| code.file(frame.file()?));
        files.filter(|used| is_glibc(&used.file)).count() == GLIBC_FRAMES
    };
    memory.space.occupancy(&memory.heap, probed_since.max(heap.started.unwrap_or(0)), |address| {
        has_only_glibc || memory.space.mapped.stack_at(address).is_some_and(is_mapped_by_glibc)
    })
}
