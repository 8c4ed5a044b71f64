//! Adding up the figures of several stacks or processes. Sums saturate, since a file can hold any number.

use memtrace_proto::{
    Counters, Domain, Footprint, Pool, Resolution, Sample, Timeline, Usage, footprint::Bound,
    resolution::Accuracy,
};

use super::{domain::DomainKey, timeline};

/// The most points in the timeline of a sum of usages: twice as many as the daemon keeps for one.
const MAX_USAGE_POINTS: usize = 64;

/// The most points in the timeline of a sum of domains or resident sets: as many as the daemon keeps for one.
const MAX_TOTAL_POINTS: usize = 512;

pub fn add_counters(sum: &mut Counters, more: Option<Counters>) {
    let more = more.unwrap_or_default();
    for (sum, more) in [
        (&mut sum.live_bytes, more.live_bytes),
        (&mut sum.live_count, more.live_count),
        (&mut sum.peak_bytes, more.peak_bytes),
        (&mut sum.peak_count, more.peak_count),
        (&mut sum.allocated_bytes, more.allocated_bytes),
        (&mut sum.allocated_count, more.allocated_count),
        (&mut sum.temporary_bytes, more.temporary_bytes),
        (&mut sum.temporary_count, more.temporary_count),
        (&mut sum.failed_count, more.failed_count),
    ] {
        *sum = sum.saturating_add(more);
    }
}

/// The mean age of all their live bytes, if that of each is known.
fn mean_age(usages: &[&Usage]) -> Option<u64> {
    let mut bytes = 0.0;
    let mut weighted = 0.0;
    for usage in usages {
        if let live @ 1.. = usage.counters.unwrap_or_default().live_bytes {
            bytes += live as f64;
            weighted += live as f64 * usage.live_age_ns? as f64;
        }
    }
    (bytes > 0.0).then(|| (weighted / bytes) as u64)
}

/// The sum of stacks of one domain. It is empty unless each has samples.
pub fn sum_samples(parts: &[&[Sample]]) -> Vec<Sample> {
    if parts.iter().any(|it| it.is_empty()) {
        return Vec::new();
    }
    let mut moments = Vec::from_iter(parts.iter().copied().flatten().map(|it| it.moment));
    moments.sort_unstable();
    moments.dedup();
    let mut sums = vec![Counters::default(); moments.len()];
    for part in parts {
        for (at, sample) in part.iter().enumerate().filter(|(_, it)| it.counters.is_some()) {
            let place = |moment| moments.partition_point(|&it| it < moment);
            let end = part.get(at + 1).map_or(moments.len(), |next| place(next.moment));
            let held = sums.get_mut(place(sample.moment)..end).unwrap_or_default();
            held.iter_mut().for_each(|sum| add_counters(sum, sample.counters));
        }
    }
    moments.into_iter().zip(sums).map(|(moment, sum)| Sample { moment, counters: Some(sum) }).collect()
}

/// The sum has the process, domain, stack and kind of the first usage.
pub fn sum_usages(usages: &[&Usage]) -> Usage {
    let mut counters = Counters::default();
    usages.iter().for_each(|usage| add_counters(&mut counters, usage.counters));
    let timelines: Option<Vec<_>> = usages.iter().map(|usage| usage.timeline.as_ref()).collect();
    let Some(Usage { process, domain, stack, kind, .. }) = usages.first().copied() else {
        return Usage::default();
    };
    let is_alike = usages.iter().all(|it| (it.process, it.domain) == (*process, *domain));
    let samples = Vec::from_iter(usages.iter().filter(|_| is_alike).map(|it| &*it.samples));
    Usage {
        process: *process,
        domain: *domain,
        stack: *stack,
        kind: kind.clone(),
        samples: sum_samples(&samples),
        counters: Some(counters),
        timeline: timelines.and_then(|all| timeline::sum(&all, MAX_USAGE_POINTS)),
        live_age_ns: mean_age(usages),
    }
}

/// A sum is known only if both of its parts are.
fn add_known(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    Some(a?.saturating_add(b?))
}

pub fn add_timelines(a: &Option<Timeline>, b: &Option<Timeline>) -> Option<Timeline> {
    timeline::sum(&Vec::from_iter(a.iter().chain(b)), MAX_TOTAL_POINTS)
}

pub fn add_resolutions(a: Resolution, b: Resolution) -> Resolution {
    let add = |a, b| match (a, b) {
        (Accuracy::Unspecified, other) | (other, Accuracy::Unspecified) => other,
        _ if a == b => a,
        _ => Accuracy::Estimate,
    };
    Resolution {
        live: add(a.live(), b.live()).into(),
        peak: add(a.peak(), b.peak()).into(),
        allocated: add(a.allocated(), b.allocated()).into(),
        time_ns: a.time_ns.max(b.time_ns),
        peak_at_most_bytes: a.peak_at_most_bytes.saturating_add(b.peak_at_most_bytes),
    }
}

