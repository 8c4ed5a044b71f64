//! Giving a domain and its usages the figures of a window.

use std::collections::BTreeMap;

use memtrace_proto::{Counters, Domain, KindTotal, Resolution, Usage, resolution::Accuracy};

use super::{
    Part,
    figures::{Books, is_slight},
    timelines,
};
use crate::model::{
    sum::{add_counters, add_resolutions},
    view::View,
};

/// The counters of a window, from those at its end, at its peak, before it and after it.
fn combine([end, peak, before, after]: [Counters; 4], failed_count: u64) -> Counters {
    Counters {
        live_bytes: end.live_bytes,
        live_count: end.live_count,
        peak_bytes: peak.live_bytes,
        peak_count: peak.live_count,
        allocated_bytes: after.allocated_bytes.saturating_sub(before.allocated_bytes),
        allocated_count: after.allocated_count.saturating_sub(before.allocated_count),
        temporary_bytes: after.temporary_bytes.saturating_sub(before.temporary_bytes),
        temporary_count: after.temporary_count.saturating_sub(before.temporary_count),
        failed_count,
    }
}

/// The small stacks are only known roughly. Where they nearly add up to the total, their sum takes its place. Where they
/// don't, the figures of that view are marked. `accuracies` are those of the live, peak and allocated figures.
fn reconcile(total: Counters, stacks: &[Counters], accuracies: &mut [Accuracy; 3]) -> Counters {
    let mut sum = Counters::default();
    stacks.iter().for_each(|it| add_counters(&mut sum, Some(*it)));
    let [live, peak, allocated] = [0, 1, 2].map(|at| {
        let [ours, theirs] = [total, sum].map(|it| View::ALL[at].of(it).bytes);
        let adds_up = is_slight(ours.abs_diff(theirs), ours);
        if !adds_up && accuracies[at] == Accuracy::Unspecified {
            accuracies[at] = Accuracy::Estimate;
        }
        if adds_up { sum } else { total }
    });
    Counters {
        live_bytes: live.live_bytes,
        live_count: live.live_count,
        peak_bytes: peak.peak_bytes,
        peak_count: peak.peak_count,
        failed_count: total.failed_count,
        ..allocated
    }
}

/// Gives a domain and its usages the figures of a window. Their moments and samples are used up.
pub fn narrow(domain: &mut Domain, usages: &mut [Usage], part: Part, has_every_stack: bool) {
    let books = Books { domain, usages, has_every_stack };
    let end = books.live(part);
    let (mut peak, peak_at_most_bytes) = books.peak(part, end);
    if books.total(end.source).live_bytes > books.total(peak.source).live_bytes {
        peak = end;
    }
    let [before, after] = books.edges(part);
    let answers = [end, peak, before, after];
    let failed = |counters: Option<Counters>| counters.unwrap_or_default().failed_count;
    let of_stack = |it: &Usage| combine(answers.map(|at| books.of_stack(it, at.source)), failed(it.counters));
    let of_stacks = Vec::from_iter(usages.iter().map(of_stack));
    let total = combine(answers.map(|at| books.total(at.source)), failed(domain.counters));
    let mut accuracies = [end.accuracy, peak.accuracy, after.accuracy];
    let total = if has_every_stack { reconcile(total, &of_stacks, &mut accuracies) } else { total };

    let mut kinds = BTreeMap::<_, u64>::new();
    for (usage, counters) in usages.iter_mut().zip(of_stacks) {
        usage.counters = Some(counters);
        usage.live_age_ns.take_if(|_| !part.has_end);
        if !(part.has_start && part.has_end) {
            timelines::narrow(usage, domain, part.span);
        }
        usage.samples = Vec::new();
        let sum = kinds.entry(usage.kind.clone()).or_default();
        *sum = sum.saturating_add(counters.live_bytes);
    }
    if !part.has_end {
        let named = kinds.into_iter().filter(|(kind, _)| !kind.is_empty());
        domain.kinds = named.map(|(kind, live_bytes)| KindTotal { kind, live_bytes }).collect();
    }
    // The figures of a file that was saved for a window may have been bounds already.
    let earlier = domain.resolution.unwrap_or_default();
    let earlier_at_most =
        if earlier.peak() == Accuracy::Unspecified { 0 } else { earlier.peak_at_most_bytes };
    let peak_at_most_bytes = peak_at_most_bytes.max(total.peak_bytes).max(earlier_at_most);
    if let Some(timeline) = domain.timeline.as_mut().filter(|_| !(part.has_start && part.has_end)) {
        timelines::clip(timeline, part.span);
        timeline
            .max_bytes
            .iter_mut()
            .chain(&mut timeline.end_bytes)
            .for_each(|it| *it = peak_at_most_bytes.min(*it));
        timelines::agree(timeline, total, part.span);
    }
    let resolution = Resolution {
        live: accuracies[0].into(),
        peak: accuracies[1].into(),
        allocated: accuracies[2].into(),
        time_ns: answers.iter().map(|it| it.distance_ns).max().unwrap_or(0),
        peak_at_most_bytes,
    };
    domain.resolution = Some(add_resolutions(resolution, Resolution { peak_at_most_bytes: 0, ..earlier }));
    domain.counters = Some(total);
    domain.peak_ns = peak.time_ns;
    domain.moments = Vec::new();
    domain.moment_interval_ns = 0;
}
