//! One device of PyTorch's caching allocator: its blocks, the segments that they are cut from, and what has
//! lately happened to them.

use std::collections::{BTreeMap, VecDeque};

/// The most events that are kept for one device.
const MAX_EVENTS: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    SegmentAlloc,
    SegmentFree,
    SegmentMap,
    SegmentUnmap,
    OutOfMemory,
}

/// A block or a segment.
#[derive(Clone, Debug)]
pub struct Extent<S> {
    pub size: u64,
    /// For a block, the size that was asked for.
    pub requested: u64,
    pub stream: u64,
    pub stack: Option<S>,
    /// A block that is freed but still in use by a stream; or a segment that can grow.
    pub special: bool,
}

#[derive(Clone, Debug)]
pub struct Event<S> {
    pub time: u64,
    pub thread: u32,
    pub action: Action,
    /// For running out of memory, the device's free bytes.
    pub address: u64,
    pub extent: Extent<S>,
    /// The totals after it.
    pub allocated: u64,
    pub reserved: u64,
}

#[derive(Clone)]
pub struct Pool<S> {
    /// As PyTorch last reported it. After a lost free, the books have more.
    pub allocated: u64,
    pub reserved: u64,
    pub blocks: BTreeMap<u64, Extent<S>>,
    pub segments: BTreeMap<u64, Extent<S>>,
    pub events: VecDeque<Event<S>>,
    pub dropped_events: u64,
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
        }
    }
}

impl<S: Clone> Pool<S> {
    pub fn record(&mut self, event: Event<S>) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
            self.dropped_events += 1;
        }
        self.events.push_back(event);
    }

    /// An expandable segment joins those of its stream that it touches.
    pub fn add_segment(&mut self, mut address: u64, mut segment: Extent<S>) {
        self.reserved = self.reserved.saturating_add(segment.size);
        let stream = segment.stream;
        let joins = |other: &Extent<S>| segment.special && other.special && other.stream == stream;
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
        (address, segment.size) = (start, (end - start).saturating_add(after.unwrap_or(0)));
        self.segments.insert(address, segment);
    }

    /// Takes the range out of whichever segments it touches. It may be one that we never saw.
    pub fn remove_segment(&mut self, address: u64, size: u64) {
        self.reserved = self.reserved.saturating_sub(size);
        let end = address.saturating_add(size);
        while let Some((&start, old)) = self.segments.range(..end).next_back()
            && start.saturating_add(old.size) > address
        {
            let (old, old_end) = (old.clone(), start.saturating_add(old.size));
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
    pub fn weight(&self) -> usize {
        self.events.len() * size_of::<Event<S>>() + (self.blocks.len() + self.segments.len()) * 96
    }

    pub fn segment_bytes(&self) -> u64 {
        self.segments.values().fold(0, |sum, segment| sum.saturating_add(segment.size))
    }

    pub fn pending_bytes(&self) -> u64 {
        self.blocks
            .values()
            .filter(|block| block.special)
            .fold(0, |sum, block| sum.saturating_add(block.size))
    }

    /// The longest stretch of one known segment that no known block takes.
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
        self.segments.iter().map(in_segment).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extent(size: u64, special: bool) -> Extent<()> {
        Extent { size, requested: size, stream: 0, stack: None, special }
    }

    fn segments(pool: &Pool<()>) -> Vec<(u64, u64)> {
        pool.segments.iter().map(|(&address, segment)| (address, segment.size)).collect()
    }

    #[test]
    fn expandable_segments_join_and_split_and_others_do_not() {
        let mut pool = Pool::default();
        for (address, expandable) in [(100, true), (120, true), (110, true), (130, false), (140, false)] {
            pool.add_segment(address, extent(10, expandable));
        }
        assert_eq!(segments(&pool), [(100, 30), (130, 10), (140, 10)]);
        pool.remove_segment(105, 10);
        pool.remove_segment(130, 10);
        assert_eq!((segments(&pool), pool.reserved), (vec![(100, 5), (115, 15), (140, 10)], 30));
        pool.blocks.insert(117, extent(2, false));
        assert_eq!(pool.largest_free(), 11);
    }
}
