//! PyTorch's segments and blocks as they were at the end of a window, found by undoing its later events.

use std::collections::BTreeMap;

use memtrace_proto::{Detail, Domain, Pool, Snapshot, detail::Kind};

use crate::model::{gpu::action_name, timeline::TimeSpan};

/// Segments or blocks, by their addresses.
type Extents = BTreeMap<u64, Detail>;

fn end(it: &Detail) -> u64 {
    it.address.saturating_add(it.size)
}

/// Takes a range out of the segments that it overlaps.
fn unmap(segments: &mut Extents, range: &Detail) {
    while let Some((_, &old)) =
        segments.range(..end(range)).next_back().filter(|(_, it)| end(it) > range.address)
    {
        segments.remove(&old.address);
        for (address, end) in [(old.address, range.address), (end(range), end(&old))] {
            segments
                .extend((address < end).then(|| (address, Detail { address, size: end - address, ..old })));
        }
    }
}

/// Adds a range to the expandable segments, and joins it to its neighbours.
fn map(segments: &mut Extents, mut range: Detail) {
    let joins = |it: &Detail| (it.kind, it.stream) == (range.kind, range.stream);
    let before = segments.range(..range.address).next_back().map(|(_, it)| *it);
    let before = before.filter(|it| joins(it) && end(it) == range.address);
    let after = segments.get(&end(&range)).copied().filter(joins);
    for neighbour in before.into_iter().chain(after) {
        segments.remove(&neighbour.address);
        range.address = range.address.min(neighbour.address);
        range.size = range.size.saturating_add(neighbour.size);
    }
    segments.insert(range.address, range);
}

fn undo(event: &Detail, segments: &mut Extents, blocks: &mut Extents) {
    let extent = |kind: Kind| Detail {
        kind: kind.into(),
        time_ns: 0,
        thread: 0,
        total_allocated: 0,
        total_reserved: 0,
        ..*event
    };
    match event.kind() {
        Kind::Alloc => _ = blocks.remove(&event.address),
        Kind::FreeRequested => _ = blocks.insert(event.address, extent(Kind::Block)),
        Kind::FreeCompleted => _ = blocks.insert(event.address, extent(Kind::PendingBlock)),
        Kind::SegmentAlloc | Kind::SegmentMap => unmap(segments, event),
        Kind::SegmentFree => _ = segments.insert(event.address, extent(Kind::Segment)),
        Kind::SegmentUnmap => map(segments, extent(Kind::ExpandableSegment)),
        _ => {}
    }
}

/// The segments and blocks of one domain at that time. It has no pool afterwards if its events don't reach back so far.
fn extents_at(time_ns: u64, domain: &mut Domain, details: &[Detail]) -> Vec<Detail> {
    let of_kinds = |kinds: [Kind; 2]| {
        Extents::from_iter(details.iter().filter(|it| kinds.contains(&it.kind())).map(|it| (it.address, *it)))
    };
    let mut segments = of_kinds([Kind::Segment, Kind::ExpandableSegment]);
    let mut blocks = of_kinds([Kind::Block, Kind::PendingBlock]);
    let events = Vec::from_iter(details.iter().filter(|it| action_name(it).is_some()));
    let (earlier, later) = events.split_at(events.partition_point(|it| it.time_ns <= time_ns));
    later.iter().rev().for_each(|event| undo(event, &mut segments, &mut blocks));
    let Some(pool) = domain.pool.filter(|it| it.dropped_events == 0 || !earlier.is_empty()) else {
        domain.pool = None;
        domain.reserved_bytes = None;
        return Vec::new();
    };
    let (allocated, reserved) = earlier.last().map_or((0, 0), |it| (it.total_allocated, it.total_reserved));
    let held =
        |kind| blocks.values().filter(|it| it.kind() == kind).fold(0, |sum, it| it.size.saturating_add(sum));
    domain.reserved_bytes = Some(reserved);
    domain.pool = Some(Pool {
        reported_bytes: allocated,
        unseen_bytes: allocated.saturating_sub(held(Kind::Block)),
        free_bytes: reserved.saturating_sub(allocated).saturating_sub(held(Kind::PendingBlock)),
        largest_free_bytes: None,
        outside_bytes: None,
        ..pool
    });
    segments.into_values().chain(blocks.into_values()).collect()
}

/// Leaves the details of the window. `traced` has each process's span.
pub fn rewind(snapshot: &mut Snapshot, window: TimeSpan, traced: &[TimeSpan]) {
    let all = std::mem::take(&mut snapshot.details);
    for details in all.chunk_by(|a, b| (a.process, a.domain) == (b.process, b.domain)) {
        let Detail { process, domain, .. } = details[0];
        let has_end = window.to_ns >= traced[process as usize].to_ns;
        let domain = &mut snapshot.processes[process as usize].domains[domain as usize];
        if !has_end && domain.pool.is_some() {
            snapshot.details.extend(extents_at(window.to_ns, domain, details));
        }
        let is_kept = |it: &&Detail| match it.kind() {
            Kind::Segment | Kind::ExpandableSegment | Kind::Block | Kind::PendingBlock | Kind::Pin => has_end,
            _ => (window.from_ns..=window.to_ns).contains(&it.time_ns),
        };
        snapshot.details.extend(details.iter().filter(is_kept));
    }
}
