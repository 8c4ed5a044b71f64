//! Removing duplicate and unused entries from a snapshot's lists, and keeping the indexes into them right.

use hashbrown::HashMap;
use memtrace_proto::{Frame, Snapshot, Usage};

use crate::model::sum::sum_usages;

/// Keeps the items that are `wanted`. Returns the new index for each old one, or `None` if that item is gone.
pub fn retain_indexed<T>(items: &mut Vec<T>, mut wanted: impl FnMut(usize, &T) -> bool) -> Vec<Option<u32>> {
    let mut new_indexes = Vec::new();
    let mut kept = 0..;
    items.retain(|item| {
        let index = wanted(new_indexes.len(), item).then(|| kept.next()).flatten();
        new_indexes.push(index);
        index.is_some()
    });
    new_indexes
}

/// Returns the distinct `indexes` in order, and makes each an index into that list.
pub fn renumber(indexes: Vec<&mut u32>) -> Vec<u32> {
    let mut distinct = Vec::from_iter(indexes.iter().map(|index| **index));
    distinct.sort_unstable();
    distinct.dedup();
    indexes.into_iter().for_each(|index| *index = distinct.partition_point(|it| it < index) as u32);
    distinct
}

/// Makes the stacks use one frame for all those with the same `key`, and then removes duplicate stacks.
///
/// The last such frame is the one that stays, so a diff shows the paths of the later snapshot.
pub fn dedup_frames(snapshot: &mut Snapshot, key: impl Fn(&Frame) -> Frame) {
    let mut last_with = HashMap::new();
    let backwards = snapshot.frames.iter().enumerate().rev();
    let mut canonical: Vec<_> =
        backwards.map(|(index, frame)| *last_with.entry(key(frame)).or_insert(index as u32)).collect();
    canonical.reverse();
    snapshot.stacks.iter_mut().flat_map(|it| &mut it.frames).for_each(|it| *it = canonical[*it as usize]);
    dedup_stacks(snapshot);
}

/// Makes the usages use one stack for all those with the same frames, and then sums duplicate usages.
pub fn dedup_stacks(snapshot: &mut Snapshot) {
    let mut first_with = HashMap::new();
    let canonical: Vec<_> = (snapshot.stacks.iter().enumerate())
        .map(|(index, it)| *first_with.entry((&it.frames, &it.truncation)).or_insert(index))
        .collect();
    drop(first_with);
    for (index, &first) in canonical.iter().enumerate() {
        snapshot.stacks[first].by_frame_pointers |= snapshot.stacks[index].by_frame_pointers;
    }
    snapshot.usages.iter_mut().for_each(|usage| usage.stack = canonical[usage.stack as usize] as u32);
    dedup_usages(snapshot);
}

/// Sums usages, so that one is left for each process, domain, stack and kind.
pub fn dedup_usages(snapshot: &mut Snapshot) {
    fn key(usage: &Usage) -> (u32, u32, u32, &str) {
        (usage.process, usage.domain, usage.stack, &usage.kind)
    }
    let mut usages = std::mem::take(&mut snapshot.usages);
    usages.sort_by(|a, b| key(a).cmp(&key(b)));
    let join = |same: &mut [Usage]| match same {
        [only] => std::mem::take(only),
        _ => sum_usages(&Vec::from_iter(&*same)),
    };
    snapshot.usages = usages.chunk_by_mut(|a, b| key(a) == key(b)).map(join).collect();
}

/// Removes the stacks and frames that nothing refers to. A file that is saved for one process must not reveal what
/// the others ran.
pub fn drop_unused_stacks(snapshot: &mut Snapshot) {
    let mut used = vec![false; snapshot.stacks.len()];
    let of_details = snapshot.details.iter_mut().filter_map(|detail| detail.stack.as_mut());
    let references: Vec<_> =
        snapshot.usages.iter_mut().map(|usage| &mut usage.stack).chain(of_details).collect();
    references.iter().for_each(|stack| used[**stack as usize] = true);
    let stacks = retain_indexed(&mut snapshot.stacks, |index, _| used[index]);
    references.into_iter().for_each(|stack| *stack = stacks[*stack as usize].unwrap_or_default());

    let mut used = vec![false; snapshot.frames.len()];
    snapshot.stacks.iter().flat_map(|stack| &stack.frames).for_each(|&frame| used[frame as usize] = true);
    let frames = retain_indexed(&mut snapshot.frames, |index, _| used[index]);
    for frame in snapshot.stacks.iter_mut().flat_map(|stack| &mut stack.frames) {
        *frame = frames[*frame as usize].unwrap_or_default();
    }
}

#[cfg(test)]
mod tests {
    use memtrace_proto::Counters;

    use super::*;

    #[test]
    fn joining_sums_timelines_weighs_ages_and_keeps_kinds_apart() {
        let usage = |kind: &str, live_bytes, age, start| Usage {
            kind: kind.into(),
            counters: Some(Counters { live_bytes, ..Counters::default() }),
            live_age_ns: Some(age),
            timeline: Some(memtrace_proto::Timeline {
                interval_ns: 1,
                start_ns: vec![start],
                max_bytes: vec![live_bytes],
                end_bytes: vec![live_bytes],
            }),
            ..Usage::default()
        };
        let usages = vec![usage("file", 30, 10, 1), usage("shared", 7, 7, 7), usage("file", 10, 50, 4)];
        let mut snapshot = Snapshot { usages, ..Snapshot::default() };
        dedup_usages(&mut snapshot);
        let [file, shared] = &snapshot.usages[..] else { panic!() };
        assert_eq!((file.live_age_ns, &file.timeline.as_ref().unwrap().end_bytes), (Some(20), &vec![30, 40]));
        assert_eq!(*shared, usage("shared", 7, 7, 7));
    }
}
