//! Reconciling a process's resident set with its books.

use memtrace_core::{
    domain::Domain,
    ledger::{Backing, Occupancy},
    process::{Gap, Summary},
    stack::StackRef,
};
use memtrace_proto::{Detail, Footprint, detail::Kind, footprint::Bound};

use super::Session;

/// Whether some calls had no probes. Their blocks would pass for free memory.
fn has_unprobed_calls(gaps: &[Gap]) -> bool {
    gaps.iter().any(|gap| matches!(gap.kind(), "probed_late" | "allocator_not_probed"))
}

/// The heap's occupancy, if the books have every live block on the pages that it takes to be known.
fn exact_occupancy<'a>(image: &'a Summary, gaps: &[Gap]) -> Option<&'a Occupancy<StackRef>> {
    let has_losses =
        gaps.iter().any(|gap| matches!(gap.kind(), "lost_events" | "daemon_failed" | "resident_off"));
    image.occupancy.as_ref().filter(|_| !image.heap.was_sampled && !has_losses && !has_unprobed_calls(gaps))
}

/// The details that say what pins the heap's free pages. `base` has the indexes of the process and of its heap.
pub fn pins(
    session: &Session,
    image: &Summary,
    gaps: &[Gap],
    mut index: impl FnMut(&StackRef) -> u32,
    base: Detail,
) -> Vec<Detail> {
    let pins = exact_occupancy(image, gaps).into_iter().flat_map(|_| image.pins());
    let base = match &image.before_teardown {
        Some((time, it)) => Detail { time_ns: session.since_start(*time), total_allocated: it.live, ..base },
        None => base,
    };
    pins.map(|pin| Detail {
        kind: Kind::Pin.into(),
        stack: Some(index(&pin.stack)),
        size: pin.pinned,
        requested_size: pin.live.bytes,
        count: pin.live.count,
        ..base
    })
    .collect()
}

/// Those of what is untouched, and of what the allocator holds.
fn bounds(image: &Summary, gaps: &[Gap]) -> [Bound; 2] {
    let has_older_pages = image.identity.forked || gaps.iter().any(|gap| gap.kind() == "attached_late");
    // A sampled heap has only its large blocks for sure, and only the arenas that are near a sample.
    let is_sampled = image.heap.was_sampled;
    let untouched = match (has_older_pages, is_sampled) {
        (true, _) => Bound::AtMost,
        (false, true) => Bound::AtLeast,
        (false, false) => Bound::Estimate,
    };
    let unused = match (has_older_pages || is_sampled, has_unprobed_calls(gaps)) {
        (false, false) => Bound::Estimate,
        (true, false) => Bound::AtLeast,
        (false, true) => Bound::AtMost,
        (true, true) => Bound::Unknown,
    };
    [untouched, unused]
}

pub fn footprint(image: &Summary, gaps: &[Gap]) -> Option<Footprint> {
    let rss = image.rss.last?;
    let statement = |domain| image.domains.iter().find(|it| it.domain == domain).map(|it| &it.statement);
    let pages = statement(Domain::Resident).into_iter().flat_map(|resident| &resident.accounts);
    let private: u64 =
        pages.filter(|it| it.backing != Some(Backing::Shared)).map(|it| it.counters().live.bytes).sum();
    let heap = statement(Domain::Heap).map(|heap| heap.total.live.bytes).zip(image.occupancy.as_ref());
    let (live, untouched, allocator) = heap.map_or((0, 0, 0), |(live, occupancy)| {
        let doubtful = if image.heap.was_sampled { 0 } else { occupancy.doubtful };
        let allocator = image.allocator_pages.saturating_sub(doubtful).min(private);
        (live, occupancy.untouched.clamp(live.saturating_sub(allocator), live), allocator)
    });
    let unused = allocator - (live - untouched);
    let [untouched_bound, unused_bound] =
        if heap.is_some() { bounds(image, gaps) } else { [Bound::Unknown; 2] };
    // Each private page of a forked child is one that it has made since, or one that it got.
    let inherited = rss.private.saturating_sub(private).min(image.rss.private_at_fork);
    Some(Footprint {
        rss_bytes: rss.total(),
        pss_bytes: None,
        heap_live_bytes: heap.map(|_| live),
        heap_is_exact: heap.is_some() && !image.heap.was_sampled,
        heap_untouched_bytes: untouched,
        heap_untouched_bound: untouched_bound.into(),
        allocator_unused_bytes: unused,
        allocator_unused_bound: unused_bound.into(),
        pinned_bytes: exact_occupancy(image, gaps).map(|it| it.pinned.min(unused)),
        other_private_bytes: private - allocator,
        inherited_bytes: inherited,
        private_at_fork_bytes: image.rss.private_at_fork,
        shared_bytes: rss.shared,
        file_bytes: rss.file,
        unexplained_bytes: rss.private as i64 - (private + inherited) as i64,
        swapped_bytes: rss.swapped,
    })
}
