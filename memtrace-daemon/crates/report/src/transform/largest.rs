//! Picking the stacks with the highest peaks out of a packed snapshot, without unpacking the others.

use std::{cmp::Reverse, collections::BTreeMap, hash::BuildHasher};

use hashbrown::{DefaultHashBuilder, HashMap, HashSet};
use memtrace_proto::{Counters, Detail, Packed, Snapshot, Stack, Usage, detail::Kind};

use super::fold::{FrameClass, Frames, keep_visible};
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
    let guessed = largest.iter().filter(|share| share.by_frame_pointers).map(|share| share.stack).collect();
    add_stacks(&mut snapshot, packed, &guessed);
    snapshot
}

/// Gives a snapshot the stacks of `packed` that it refers to, and their frames, and renumbers them. The `guessed` ones
/// stand for some that were walked by frame pointers.
fn add_stacks(snapshot: &mut Snapshot, packed: &Packed, guessed: &HashSet<u32>) {
    let of_details = snapshot.details.iter_mut().filter_map(|detail| detail.stack.as_mut());
    let usages = snapshot.usages.iter_mut().map(|usage| &mut usage.stack);
    let mut wanted = renumber(usages.chain(of_details).collect()).into_iter().peekable();
    packed.for_each_stack(|index, stack| {
        if wanted.next_if_eq(&index).is_some() {
            let by_frame_pointers = stack.by_frame_pointers || guessed.contains(&index);
            snapshot.stacks.push(Stack { by_frame_pointers, ..stack.clone() });
        }
    });
    let wanted = renumber(snapshot.stacks.iter_mut().flat_map(|stack| &mut stack.frames).collect());
    let frames = (0..).zip(packed.frames()).filter(|(index, _)| wanted.binary_search(index).is_ok());
    snapshot.frames = frames.map(|(_, frame)| frame).collect();
}

/// Returns the distinct `indexes` in order, and makes each an index into that list.
fn renumber(indexes: Vec<&mut u32>) -> Vec<u32> {
    let mut distinct = Vec::from_iter(indexes.iter().map(|index| **index));
    distinct.sort_unstable();
    distinct.dedup();
    indexes.into_iter().for_each(|index| *index = distinct.partition_point(|it| it < index) as u32);
    distinct
}

#[cfg(test)]
mod tests {
    use memtrace_proto::{Frame, frame, sample::sample};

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
