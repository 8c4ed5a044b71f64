//! PyTorch's segments and blocks as they were at the end of a window, found by undoing its later events.

use hashbrown::HashSet;
use memtrace_proto::{Detail, Domain, Pool, Snapshot, detail::Kind};

use crate::model::{gpu::action_name, pool::PoolState, timeline::TimeSpan};

/// The segments and blocks of one domain at that time. It has no pool afterwards if its events don't reach back so far.
fn extents_at(time_ns: u64, domain: &mut Domain, details: &[Detail]) -> Vec<Detail> {
    let mut state = PoolState::at_end(details);
    let events = Vec::from_iter(details.iter().filter(|it| action_name(it).is_some()));
    let (earlier, later) = events.split_at(events.partition_point(|it| it.time_ns <= time_ns));
    later.iter().rev().for_each(|event| state.undo(event));
    // Before its first event it was empty, unless the trace has missed something.
    let is_whole =
        |it: &Pool| it.dropped_events == 0 && it.unseen_reserved_bytes == 0 && state.segments.is_empty();
    let is_known = |it: &Pool| !earlier.is_empty() || is_whole(it);
    let Some(pool) = domain.pool.filter(is_known) else {
        domain.pool = None;
        domain.reserved_bytes = None;
        return Vec::new();
    };
    let (allocated, reserved) = earlier.last().map_or((0, 0), |it| (it.total_allocated, it.total_reserved));
    let unseen_reserved_bytes = reserved.saturating_sub(state.segment_bytes());
    let private = state.private_free();
    let not_free = [allocated, state.block_bytes(Kind::PendingBlock), private];
    domain.reserved_bytes = Some(reserved);
    domain.pool = Some(Pool {
        reported_bytes: allocated,
        unseen_bytes: allocated.saturating_sub(state.block_bytes(Kind::Block)),
        unseen_reserved_bytes,
        free_bytes: not_free.into_iter().fold(reserved, u64::saturating_sub),
        private_pool_bytes: (private > 0
            || (pool.private_pool_bytes.is_some() && unseen_reserved_bytes == 0))
            .then_some(private),
        largest_free_bytes: None,
        outside_bytes: None,
        ..pool
    });
    state.segments.into_values().chain(state.blocks.into_values()).collect()
}

/// Leaves the details of the window. `traced` has each process's span.
pub fn rewind(snapshot: &mut Snapshot, window: TimeSpan, traced: &[TimeSpan]) {
    let all = std::mem::take(&mut snapshot.details);
    // A process that was idle has totals and no details.
    let with_details = HashSet::<_>::from_iter(all.iter().map(|it| (it.process, it.domain)));
    for ((index, process), traced) in (0..).zip(&mut snapshot.processes).zip(traced) {
        for (at, domain) in (0..).zip(&mut process.domains) {
            if window.to_ns < traced.to_ns && domain.pool.is_some() && !with_details.contains(&(index, at)) {
                extents_at(window.to_ns, domain, &[]);
            }
        }
    }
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
