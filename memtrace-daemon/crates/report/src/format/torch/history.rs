//! Making one GPU's history whole, so that it can be played backwards from the last segments, as PyTorch's visualizer does.
//!
//! That needs a segment around every block at every moment. After an attach, the segments that are older than the trace
//! are missing, so stand-ins are made up for them. After lost events, what still can't be undone is left out.

use memtrace_proto::{Detail, Domain, detail::Kind};

use crate::model::{
    gpu::action_name,
    pool::{PoolState, end, extent_of},
};

/// One GPU's events, and its segments and blocks after the last.
#[derive(Default)]
pub struct History<'a> {
    pub state: PoolState,
    pub events: Vec<&'a Detail>,
}

impl<'a> History<'a> {
    /// `details` are those of `domain`.
    pub fn new(domain: &Domain, details: &[&'a Detail]) -> Self {
        let mut state = PoolState::at_end(details.iter().copied());
        let events = Vec::from_iter(details.iter().copied().filter(|it| action_name(it).is_some()));
        add_older_segments(&mut state, &events);
        let events = undoable(state.clone(), events);
        add_the_rest(&mut state, domain, &events);
        Self { state, events }
    }
}

/// Makes segments of the addresses at which a block has been outside any.
fn add_older_segments(last: &mut PoolState, events: &[&Detail]) {
    let mut past = last.clone();
    let blocks = Vec::from_iter(last.blocks.values().copied());
    let mut cover = |past: &mut PoolState, block: &Detail| {
        for part in past.uncovered(block) {
            let size = part.end - part.start;
            let range = Detail { address: part.start, size, requested_size: size, stack: None, ..*block };
            // Only this kind joins its neighbours, and a block can lie across the edge of an expandable segment.
            let range = extent_of(&range, Kind::ExpandableSegment);
            if last.uncovered(&range) == [part] {
                last.map(range);
                past.map(range);
            }
        }
    };
    blocks.iter().for_each(|block| cover(&mut past, block));
    for event in events.iter().rev() {
        if event.kind() == Kind::FreeCompleted {
            cover(&mut past, event);
        }
        past.undo(event);
    }
    // These would be stale ones, whose frees were lost.
    let strays = Vec::from_iter(
        last.blocks.values().filter(|it| last.segment_around(it).is_none()).map(|it| it.address),
    );
    strays.iter().for_each(|address| _ = last.blocks.remove(address));
}

/// The events that can be undone in turn, and leave no block outside a segment.
fn undoable(mut state: PoolState, mut events: Vec<&Detail>) -> Vec<&Detail> {
    events.reverse();
    events.retain(|event| {
        let segment = state.segment_around(event);
        let is_unused = || state.blocks_in(event).next().is_none();
        let can_undo = match event.kind() {
            Kind::FreeCompleted => segment.is_some(),
            Kind::FreeRequested => state.blocks.contains_key(&event.address),
            Kind::SegmentAlloc => segment.is_some_and(|it| it.size == event.size) && is_unused(),
            Kind::SegmentMap => segment.is_some() && is_unused(),
            Kind::SegmentFree | Kind::SegmentUnmap => {
                state.uncovered(event).first() == Some(&(event.address..end(event)))
            }
            _ => true,
        };
        if can_undo {
            state.undo(event);
        }
        can_undo
    });
    events.reverse();
    events
}

/// Adds one segment, and one block in it, for all else that is older than the trace, so that the totals are PyTorch's.
fn add_the_rest(state: &mut PoolState, domain: &Domain, events: &[&Detail]) {
    let allocated = domain.pool.map_or(0, |pool| pool.unseen_bytes);
    let size = domain.reserved_bytes.unwrap_or(0).saturating_sub(state.segment_bytes()).max(allocated);
    let used = || state.segments.values().chain(events.iter().copied().filter(|it| it.kind() != Kind::Oom));
    let fits_at_zero = used().all(|it| it.address > size);
    let address = if fits_at_zero { 0 } else { used().map(end).max().unwrap_or(0).saturating_add(1 << 30) };
    let detail = |kind: Kind, size| Detail {
        kind: kind.into(),
        address,
        size,
        requested_size: size,
        ..Detail::default()
    };
    state.segments.extend((size > 0).then(|| (address, detail(Kind::Segment, size))));
    state.blocks.extend((allocated > 0).then(|| (address, detail(Kind::Block, allocated))));
}

#[cfg(test)]
mod tests {
    use memtrace_proto::Pool;
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    fn detail(kind: Kind, address: u64, size: u64) -> Detail {
        Detail { kind: kind.into(), address, size, requested_size: size, ..Detail::default() }
    }

    /// Fails where the visualizer would throw. Returns how many events there are.
    fn play_backwards(History { mut state, events }: History) -> usize {
        let starts_in_segment =
            |state: &PoolState, it: &Detail| state.segment_around(&Detail { size: 0, ..*it }).is_some();
        assert!(state.blocks.values().all(|it| starts_in_segment(&state, it)));
        for event in events.iter().rev() {
            assert!(event.kind() != Kind::FreeRequested || state.blocks.contains_key(&event.address));
            assert!(event.kind() != Kind::SegmentMap || state.segment_around(event).is_some());
            state.undo(event);
            assert!(state.blocks.values().all(|it| starts_in_segment(&state, it)), "{event:?}");
        }
        events.len()
    }

    #[test]
    fn after_an_attach_every_event_stays_and_the_totals_are_pytorchs() {
        let details = [
            detail(Kind::ExpandableSegment, 1100, 100),
            // It lies across the edge of what was mapped before the trace.
            detail(Kind::Block, 1080, 50),
            detail(Kind::FreeRequested, 5000, 10),
            detail(Kind::FreeCompleted, 5000, 10),
            detail(Kind::SegmentMap, 1100, 100),
            detail(Kind::Alloc, 1080, 50),
        ];
        let pool = Some(Pool { unseen_bytes: 700, ..Pool::default() });
        let domain = Domain { reserved_bytes: Some(2000), pool, ..Domain::default() };
        let history = History::new(&domain, &details.each_ref());
        assert_eq!([history.state.segment_bytes(), history.state.block_bytes(Kind::Block)], [2000, 750]);
        // The rest has no room at address 0.
        assert_eq!(history.state.segments.keys().next(), Some(&1080));
        assert_eq!(play_backwards(history), 4);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_events_can_be_played_backwards(steps in vec((select(Vec::from_iter(3..12)), 1..12_u64, 1..4_u64), 0..40)) {
            let details = Vec::from_iter(steps.into_iter().map(|(kind, at, size)| detail(Kind::try_from(kind).unwrap(), at, size)));
            play_backwards(History::new(&Domain::default(), &Vec::from_iter(&details)));
        }
    }
}
