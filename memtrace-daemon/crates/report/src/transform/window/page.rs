//! Gives the page what it needs to choose windows by itself: moments for each domain, and samples for each stack.

use std::cmp::Reverse;

use memtrace_proto::{Counters, Domain, Moment, Sample, Snapshot, Usage};

use crate::{
    model::{
        past::{at_moment, by_timeline, has_moments},
        steps::{Reading, intervals},
    },
    transform::digest::highest,
};

/// The most that a page has of each. The largest domains and stacks come first.
const MAX_MOMENTS: usize = 40_000;
const MAX_SAMPLES: usize = 150_000;

/// Stands in for the moments of an old file: each interval of the timeline with its maximum, and then its end.
fn moments_of_timeline(domain: &Domain) -> Vec<Moment> {
    let mut moments = Vec::<Moment>::new();
    for it in intervals(domain.timeline.as_ref()) {
        for (from_ns, live_bytes) in [(it.span.from_ns, it.max.max(it.before)), (it.span.to_ns, it.end)] {
            moments.last_mut().into_iter().for_each(|last| last.until_ns = Some(from_ns));
            moments.push(Moment {
                from_ns,
                counters: Some(Counters { live_bytes, ..Counters::default() }),
                ..Moment::default()
            });
        }
    }
    moments
}

/// A stack's figures at such a moment: the most that it held in it.
fn bound_at(usage: &Usage, moment: &Moment) -> Counters {
    let starts = usage.timeline.iter().flat_map(|it| &it.start_ns).copied();
    let times =
        starts.filter(|&start| moment.from_ns < start && moment.until_ns.is_some_and(|until| start < until));
    let time_ns =
        times.chain([moment.from_ns]).max_by_key(|&it| Reading::AtMost.at(usage.timeline.as_ref(), it));
    let live = by_timeline(usage, time_ns.unwrap_or(0), Reading::AtMost);
    Counters {
        live_bytes: live.live_bytes,
        live_count: live.live_count,
        ..by_timeline(usage, moment.from_ns, Reading::Likely)
    }
}

/// A sample for each moment at which the stack's figures have changed.
fn every_sample(usage: &Usage, domain: &Domain) -> Vec<Sample> {
    let moments = &domain.moments;
    let first_known =
        usage.samples.first().filter(|_| has_moments(domain)).map_or(moments.len(), |it| it.moment as usize);
    let edges = intervals(usage.timeline.as_ref()).flat_map(|it| [it.span.from_ns, it.span.to_ns]);
    let near = edges
        .map(|time| moments.partition_point(|it| it.from_ns < time))
        .flat_map(|at| [at.saturating_sub(1), at, at + 1]);
    let mut changed =
        Vec::from_iter(near.chain([moments.len() - 1]).filter(|&at| at < first_known.min(moments.len())));
    changed.sort_unstable();
    changed.dedup();
    let figures = |at: usize| {
        if has_moments(domain) { at_moment(usage, moments, Some(at)) } else { bound_at(usage, &moments[at]) }
    };
    let estimates = changed.into_iter().map(|at| Sample { moment: at as u32, counters: Some(figures(at)) });
    let mut samples =
        Vec::from_iter(estimates.chain(usage.samples.iter().copied().filter(|_| has_moments(domain))));
    samples.dedup_by_key(|it| it.counters);
    samples
}

/// Afterwards every usage has samples, so that sums have too. Those of one that doesn't fit say that it held nothing. A
/// domain whose `moment_interval_ns` is 0 has upper bounds, and one that doesn't fit has no moments.
pub fn sample_for_page(snapshot: &mut Snapshot) {
    let mut domains = Vec::from_iter(snapshot.processes.iter_mut().flat_map(|it| &mut it.domains));
    domains.sort_by_key(|it| (it.name == "mapped", Reverse(it.counters.unwrap_or_default().peak_bytes)));
    let mut room = MAX_MOMENTS;
    for domain in domains {
        if !has_moments(domain) {
            domain.moments = moments_of_timeline(domain);
            domain.moment_interval_ns = 0;
        }
        match room.checked_sub(domain.moments.len()) {
            Some(left) => room = left,
            None => domain.moments = Vec::new(),
        }
    }

    let mut usages = Vec::from_iter(&mut snapshot.usages);
    usages.sort_by_cached_key(|it| {
        Reverse(highest(it).max(it.counters.unwrap_or_default().allocated_bytes / 64))
    });
    let mut room = MAX_SAMPLES;
    for usage in usages {
        let domain = &snapshot.processes[usage.process as usize].domains[usage.domain as usize];
        usage.samples =
            if room > 0 && !domain.moments.is_empty() { every_sample(usage, domain) } else { Vec::new() };
        room = room.saturating_sub(usage.samples.len());
        if usage.samples.is_empty() {
            usage.samples = vec![Sample::default()];
        }
    }
}
