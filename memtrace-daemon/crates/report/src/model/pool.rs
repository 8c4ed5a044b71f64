//! PyTorch's segments and blocks on one GPU, which can be taken back in time by undoing its events.

use std::{collections::BTreeMap, ops::Range};

use memtrace_proto::{Detail, detail::Kind};

/// Segments or blocks, by their addresses.
type Extents = BTreeMap<u64, Detail>;

pub fn end(it: &Detail) -> u64 {
    it.address.saturating_add(it.size)
}

/// The segment or block that an event is about.
pub fn extent_of(event: &Detail, kind: Kind) -> Detail {
    Detail { kind: kind.into(), time_ns: 0, thread: 0, total_allocated: 0, total_reserved: 0, ..*event }
}

#[derive(Clone, Default)]
pub struct PoolState {
    pub segments: Extents,
    pub blocks: Extents,
}

impl PoolState {
    /// As it is after the last event among one domain's details.
    pub fn at_end<'a>(details: impl IntoIterator<Item = &'a Detail>) -> Self {
        let mut state = Self::default();
        for &detail in details {
            match detail.kind() {
                Kind::Segment | Kind::ExpandableSegment => state.segments.insert(detail.address, detail),
                Kind::Block | Kind::PendingBlock => state.blocks.insert(detail.address, detail),
                _ => None,
            };
        }
        state
    }

    /// The segment that has all of a block or a range.
    pub fn segment_around(&self, inner: &Detail) -> Option<&Detail> {
        let (_, segment) = self.segments.range(..=inner.address).next_back()?;
        (inner.address < end(segment) && end(inner) <= end(segment)).then_some(segment)
    }

    pub fn blocks_in(&self, range: &Detail) -> impl Iterator<Item = &Detail> {
        self.blocks.range(range.address..end(range)).map(|(_, block)| block)
    }

    /// The parts of a range that are in no segment, from the last to the first.
    pub fn uncovered(&self, range: &Detail) -> Vec<Range<u64>> {
        let mut parts = Vec::new();
        let mut until = end(range);
        let before = self.segments.range(..until).rev().map(|(_, segment)| segment);
        for segment in before.take_while(|it| end(it) > range.address) {
            parts.push(end(segment)..until);
            until = segment.address;
        }
        parts.push(range.address..until);
        parts.retain(|part| !part.is_empty());
        parts
    }

    /// Takes a range out of the segments that it overlaps.
    fn unmap(&mut self, range: &Detail) {
        while let Some((_, &old)) =
            self.segments.range(..end(range)).next_back().filter(|(_, it)| end(it) > range.address)
        {
            self.segments.remove(&old.address);
            for (address, end) in [(old.address, range.address), (end(range), end(&old))] {
                let rest = (address < end).then(|| (address, Detail { address, size: end - address, ..old }));
                self.segments.extend(rest);
            }
        }
    }

    /// Adds a range to the segments, and joins it to its neighbours of the same kind, stream and pool.
    pub fn map(&mut self, mut range: Detail) {
        let key = |it: &Detail| (it.kind, it.stream, it.private_pool);
        let joins = |it: &Detail| key(it) == key(&range);
        let before = self.segments.range(..range.address).next_back().map(|(_, it)| *it);
        let before = before.filter(|it| joins(it) && end(it) == range.address);
        let after = self.segments.get(&end(&range)).copied().filter(joins);
        for neighbour in before.into_iter().chain(after) {
            self.segments.remove(&neighbour.address);
            range.address = range.address.min(neighbour.address);
            range.size = range.size.saturating_add(neighbour.size);
        }
        self.segments.insert(range.address, range);
    }

    pub fn undo(&mut self, event: &Detail) {
        let address = event.address;
        match event.kind() {
            Kind::Alloc => _ = self.blocks.remove(&address),
            Kind::FreeRequested => _ = self.blocks.insert(address, extent_of(event, Kind::Block)),
            Kind::FreeCompleted => _ = self.blocks.insert(address, extent_of(event, Kind::PendingBlock)),
            Kind::SegmentAlloc | Kind::SegmentMap => self.unmap(event),
            Kind::SegmentFree => _ = self.segments.insert(address, extent_of(event, Kind::Segment)),
            Kind::SegmentUnmap => self.map(extent_of(event, Kind::ExpandableSegment)),
            _ => {}
        }
    }

    pub fn segment_bytes(&self) -> u64 {
        self.segments.values().fold(0, |sum, it| it.size.saturating_add(sum))
    }

    /// The bytes in its blocks of one kind.
    pub fn block_bytes(&self, kind: Kind) -> u64 {
        self.blocks.values().filter(|it| it.kind() == kind).fold(0, |sum, it| it.size.saturating_add(sum))
    }

    /// The bytes in the segments of private pools that are in no block.
    pub fn private_free(&self) -> u64 {
        let free =
            |it: &Detail| self.blocks_in(it).fold(it.size, |free, block| free.saturating_sub(block.size));
        self.segments.values().filter(|it| it.private_pool.is_some()).map(free).fold(0, u64::saturating_add)
    }

    /// The same after each of these events, which are the last ones. Those that change nothing in it are left out.
    pub fn private_free_after<'a>(mut self, events: &[&'a Detail]) -> Vec<(&'a Detail, u64)> {
        let mut free = self.private_free();
        let mut history = Vec::new();
        for &event in events.iter().rev().filter(|it| it.private_pool.is_some()) {
            let after = free;
            let is_in_segment = self.segment_around(event).is_some();
            free = match event.kind() {
                Kind::Alloc if is_in_segment => free.saturating_add(event.size),
                Kind::FreeCompleted if is_in_segment => free.saturating_sub(event.size),
                Kind::SegmentFree | Kind::SegmentUnmap => free.saturating_add(event.size),
                Kind::SegmentAlloc | Kind::SegmentMap => free.saturating_sub(event.size),
                _ => continue,
            };
            history.push((event, after));
            self.undo(event);
        }
        history.reverse();
        history
    }
}
