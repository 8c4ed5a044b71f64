//! Picking the stacks with the highest peaks out of a packed snapshot, without unpacking the others.

use std::{cmp::Reverse, collections::BTreeMap, hash::BuildHasher};

use hashbrown::{DefaultHashBuilder, HashMap};
use memtrace_proto::{Counters, Detail, Packed, Snapshot, Usage, detail::Kind};

use super::{
    digest::add_stacks,
    fold::{FrameClass, Frames, keep_visible},
};
use crate::model::view::{Amount, View};

/// A usage's share of its domain's peak, or the sum of several.
struct Share {
    process: u32,
    domain: u32,
    /// The first of the stacks that are summed.
    stack: u32,
    /// Index into the list of kinds.
    kind: u32,
    peak: Amount,
    by_frame_pointers: bool,
}

/// The usages that held anything at the peak, and their kinds.
fn shares(packed: &Packed) -> (Vec<Share>, Vec<String>) {
    let mut shares = Vec::new();
    let mut kinds = HashMap::new();
    packed.for_each_usage(|usage| {
        let peak = View::Peak.of(usage.counters);
        if peak != Amount::default() {
            let next = kinds.len() as u32;
            let kind = *kinds.entry_ref(usage.kind.as_str()).or_insert(next);
            let Usage { process, domain, stack, .. } = *usage;
            shares.push(Share { process, domain, stack, kind, peak, by_frame_pointers: false });
        }
    });
    let by_index: BTreeMap<_, _> = kinds.into_iter().map(|(kind, index)| (index, kind)).collect();
    (shares, by_index.into_values().collect())
}

/// Sums the shares whose stacks look the same once they are folded.
fn sum_alike(packed: &Packed, mut shares: Vec<Share>) -> Vec<Share> {
    let classes = Vec::from_iter(packed.frames().map(|frame| FrameClass::of(&frame)));
    shares.sort_by_key(|share| share.stack);
    let mut rest = shares.into_iter().peekable();
    let mut sums = Vec::<Share>::new();
    let mut places = HashMap::new();
    let hasher = DefaultHashBuilder::default();
    let mut visible = Vec::new();
    packed.for_each_stack(|index, stack| {
        if rest.peek().is_none_or(|share| share.stack != index) {
            return;
        }
        visible.clone_from(&stack.frames);
        keep_visible(&mut visible, &classes, Frames::Merged);
        // The frames themselves would take most of the memory that this module is there to save.
        let look = hasher.hash_one((&visible, &stack.truncation));
        while let Some(share) = rest.next_if(|share| share.stack == index) {
            let place =
                *places.entry((share.process, share.domain, share.kind, look)).or_insert(sums.len() as u32);
            match sums.get_mut(place as usize) {
                Some(sum) => sum.peak = sum.peak.saturating_add(share.peak),
                None => sums.push(share),
            }
            sums[place as usize].by_frame_pointers |= stack.by_frame_pointers;
        }
    });
    sums
}

/// A snapshot with every process, its out-of-memory errors, and the `limit` stacks of each of its domains that have the
/// highest peaks under [`Frames::Merged`]. They are not folded yet, and their only figure is the peak.
pub fn largest_at_peak(packed: &Packed, limit: usize) -> Snapshot {
    let (shares, kinds) = shares(packed);
    let mut sums = sum_alike(packed, shares);
    sums.sort_unstable_by_key(|it| (it.process, it.domain, Reverse(it.peak), it.stack, it.kind));
    let by_domain = sums.chunk_by(|a, b| (a.process, a.domain) == (b.process, b.domain));
    let largest = Vec::from_iter(by_domain.flat_map(|domain| domain.iter().take(limit)));
    let usage = |share: &&Share| Usage {
        process: share.process,
        domain: share.domain,
        stack: share.stack,
        kind: kinds[share.kind as usize].clone(),
        counters: Some(Counters {
            peak_bytes: share.peak.bytes,
            peak_count: share.peak.count,
            ..Counters::default()
        }),
        ..Usage::default()
    };
    let is_of_error = |detail: &Detail| matches!(detail.kind(), Kind::Error | Kind::LiveAtError);
    let mut snapshot = Snapshot {
        usages: largest.iter().map(usage).collect(),
        details: packed.details().filter(is_of_error).collect(),
        ..packed.head()
    };
    let kept = add_stacks(&mut snapshot, packed);
    let frames = (0..).zip(packed.frames()).filter(|(index, _)| kept.binary_search(index).is_ok());
    snapshot.frames = frames.map(|(_, frame)| frame).collect();
    for (usage, share) in snapshot.usages.iter().zip(largest) {
        // The stack stands for all those that were summed.
        snapshot.stacks[usage.stack as usize].by_frame_pointers |= share.by_frame_pointers;
    }
    snapshot
}

#[cfg(test)]
mod tests {
    use memtrace_proto::{Frame, Stack, frame, sample::sample};

    use super::*;
    use crate::text::{write_packed_summary, write_summary};

    #[test]
    fn the_summary_is_that_of_the_whole_snapshot() {
        let frame = |n: u32| Frame {
            kind: if n < 4 { frame::Kind::Python } else { frame::Kind::Native }.into(),
            function: Some(format!("f{n}")),
            internal: n > 6,
            ..Frame::default()
        };
        let stack = |n: u32| Stack {
            frames: vec![7 + n % 13, 4 + n % 3, n % 4, 7 + n % 11],
            by_frame_pointers: n == 1400,
            ..Stack::default()
        };
        let usage = |n: u32| Usage {
            process: n % 2,
            stack: n / 2,
            counters: Some(Counters {
                peak_bytes: (n * n % 977).into(),
                peak_count: 1,
                ..Counters::default()
            }),
            ..Usage::default()
        };
        let snapshot = Snapshot {
            frames: (0..20).map(frame).collect(),
            stacks: (0..1500).map(stack).collect(),
            usages: (0..3000).map(usage).collect(),
            details: vec![Detail { kind: Kind::Error.into(), stack: Some(777), ..Detail::default() }],
            ..sample()
        };
        let packed = Packed::from(snapshot.clone());
        assert_eq!(largest_at_peak(&packed, 3).usages.len(), 6);
        let mut expected = Vec::new();
        let mut found = Vec::new();
        write_summary(&snapshot, &mut expected).unwrap();
        write_packed_summary(&packed, &mut found).unwrap();
        assert_eq!(String::from_utf8(found), String::from_utf8(expected));
    }
}
