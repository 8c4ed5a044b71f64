//! The figures of a domain's stacks at a time in the past.
//!
//! A domain has moments, and its large stacks have samples with their exact figures at each. The small ones, and all
//! those of an old file, have only timelines, which know nothing of blocks or of what was allocated.

use memtrace_proto::{Counters, Domain, Moment, Usage};

use super::steps::{Reading, intervals};

/// Whether the domain has the moments that the daemon has kept.
pub fn has_moments(domain: &Domain) -> bool {
    !domain.moments.is_empty() && domain.moment_interval_ns > 0
}

/// When a moment was over.
pub fn until(moment: &Moment) -> u64 {
    moment.until_ns.unwrap_or(u64::MAX)
}

/// A stack's figures at one of its domain's moments. `None` stands for the time before the first.
pub fn at_moment(usage: &Usage, moments: &[Moment], moment: Option<usize>) -> Counters {
    let Some(moment) = moment else { return Counters::default() };
    let known = usage.samples.partition_point(|it| it.moment as usize <= moment);
    match known.checked_sub(1) {
        Some(last) => usage.samples[last].counters.unwrap_or_default(),
        None if moments[moment].until_ns.is_none() => usage.counters.unwrap_or_default(),
        None => {
            // Nothing changed during the moment, so an interval that ends in it had its last value all along.
            let from_ns = moments[moment].from_ns;
            let around = intervals(usage.timeline.as_ref())
                .map(|it| it.span)
                .find(|it| it.from_ns <= from_ns && from_ns <= it.to_ns);
            let settled_ns = around.map(|it| it.to_ns).filter(|&end| end < until(&moments[moment]));
            by_timeline(usage, settled_ns.unwrap_or(from_ns), Reading::Likely)
        }
    }
}

/// A stack's figures as its timeline suggests them. Its blocks are taken to be of its mean size, and what it has allocated
/// is spread over the rises of its timeline.
pub fn by_timeline(usage: &Usage, time_ns: u64, reading: Reading) -> Counters {
    let timeline = usage.timeline.as_ref();
    let live_bytes = reading.at(timeline, time_ns);
    // What it did once it had samples is no guide to the time before.
    let last = usage.samples.first().map_or(usage.counters, |it| it.counters).unwrap_or_default();
    let rises = intervals(timeline).map(|it| (it.span.to_ns, it.max.saturating_sub(it.before) as f64));
    let all: f64 = rises.clone().map(|it| it.1).sum();
    let so_far: f64 = rises.filter(|it| it.0 <= time_ns).map(|it| it.1).sum();
    let part = |whole: u64| (whole as f64 * so_far / all.max(1.0)).round() as u64;
    let whole = usage.counters.unwrap_or_default();
    let blocks = live_bytes as f64 * whole.allocated_count as f64 / whole.allocated_bytes.max(1) as f64;
    Counters {
        live_bytes,
        live_count: match live_bytes {
            0 => 0,
            _ if live_bytes == whole.live_bytes => whole.live_count,
            _ if live_bytes == whole.peak_bytes => whole.peak_count,
            _ => (blocks.round() as u64).max(1),
        },
        allocated_bytes: part(last.allocated_bytes),
        allocated_count: part(last.allocated_count),
        temporary_bytes: part(last.temporary_bytes),
        temporary_count: part(last.temporary_count),
        ..Counters::default()
    }
}
