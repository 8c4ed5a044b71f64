//! Rebuilding the allocator's map of one GPU, in which segments are wholly covered by blocks.

use memtrace_proto::{Detail, detail::Kind};

use crate::model::pool::{PoolState, end};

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

/// In order of address.
pub fn segments(state: &PoolState) -> impl Iterator<Item = Segment> {
    state
        .segments
        .values()
        .map(|&detail| Segment { detail, blocks: state.blocks_in(&detail).copied().collect() })
}
