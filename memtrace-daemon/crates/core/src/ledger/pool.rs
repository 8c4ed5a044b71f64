//! One device of PyTorch's caching allocator: its blocks, the segments that they are cut from, and what has
//! lately happened to them.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

/// The most events that are kept for one device.
const MAX_EVENTS: usize = 100_000;

/// The entries of PyTorch's trace, by their names there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// A block was handed out.
    Alloc,
    /// The program freed a block.
    FreeRequested,
    /// No stream uses that block any more, so it can be handed out again.
    FreeCompleted,
    /// A segment was got from CUDA.
    SegmentAlloc,
    /// A segment was given back.
    SegmentFree,
    /// An expandable segment grew.
    SegmentMap,
    /// An expandable segment shrank.
    SegmentUnmap,
    /// A request found no room.
    OutOfMemory,
}

/// What an [`Extent`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExtentKind {
    /// A block that the program holds.
    Block,
    /// A block that the program has freed, and that a stream may still be using.
    PendingBlock,
    /// Memory that PyTorch has got from CUDA in one call, to cut blocks from.
    Segment,
    /// A segment that grows and shrinks as pages are mapped into it.
    ExpandableSegment,
}

/// PyTorch's id of a pool whose segments serve only it, such as that of a CUDA graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivatePool(pub u32, pub u32);

/// A block or a segment.
#[derive(Clone, Debug)]
pub struct Extent<S> {
    /// Which of those it is.
    pub kind: ExtentKind,
    /// In bytes.
    pub size: u64,
    /// For a block, the size that was asked for.
    pub requested: u64,
    /// The address of its CUDA stream; 0 is the default stream.
    pub stream: u64,
    /// `None` for the ordinary pool.
    pub private_pool: Option<PrivatePool>,
    /// Where it was allocated, if that was seen.
    pub stack: Option<S>,
}

/// Something that has happened to a block or a segment.
#[derive(Clone, Debug)]
pub struct PoolEvent<S> {
    /// When it happened.
    pub time: u64,
    /// The thread that did it.
    pub thread: u32,
    /// What happened.
    pub action: Action,
    /// That of the block or segment. For running out of memory, the device's free bytes, as in PyTorch's own trace.
    pub address: u64,
    /// The block or segment as it was then.
    pub extent: Extent<S>,
    /// The device's live bytes after it.
    pub allocated: u64,
    /// The bytes in the device's segments after it.
    pub reserved: u64,
}

/// PyTorch's memory on one device, with stacks that are named by an `S`.
#[derive(Clone)]
pub struct Pool<S> {
    /// The live bytes, as PyTorch last reported them. After a lost free, the books have more.
    pub allocated: u64,
    /// The bytes in all its segments, including those that we never saw.
    pub reserved: u64,
    /// The live and the pending blocks, by address.
    pub blocks: BTreeMap<u64, Extent<S>>,
    /// By address.
    pub segments: BTreeMap<u64, Extent<S>>,
    /// The latest events, oldest first.
    pub events: VecDeque<PoolEvent<S>>,
    /// How many came before those.
    pub dropped_events: u64,
    /// Whether this version of PyTorch says which segments are those of private pools.
    pub names_private_pools: bool,
}

impl<S> Default for Pool<S> {
    fn default() -> Self {
        Self {
            allocated: 0,
            reserved: 0,
            blocks: BTreeMap::new(),
            segments: BTreeMap::new(),
            events: VecDeque::new(),
            dropped_events: 0,
            names_private_pools: false,
        }
    }
}

