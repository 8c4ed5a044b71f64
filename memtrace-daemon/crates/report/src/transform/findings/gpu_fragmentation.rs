//! PyTorch has reserved much of a GPU that it can't use, because live blocks split it into small pieces.

use std::cmp::Reverse;

use memtrace_proto::{Detail, Domain, detail};

use super::{
    Finding, Kind, holders,
    out_of_memory::latest_errors,
    sentence::{line_and_caller, who},
};
use crate::{
    display::units::bytes,
    model::{process::traced_span, timeline::resample},
    transform::digest::Digest,
};

/// Less than this is not worth a finding.
const MIN_BYTES: u64 = 128 << 20;
/// Nor is less than one in so many of the reserved bytes.
const MIN_SHARE: u64 = 4;

const NEXT_STEP: &str = "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.";

/// One finding, for the device that is worst off.
pub fn find(digest: &Digest) -> Vec<Finding> {
    let pools = (0..).zip(&digest.snapshot.processes).flat_map(|(process, it)| {
        (0..)
            .zip(&it.domains)
            .filter(|(_, it)| it.pool.is_some())
            .map(move |(index, it)| (process, index, it))
    });
    let idle = pools.filter_map(|(process, index, domain)| lying_idle(digest, process, index, domain));
    Vec::from_iter(at_an_error(digest).or_else(|| idle.min_by_key(|it| Reverse(it.bytes))))
}

/// PyTorch gives back every segment that is wholly free before it fails. So what was free then was between live blocks.
/// That doesn't hold for private pools, nor while a graph is being captured.
fn at_an_error(digest: &Digest) -> Option<Finding> {
    let free = |it: &Detail| {
        it.total_reserved.saturating_sub(it.total_allocated).saturating_sub(it.private_pool_bytes())
    };
    let mut requests =
        latest_errors(digest).into_iter().map(|it| it.request).filter(|it| it.private_pool.is_none());
    // Some is always free, in the segments for small blocks. A request that is smaller still has simply found the GPU full.
    let request = requests.find(|it| free(it) >= it.size && free(it) >= it.total_reserved / 10)?;
    let domain = &digest.snapshot.processes[request.process as usize].domains[request.domain as usize];
    let mut text = format!(
        "{} had {} free in PyTorch's {} on {} when its request for {} failed, but in no piece that the request could \
         use.",
        who(&digest.snapshot, &[request.process]),
        bytes(free(request)),
        bytes(request.total_reserved),
        domain.device.as_deref().unwrap_or("a GPU"),
        bytes(request.size)
    );
    if request.private_pool_bytes.is_none() {
        text += " That includes any private pools (CUDA graphs, MemPool): PyTorch's own error says how much is in those, and the next step is for the rest.";
    }
    Some(finding(digest, request.process, request.domain, free(request), text))
}

/// Free pieces that the process has had no use for in the last half of its trace. Those that a training step takes
/// again each time are not lost.
fn lying_idle(digest: &Digest, process: u32, index: u32, domain: &Domain) -> Option<Finding> {
    let reserved = domain.reserved_bytes?;
    let span = traced_span(&digest.snapshot, &digest.snapshot.processes[process as usize]);
    let lately = resample(domain.timeline.as_ref()?, span, 2)[1];
    let pinned = pins(digest, process, index).into_iter().fold(0, |sum, it| it.1.saturating_add(sum));
    let idle = pinned.min(reserved.saturating_sub(lately));
    let largest = domain.pool?.largest_free_bytes?;
    if idle < MIN_BYTES.max(reserved / MIN_SHARE) || largest > idle / 4 {
        return None;
    }
    let text = format!(
        "{} has {} free in PyTorch's {} on {}, but in pieces of at most {}, which it can't give back.",
        who(&digest.snapshot, &[process]),
        bytes(pinned),
        bytes(reserved),
        domain.device.as_deref().unwrap_or("a GPU"),
        bytes(largest)
    );
    Some(finding(digest, process, index, idle, text))
}

/// Adds the line that pins the free pieces, if they are still there, and the next step.
fn finding(digest: &Digest, process: u32, domain: u32, size: u64, mut text: String) -> Finding {
    let pins = pins(digest, process, domain).into_iter().filter_map(|(stack, free)| Some((stack?, free)));
    let pin = holders::largest(digest, pins).filter(|it| it.bytes >= size / 2);
    if let Some(pin) = pin {
        text += &format!(" Blocks from {} lie between them.", line_and_caller(digest, pin));
    }
    Finding {
        kind: Kind::GpuFragmentation,
        processes: vec![process],
        domain: Some(domain),
        bytes: size,
        text: format!("{text} {NEXT_STEP}"),
        stack: pin.map(|it| it.stack),
    }
}

