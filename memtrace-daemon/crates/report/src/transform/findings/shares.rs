//! Adding up what several processes, and several stacks, have contributed to one finding.

use std::{cmp::Reverse, collections::BTreeMap};

use super::sentence::own_line;
use crate::{model::process::traced_span, transform::digest::Digest};

/// What one stack has contributed.
#[derive(Clone, Copy)]
pub struct Part {
    pub stack: u32,
    pub bytes: u64,
}

/// What one process has contributed.
pub struct Share {
    pub process: u32,
    pub domain: u32,
    pub bytes: u64,
    /// They need not add up to `bytes`.
    pub parts: Vec<Part>,
}

/// What the stacks of one own line have contributed.
pub struct Line {
    /// As a sentence names it.
    pub name: String,
    pub bytes: u64,
    /// The stack that has contributed the most.
    pub largest: Part,
}

pub fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// The own line that has contributed the most.
pub fn largest_line<'a>(digest: &Digest, parts: impl IntoIterator<Item = &'a Part>) -> Option<Line> {
    let mut lines = BTreeMap::<_, (u64, Part)>::new();
    for &part in parts {
        let (bytes, largest) = lines.entry(own_line(digest, part.stack)).or_insert((0, part));
        *bytes = bytes.saturating_add(part.bytes);
        *largest = if part.bytes > largest.bytes { part } else { *largest };
    }
    let lines = lines.into_iter().map(|(name, (bytes, largest))| Line { name, bytes, largest });
    lines.max_by_key(|line| line.bytes)
}

/// The shares of those processes that ran at one time and had the most between them, largest first. A sum over
/// workers that replace each other would be more than the machine ever held.
pub fn at_one_time(digest: &Digest, mut shares: Vec<Share>) -> Vec<Share> {
    let snapshot = &digest.snapshot;
    let span = |share: &Share| traced_span(snapshot, &snapshot.processes[share.process as usize]);
    let changes = |share: &Share| {
        let bytes = i128::from(share.bytes);
        [(span(share).from_ns, Reverse(bytes)), (span(share).to_ns, Reverse(-bytes))]
    };
    let mut changes = Vec::from_iter(shares.iter().flat_map(changes));
    changes.sort_unstable();
    let sums = changes.into_iter().scan(0, |sum, (time, Reverse(change))| {
        *sum += change;
        Some((*sum, time))
    });
    let moment = sums.max().map_or(0, |(_, time)| time);
    shares.retain(|share| (span(share).from_ns..=span(share).to_ns).contains(&moment));
    shares.sort_by_key(|share| Reverse(share.bytes));
    shares
}
