//! What an image holds on each GPU, with every byte counted once.
//!
//! PyTorch's segments are blocks of CUDA's too. Which those are goes by their addresses, since a pluggable allocator makes
//! its calls from a library of its own, and may map new memory under a segment at any time.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{Caller, Domain, Memory, Uuid};
use crate::FileId;

/// One GPU, as one image uses it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// The image's own number for it. `None` stands for all whose number is not known.
    pub device: Option<u32>,
    /// If it is known.
    pub uuid: Option<Uuid>,
    /// The live blocks of CUDA's, and those of PyTorch's segments that are older than the trace.
    pub counted: u64,
    /// The live bytes that are not PyTorch's, by the path of the code that has asked for them, largest first.
    pub outside: Vec<(Option<String>, u64)>,
}

impl Gpu {
    /// The sum of [`Self::outside`].
    pub fn outside_bytes(&self) -> u64 {
        self.outside.iter().fold(0, |sum, (_, bytes)| sum.saturating_add(*bytes))
    }
}

#[derive(Default)]
struct Tally {
    in_blocks: u64,
    /// What PyTorch has reserved, and we have seen neither a segment nor a block for.
    unseen: u64,
    outside: BTreeMap<Option<FileId>, u64>,
}

impl Memory {
    /// In the order of their numbers. `path_of` names a file.
    pub fn gpus(&self, path_of: impl Fn(FileId) -> Option<String>) -> Vec<Gpu> {
        let mut tallies = BTreeMap::<Option<u32>, Tally>::new();
        let mut pools = Vec::new();
        tallies.extend(self.driver.contexts.values().map(|&device| (Some(device), Tally::default())));
        for (domain, books) in &self.devices {
            match *domain {
                Domain::Torch(device) => {
                    pools.push((device, &books.pool));
                    tallies.entry(Some(device)).or_default().unseen =
                        books.pool.reserved.saturating_sub(books.pool.segment_bytes());
                }
                Domain::Cuda(device @ Some(_)) => _ = tallies.entry(device).or_default(),
                _ => {}
            }
        }
        let mapped = self.driver.handles.ranges();
        for (&key, block) in &self.driver.blocks {
            let own = key..key.saturating_add(block.size);
            let ranges = mapped.get(&key).map_or(std::slice::from_ref(&own), Vec::as_slice);
            let overlaps = pools.iter().map(|(device, pool)| {
                (*device, ranges.iter().map(|range| pool.overlap(range)).fold(0, u64::saturating_add))
            });
            let in_segments = overlaps.into_iter().find(|&(_, bytes)| bytes > 0);
            let tally = tallies.entry(block.device.or(in_segments.map(|(device, _)| device))).or_default();
            tally.in_blocks = tally.in_blocks.saturating_add(block.size);
            let rest = block.size.saturating_sub(in_segments.map_or(0, |(_, bytes)| bytes));
            match block.caller {
                Caller::Torch => tally.unseen = tally.unseen.saturating_sub(rest),
                // A pluggable allocator has woken a segment that is older than the trace.
                Caller::Other(_)
                    if rest <= tally.unseen
                        && ranges.iter().any(|it| self.driver.handles.was_in_use(it.start)) =>
                {
                    tally.unseen -= rest
                }
                Caller::Other(file) if rest > 0 => {
                    let held = tally.outside.entry(file).or_default();
                    *held = held.saturating_add(rest);
                }
                Caller::Other(_) => {}
            }
        }
        let gpu = |(device, tally): (Option<u32>, Tally)| {
            let named = tally.outside.into_iter().map(|(file, bytes)| (file.and_then(&path_of), bytes));
            let mut outside = Vec::from_iter(named);
            outside.sort_by_key(|&(_, bytes)| Reverse(bytes));
            let uuid = device.and_then(|device| self.driver.uuids.get(&device).copied());
            Gpu { device, uuid, counted: tally.in_blocks.saturating_add(tally.unseen), outside }
        };
        tallies.into_iter().map(gpu).collect()
    }
}