/// The stack of each live block, and an equal share of the free bytes of its segment. An expandable segment can give
/// its free pages back, so its blocks pin nothing. A private pool keeps its segments whatever is in them.
fn pins(digest: &Digest, process: u32, domain: u32) -> Vec<(Option<u32>, u64)> {
    use detail::Kind::{Block, PendingBlock, Segment};
    let details = || digest.snapshot.details.iter().filter(|it| (it.process, it.domain) == (process, domain));
    let mut blocks = Vec::from_iter(details().filter(|it| matches!(it.kind(), Block | PendingBlock)));
    blocks.sort_by_key(|it| it.address);
    let mut pins = Vec::new();
    for segment in details().filter(|it| it.kind() == Segment && it.private_pool.is_none()) {
        let from = |address: u64| blocks.partition_point(|it| it.address < address);
        let inside = &blocks[from(segment.address)..from(segment.address.saturating_add(segment.size))];
        let free = inside.iter().fold(segment.size, |free, it| free.saturating_sub(it.size));
        pins.extend(inside.iter().map(|it| (it.stack, free / inside.len() as u64)));
    }
    pins
}

#[cfg(test)]
mod tests {
    use memtrace_proto::{Pool, PrivatePool, Snapshot};

    use super::*;
    use crate::model::made_up::{MIB, add_usage, job, python, timeline};

    /// Fifty segments of 20 MiB, of which `pinned` have a block of 2 MiB. `highs` has each second's most, in MiB.
    fn pool(pinned: u64, highs: [u64; 4]) -> Snapshot {
        let mut snapshot = job("python serve.py", 4);
        let points = highs.map(|high| (high * MIB, pinned * 2 * MIB));
        add_usage(&mut snapshot, "torch", &[python("cache", "/job/serve.py")], timeline(points));
        let domain = &mut snapshot.processes[0].domains[0];
        domain.device = Some("cuda:0".into());
        domain.reserved_bytes = Some(1000 * MIB);
        domain.pool = Some(Pool { largest_free_bytes: Some(18 * MIB), ..Pool::default() });
        let at = |kind: detail::Kind, size: u64| {
            move |n: u64| Detail {
                kind: kind.into(),
                stack: Some(0),
                address: n * 20 * MIB,
                size,
                ..Detail::default()
            }
        };
        snapshot.details.extend((0..50).map(at(detail::Kind::Segment, 20 * MIB)));
        snapshot.details.extend((0..pinned).map(at(detail::Kind::Block, 2 * MIB)));
        snapshot
    }

    fn texts(snapshot: &Snapshot) -> Vec<String> {
        find(&Digest::of(snapshot, &[])).into_iter().map(|it| it.text).collect()
    }

    #[test]
    fn names_the_blocks_that_split_the_segments() {
        assert_eq!(
            texts(&pool(50, [1000, 100, 100, 100])),
            [
                "pid 100 (python serve.py) has 900 MiB free in PyTorch's 0.98 GiB on cuda:0, but in pieces of at most \
              18.0 MiB, which it can't give back. Blocks from cache (serve.py:7) lie between them. Try \
              PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            ]
        );
    }

    #[test]
    fn pieces_that_each_step_uses_and_segments_that_are_wholly_free_are_healthy() {
        assert_eq!(texts(&pool(50, [950, 950, 950, 950])), [""; 0]);
        assert_eq!(texts(&pool(2, [1000, 4, 4, 4])), [""; 0]);
    }

    #[test]
    fn what_private_pools_keep_is_no_fragmentation() {
        let mut snapshot = pool(50, [1000, 100, 100, 100]);
        snapshot
            .details
            .iter_mut()
            .for_each(|it| it.private_pool = Some(PrivatePool { first: 1, second: 0 }));
        snapshot.details.push(Detail {
            kind: detail::Kind::Error.into(),
            size: 200 * MIB,
            total_allocated: 100 * MIB,
            total_reserved: 1000 * MIB,
            private_pool_bytes: Some(900 * MIB),
            ..Detail::default()
        });
        assert_eq!(texts(&snapshot), [""; 0]);
    }

    #[test]
    fn an_error_counts_if_the_free_pieces_would_have_held_the_request() {
        let with_error = |size: u64, allocated: u64| {
            let mut snapshot = pool(0, [1000; 4]);
            let (size, total_allocated, total_reserved) = (size * MIB, allocated * MIB, 1000 * MIB);
            let kind = detail::Kind::Error.into();
            snapshot.details.push(Detail {
                kind,
                size,
                total_allocated,
                total_reserved,
                ..Detail::default()
            });
            texts(&snapshot)
        };
        assert!(with_error(200, 500)[0].contains("had 500 MiB free"));
        assert_eq!(with_error(600, 500), [""; 0]);
        assert_eq!(with_error(2, 990), [""; 0]);
    }
}
