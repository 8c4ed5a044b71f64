//! Reconciling a process's resident set with its books.

use memtrace_core::{domain::Domain, ledger::Backing, process::Summary};
use memtrace_proto::Footprint;

pub fn footprint(image: &Summary) -> Option<Footprint> {
    let rss = image.rss.last?;
    let statement = |domain| image.domains.iter().find(|it| it.domain == domain).map(|it| &it.statement);
    let pages = statement(Domain::Resident).into_iter().flat_map(|resident| &resident.accounts);
    let private: u64 =
        pages.filter(|it| it.backing != Some(Backing::Shared)).map(|it| it.counters().live.bytes).sum();
    let heap =
        statement(Domain::Heap).filter(|_| image.heap.stopped.is_none()).map(|heap| heap.total.live.bytes);
    let (live, allocator) = heap.map_or((0, 0), |live| (live, image.allocator_pages.min(private)));
    // Each private page of a forked child is one that it has made since, or one that it got.
    let inherited = rss.private.saturating_sub(private).min(image.rss.private_at_fork);
    Some(Footprint {
        rss_bytes: rss.total(),
        pss_bytes: None,
        heap_live_bytes: heap,
        heap_is_exact: heap.is_some() && !image.heap.was_sampled,
        heap_untouched_bytes: live.saturating_sub(allocator),
        allocator_unused_bytes: allocator.saturating_sub(live),
        other_private_bytes: private - allocator,
        shared_bytes: rss.shared,
        file_bytes: rss.file,
        inherited_bytes: inherited,
        private_at_fork_bytes: image.rss.private_at_fork,
        unexplained_bytes: rss.private as i64 - (private + inherited) as i64,
        swapped_bytes: rss.swapped,
        ..Footprint::default()
    })
}
