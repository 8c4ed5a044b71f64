//! Working out a heap's [`Occupancy`], sparingly: it takes a pass over the live blocks, on the engine's thread.

use std::{cell::RefCell, collections::VecDeque};

use memtrace_common::paging::WINDOW;

use super::{Attach, HeapHistory, LoadedCode};
use crate::{
    domain::Memory,
    file::{MappedFile, Part},
    ledger::{Occupancy, Pin},
    stack::StackRef,
};

/// With fewer blocks, a pass takes a few milliseconds at most.
const MANY_BLOCKS: u64 = 200_000;

/// After a pass, so many nanoseconds go by for each block and each sampled page. That is some fifty times what it took.
const REST_PER_BLOCK: u64 = 1000;
const REST_PER_PAGE: u64 = 5000;

/// A result is only reused while the live heap and its pages stay within one part in this many.
const REUSE_TOLERANCE: u64 = 64;

/// glibc's malloc has at least so many frames above a system call. Another allocator has only libc's wrappers.
const GLIBC_FRAMES: usize = 3;

/// A running heap is watched if this much of it may be pinned.
const WORTH_WATCHING: u64 = 32 << 20;

/// About what headers and padding add to a block.
const BLOCK_OVERHEAD: u64 = 16;

/// How many results of watching are kept. The last may be from when the program had begun to free its data.
const KEPT: usize = 3;

struct Earlier {
    until: u64,
    /// The live bytes, and the resident ones.
    sizes: [u64; 2],
    occupancy: Occupancy<StackRef>,
}

/// What is kept of the passes over one heap.
#[derive(Default)]
pub struct Survey {
    /// The last result for a large heap.
    reusable: RefCell<Option<Earlier>>,
    /// The latest results of [`Self::watch`], newest first, with their times.
    watched: VecDeque<(u64, Occupancy<StackRef>)>,
}

impl Survey {
    /// Notes the pins of a running heap, which may be gone by its exit. Returns for how many nanoseconds no other
    /// watching should be done, so that it takes little of the engine's time.
    pub fn watch(&mut self, memory: &Memory, code: &LoadedCode, heap: HeapHistory, time: u64) -> u64 {
        let resident = memory.space.resident.accounts.total().live.bytes;
        let total = memory.heap.accounts.total();
        let has_freed = total.allocated.bytes - total.live.bytes >= WORTH_WATCHING;
        if resident < WORTH_WATCHING || !has_freed || heap.was_sampled || heap.stopped.is_some() {
            self.watched.clear();
            return 0;
        }
        let pages = resident / WINDOW;
        let in_use = total.live.bytes + total.live.count * BLOCK_OVERHEAD;
        // With few blocks the pass is cheap, and finds the free memory that an untouched block hides from this test.
        if total.live.count >= MANY_BLOCKS && memory.space.allocator_pages() < in_use + WORTH_WATCHING {
            self.watched.clear();
            return pages * REST_PER_PAGE;
        }
        self.watched.truncate(KEPT - 1);
        self.watched.push_front((time, measure(memory, code, heap)));
        total.live.count * REST_PER_BLOCK + pages * REST_PER_PAGE
    }

    /// The latest result whose largest pin has gone by the time of `last`, the result at the image's end.
    pub fn before_teardown(&mut self, last: &Occupancy<StackRef>) -> Option<(u64, Occupancy<StackRef>)> {
        let has_gone = |pin: &Pin<StackRef>| {
            last.pins.iter().all(|it| it.stack != pin.stack || it.live.count < pin.live.count.div_ceil(2))
        };
        let mut watched = std::mem::take(&mut self.watched).into_iter();
        watched.find(|(_, it)| it.pinned >= WORTH_WATCHING && it.pins.first().is_some_and(has_gone))
    }

    /// `None` unless the heap is being traced.
    pub fn occupancy(
        &self,
        memory: &Memory,
        code: &LoadedCode,
        heap: HeapHistory,
        now: u64,
    ) -> Option<Occupancy<StackRef>> {
        let earlier = self.reusable.take();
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
            until: now.saturating_add(blocks * REST_PER_BLOCK),
            sizes,
            occupancy: measure(memory, code, heap),
        });
        Some(self.reusable.borrow_mut().insert(latest).occupancy.clone())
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