impl<S: Clone> Pool<S> {
    pub(crate) fn record(&mut self, event: PoolEvent<S>) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
            self.dropped_events += 1;
        }
        self.events.push_back(event);
    }

    /// An expandable segment joins those of its stream and its pool that it touches.
    pub(crate) fn add_segment(&mut self, address: u64, segment: Extent<S>) {
        self.reserved = self.reserved.saturating_add(segment.size);
        let joins = |other: &Extent<S>| {
            segment.kind == ExtentKind::ExpandableSegment
                && other.kind == segment.kind
                && other.stream == segment.stream
                && other.private_pool == segment.private_pool
        };
        let end = address.saturating_add(segment.size);
        let after = self.segments.get(&end).filter(|it| joins(it)).map(|it| it.size);
        let before = self
            .segments
            .range(..address)
            .next_back()
            .filter(|(at, it)| joins(it) && at.saturating_add(it.size) == address);
        let start = before.map_or(address, |(&start, _)| start);
        if after.is_some() {
            self.segments.remove(&end);
        }
        let size = (end - start).saturating_add(after.unwrap_or(0));
        self.segments.insert(start, Extent { size, ..segment });
    }

    /// Takes the range out of whichever segments it touches. It may be one that we never saw.
    pub(crate) fn remove_segment(&mut self, address: u64, size: u64) {
        self.reserved = self.reserved.saturating_sub(size);
        let end = address.saturating_add(size);
        while let Some((&start, old)) = self.segments.range(..end).next_back()
            && start.saturating_add(old.size) > address
        {
            let old = old.clone();
            let old_end = start.saturating_add(old.size);
            self.segments.remove(&start);
            if old_end > end {
                self.segments.insert(end, Extent { size: old_end - end, ..old.clone() });
            }
            if start < address {
                self.segments.insert(start, Extent { size: address - start, ..old });
            }
        }
    }

    /// About how much memory it takes.
    pub(crate) fn weight(&self) -> usize {
        self.events.len() * size_of::<PoolEvent<S>>() + (self.blocks.len() + self.segments.len()) * 96
    }

    /// The bytes in the segments that we know.
    pub fn segment_bytes(&self) -> u64 {
        self.segments.values().fold(0, |sum, segment| sum.saturating_add(segment.size))
    }

    /// The bytes in blocks that are freed and wait for their streams.
    pub fn pending_bytes(&self) -> u64 {
        self.blocks
            .values()
            .filter(|block| block.kind == ExtentKind::PendingBlock)
            .fold(0, |sum, block| sum.saturating_add(block.size))
    }

    /// How much of a range of addresses lies in the segments that we know.
    pub(crate) fn overlap(&self, range: &Range<u64>) -> u64 {
        let ends = self.segments.range(..range.end).rev().map(|(&at, it)| (at, at.saturating_add(it.size)));
        let touched = ends.take_while(|&(_, end)| end > range.start);
        touched.fold(0, |sum, (start, end)| sum.saturating_add(end.min(range.end) - start.max(range.start)))
    }

    /// The bytes of private pools that are in no block. `None` if we know of none, but may have missed some.
    pub fn private_free(&self) -> Option<u64> {
        let free_in = |(&start, segment): (&u64, &Extent<S>)| {
            let blocks = self.blocks.range(start..start.saturating_add(segment.size));
            blocks.fold(segment.size, |free, (_, block)| free.saturating_sub(block.size))
        };
        let private = self.segments.iter().filter(|(_, it)| it.private_pool.is_some());
        let free = private.map(free_in).fold(0, u64::saturating_add);
        (free > 0 || (self.names_private_pools && self.segment_bytes() == self.reserved)).then_some(free)
    }

    /// The longest stretch of one known segment of the ordinary pool that no known block takes.
    pub fn largest_free(&self) -> u64 {
        let in_segment = |(&start, segment): (&u64, &Extent<S>)| {
            let end = start.saturating_add(segment.size);
            let mut free_from = start;
            let mut largest = 0;
            for (&address, block) in self.blocks.range(start..end) {
                largest = largest.max(address.saturating_sub(free_from));
                free_from = address.saturating_add(block.size);
            }
            largest.max(end.saturating_sub(free_from))
        };
        self.segments.iter().filter(|(_, it)| it.private_pool.is_none()).map(in_segment).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extent(size: u64, kind: ExtentKind) -> Extent<()> {
        Extent { size, requested: size, stream: 0, private_pool: None, stack: None, kind }
    }

    fn segments(pool: &Pool<()>) -> Vec<(u64, u64)> {
        pool.segments.iter().map(|(&address, segment)| (address, segment.size)).collect()
    }

    #[test]
    fn expandable_segments_join_and_split_and_others_do_not() {
        let mut pool = Pool::default();
        for address in [100, 120, 110] {
            pool.add_segment(address, extent(10, ExtentKind::ExpandableSegment));
        }
        for address in [130, 140] {
            pool.add_segment(address, extent(10, ExtentKind::Segment));
        }
        assert_eq!(segments(&pool), [(100, 30), (130, 10), (140, 10)]);
        pool.remove_segment(105, 10);
        pool.remove_segment(130, 10);
        assert_eq!((segments(&pool), pool.reserved), (vec![(100, 5), (115, 15), (140, 10)], 30));
        pool.blocks.insert(117, extent(2, ExtentKind::Block));
        assert_eq!(pool.largest_free(), 11);
    }
}