fn add_pools(a: Pool, b: Pool) -> Pool {
    Pool {
        unseen_bytes: a.unseen_bytes.saturating_add(b.unseen_bytes),
        free_bytes: a.free_bytes.saturating_add(b.free_bytes),
        largest_free_bytes: a.largest_free_bytes.zip(b.largest_free_bytes).map(|(a, b)| a.max(b)),
        outside_bytes: add_known(a.outside_bytes, b.outside_bytes),
        dropped_events: a.dropped_events.saturating_add(b.dropped_events),
        reported_bytes: a.reported_bytes.saturating_add(b.reported_bytes),
        private_pool_bytes: match [a, b].map(|it| it.private_pool_bytes) {
            // As for one process, a part that is known is given.
            [Some(known @ 1..), None] | [None, Some(known @ 1..)] => Some(known),
            [a, b] => add_known(a, b),
        },
        unseen_reserved_bytes: a.unseen_reserved_bytes.saturating_add(b.unseen_reserved_bytes),
    }
}

fn add_bounds(a: Bound, b: Bound) -> Bound {
    let [a, b] = [a, b].map(|it| if it == Bound::Unspecified { Bound::AtLeast } else { it });
    match (a, b) {
        (Bound::Estimate, other) | (other, Bound::Estimate) => other,
        _ if a == b => a,
        _ => Bound::Unknown,
    }
}

pub fn add_footprints(a: Footprint, b: Footprint) -> Footprint {
    Footprint {
        rss_bytes: a.rss_bytes.saturating_add(b.rss_bytes),
        pss_bytes: add_known(a.pss_bytes, b.pss_bytes),
        heap_live_bytes: add_known(a.heap_live_bytes, b.heap_live_bytes),
        heap_is_exact: a.heap_is_exact && b.heap_is_exact,
        heap_untouched_bytes: a.heap_untouched_bytes.saturating_add(b.heap_untouched_bytes),
        allocator_unused_bytes: a.allocator_unused_bytes.saturating_add(b.allocator_unused_bytes),
        other_private_bytes: a.other_private_bytes.saturating_add(b.other_private_bytes),
        shared_bytes: a.shared_bytes.saturating_add(b.shared_bytes),
        file_bytes: a.file_bytes.saturating_add(b.file_bytes),
        unexplained_bytes: a.unexplained_bytes.saturating_add(b.unexplained_bytes),
        swapped_bytes: add_known(a.swapped_bytes, b.swapped_bytes),
        inherited_bytes: a.inherited_bytes.saturating_add(b.inherited_bytes),
        private_at_fork_bytes: a.private_at_fork_bytes.saturating_add(b.private_at_fork_bytes),
        pinned_bytes: add_known(a.pinned_bytes, b.pinned_bytes),
        heap_untouched_bound: add_bounds(a.heap_untouched_bound(), b.heap_untouched_bound()).into(),
        allocator_unused_bound: add_bounds(a.allocator_unused_bound(), b.allocator_unused_bound()).into(),
    }
}

/// Adds each of `more` to the domain in `sums` that has its name and device, or else appends it. Returns the index
/// in `sums` of each.
pub fn add_domains(sums: &mut Vec<Domain>, more: &[Domain]) -> Vec<u32> {
    let add_one = |more: &Domain| {
        let Some(index) = sums.iter().position(|sum| DomainKey::of(sum) == DomainKey::of(more)) else {
            sums.push(more.clone());
            return sums.len() as u32 - 1;
        };
        let sum = &mut sums[index];
        add_counters(sum.counters.get_or_insert_default(), more.counters);
        sum.estimated |= more.estimated;
        sum.moments.clear();
        sum.resolution = sum.resolution.zip(more.resolution).map(|(a, b)| add_resolutions(a, b));
        sum.reserved_bytes = add_known(sum.reserved_bytes, more.reserved_bytes);
        sum.unknown_frees = sum.unknown_frees.saturating_add(more.unknown_frees);
        sum.timeline = add_timelines(&sum.timeline, &more.timeline);
        let highest = sum.timeline.as_ref().and_then(|it| it.max_bytes.iter().zip(&it.start_ns).max());
        sum.peak_ns = highest.map_or(sum.peak_ns, |(_, &time)| time);
        sum.pool = sum.pool.zip(more.pool).map(|(a, b)| add_pools(a, b));
        for kind in &more.kinds {
            match sum.kinds.iter_mut().find(|it| it.kind == kind.kind) {
                Some(it) => it.live_bytes = it.live_bytes.saturating_add(kind.live_bytes),
                None => sum.kinds.push(kind.clone()),
            }
        }
        index as u32
    };
    more.iter().map(add_one).collect()
}
