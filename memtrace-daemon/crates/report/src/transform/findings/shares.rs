//! Adding up what several processes have contributed to one finding.

use std::cmp::Reverse;

use super::holders::{self, Holder};
use crate::{
    display::units::bytes,
    model::{process::traced_span, timeline::most_at_once},
    transform::digest::Digest,
};

/// What one process has contributed.
pub struct Share {
    pub process: u32,
    pub domain: u32,
    pub bytes: u64,
    /// Stacks and their bytes, which need not add up to those.
    pub parts: Vec<(u32, u64)>,
}

pub fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// The own line that has contributed the most.
pub fn largest_line(digest: &Digest, shares: &[Share]) -> Option<Holder> {
    holders::largest(digest, shares.iter().flat_map(|share| &share.parts).copied())
}

/// Such as `80.0 MiB of it `, or nothing if the line accounts for nearly all.
pub fn part_of(line: Holder, whole: u64) -> String {
    if line.bytes >= whole - whole / 10 { String::new() } else { format!("{} of it ", bytes(line.bytes)) }
}

/// The shares of those processes that ran at one time and had the most between them, largest first. A sum over
/// workers that replace each other would be more than the machine ever held.
pub fn at_one_time(digest: &Digest, mut shares: Vec<Share>) -> Vec<Share> {
    let snapshot = &digest.snapshot;
    let span = |share: &Share| traced_span(snapshot, &snapshot.processes[share.process as usize]);
    let (moment, _) = most_at_once(shares.iter().map(|share| (span(share), share.bytes)));
    shares.retain(|share| (span(share).from_ns..=span(share).to_ns).contains(&moment));
    shares.sort_by_key(|share| Reverse(share.bytes));
    shares
}
