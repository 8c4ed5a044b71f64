//! Rebuilding the allocator's map of one GPU, in which segments are wholly covered by blocks.

use std::collections::BTreeMap;

use memtrace_proto::{Detail, Domain, detail::Kind};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BlockState {
    Allocated,
    /// Freed, and still in use by a stream.
    PendingFree,
    Free,
}

/// Memory that the allocator has from CUDA, and the blocks that are in use in it.
pub struct Segment {
    pub detail: Detail,
    /// In order of address.
    pub blocks: Vec<Detail>,
}

fn end(detail: &Detail) -> u64 {
    detail.address.saturating_add(detail.size)
}

impl Segment {
    /// Its blocks in order, with a free block in each space between them.
    pub fn all_blocks(&self) -> Vec<(BlockState, Detail)> {
        let free = |from: u64, to: u64| {
            (to > from)
                .then(|| (BlockState::Free, Detail { address: from, size: to - from, ..Detail::default() }))
        };
        let mut all = Vec::new();
        let mut free_from = self.detail.address;
        for block in &self.blocks {
            all.extend(free(free_from, block.address));
            let is_pending = block.kind() == Kind::PendingBlock;
            all.push((if is_pending { BlockState::PendingFree } else { BlockState::Allocated }, *block));
            free_from = end(block);
        }
        all.extend(free(free_from, end(&self.detail)));
        all
    }
}

/// The segments among one device's details, in order of address.
pub fn segments(details: &[&Detail]) -> Vec<Segment> {
    let mut segments = BTreeMap::new();
    for &&detail in details.iter().filter(|it| matches!(it.kind(), Kind::Segment | Kind::ExpandableSegment)) {
        segments.insert(detail.address, Segment { detail, blocks: Vec::new() });
    }
    for &&block in details.iter().filter(|it| matches!(it.kind(), Kind::Block | Kind::PendingBlock)) {
        match segments.range_mut(..=block.address).next_back() {
            Some((_, segment)) if end(&block) <= end(&segment.detail) => segment.blocks.push(block),
            // Its real segment is older than the trace. The format needs one, so it gets one of its own size.
            _ => {
                let detail = Detail { kind: Kind::Segment.into(), ..block };
                segments.insert(block.address, Segment { detail, blocks: vec![block] });
            }
        }
    }
    segments.into_values().collect()
}

/// A made-up segment for what was reserved and allocated before the trace began, so that the totals are PyTorch's.
pub fn older_than_trace(domain: &Domain, known: &[Segment]) -> Option<Segment> {
    let allocated = domain.pool?.unseen_bytes;
    let reserved = known.iter().fold(domain.reserved_bytes?, |rest, it| rest.saturating_sub(it.detail.size));
    let size = reserved.max(allocated);
    let detail =
        |kind: Kind, size| Detail { kind: kind.into(), size, requested_size: size, ..Detail::default() };
    let blocks = Vec::from_iter((allocated > 0).then(|| detail(Kind::Block, allocated)));
    (size > 0).then(|| Segment { detail: detail(Kind::Segment, size), blocks })
}
