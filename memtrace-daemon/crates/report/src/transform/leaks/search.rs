//! What grows in one process: each line in each domain, and the allocators' pages that no line can be blamed for.

use std::{cmp::Reverse, collections::BTreeMap};

use hashbrown::HashSet;
use memtrace_proto::Usage;

use super::{
    evidence::Evidence,
    growth::{Growth, gain, sum_of},
    lines::Lines,
    trend::{STEADY_SHARE, Shape},
    usage::{rise, trend, usage_span},
};
use crate::{
    model::{
        domain::{domain_of, is_of_pages},
        sum::sum_usages,
        timeline::TimeSpan,
    },
    transform::digest::highest,
};

/// The usages with each key, within one domain and kind.
fn grouped<'a, K: Ord>(usages: &[&'a Usage], key: impl Fn(&'a Usage) -> Option<K>) -> Vec<Vec<&'a Usage>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &usage in usages {
        if let Some(key) = key(usage) {
            // Most kinds are empty, and memcmp takes far longer over the dangling pointers of two empty strings.
            let kind = Some(&usage.kind).filter(|it| !it.is_empty());
            groups.entry((usage.domain, kind, key)).or_default().push(usage);
        }
    }
    groups.into_values().collect()
}

fn by_line(lines: &Lines, usages: &[&Usage]) -> Vec<Growth> {
    let groups = grouped(usages, |it| Some(lines.id(it.stack)));
    groups.iter().filter_map(|usages| Growth::of_line(lines, usages)).collect()
}

/// When a JIT compiles or inlines a leaking function, one line stops growing and another takes over. This replaces
/// such lines with their sum, under the line that is most the user's own.
fn join_relays(lines: &Lines, usages: &[&Usage], found: &mut Vec<Growth>) {
    for relay in grouped(usages, |it| lines.under_generated_code(it.stack)) {
        let stacks: HashSet<_> = relay.iter().map(|it| (it.domain, &it.kind, it.stack)).collect();
        let is_member = |it: &Growth| stacks.contains(&(it.usage.domain, &it.usage.kind, it.usage.stack));
        let Some(sum) = sum_of(&relay) else { continue };
        let Some(trend) = trend(lines.snapshot, &sum).filter(|it| it.shape == Shape::Steady) else {
            // A cache that is refilled by the new code moves from one line to another, and doesn't grow.
            let is_gain = |it: &Growth| {
                it.trend.shape == Shape::Step
                    || rise(sum.timeline.as_ref(), it.trend.span) > it.trend.grown_bytes as f64 / 4.0
            };
            found.retain(|it| !is_member(it) || is_gain(it));
            continue;
        };
        let mut whole = Growth::new(lines, &relay, sum, trend);
        let span = whole.trend.span;
        let late = span.from_ns + span.duration_ns() / 8;
        let stands_alone = |it: &Growth| it.trend.shape == Shape::Steady && it.trend.span.from_ns <= late;
        if found.iter().any(|it| is_member(it) && stands_alone(it)) {
            continue;
        }
        let growing = relay.iter().filter(|it| gain(it, span) >= whole.trend.grown_bytes / 10);
        if let Some(named) = growing.min_by_key(|it| Reverse((lines.rank(it.stack), gain(it, span)))) {
            whole.usage.stack = named.stack;
            whole.line = Some(lines.id(named.stack));
        }
        found.retain(|it| !is_member(it));
        found.push(whole);
    }
}

/// When Python had loaded nearly all that it has imported, by the pages that this touched. 0 if it has imported nothing.
fn end_of_imports(lines: &Lines, usages: &[&Usage]) -> u64 {
    let is_imports =
        |it: &&Usage| domain_of(lines.snapshot, it).name == "resident" && lines.is_import(it.stack);
    let pages =
        sum_usages(&Vec::from_iter(usages.iter().copied().filter(is_imports))).timeline.unwrap_or_default();
    let most = pages.max_bytes.iter().copied().max().unwrap_or(0);
    pages.max_bytes.iter().position(|&bytes| bytes >= most - most / 10).map_or(0, |at| pages.start_ns[at])
}

/// All that grows among the usages of one process.
pub fn in_process(lines: &Lines, usages: &[&Usage]) -> Vec<Growth> {
    let snapshot = lines.snapshot;
    let [mut held, mut touched, mut arenas] = [const { Vec::new() }; 3];
    for &usage in usages {
        match Evidence::of(snapshot, usage) {
            Evidence::Holder => held.push(usage),
            Evidence::Toucher => touched.push(usage),
            Evidence::Arena => arenas.push(usage),
            Evidence::PythonArena => {}
        }
    }
    let mut found = by_line(lines, &held);
    if lines.are_own() {
        join_relays(lines, &held, &mut found);
    }
    // A line that is known to hold more and more is the holder of the pages that it touches, too.
    let growing: HashSet<_> =
        found.iter().filter(|it| it.trend.shape != Shape::Step).map(|it| it.line).collect();
    let (of_holders, of_others): (Vec<_>, Vec<_>) =
        touched.iter().partition(|it| growing.contains(&Some(lines.id(it.stack))));
    found.extend(by_line(lines, &of_holders));
    arenas.extend(of_others);
    for pages in grouped(&arenas, |_| Some(())) {
        let growth = Growth::of_sum(lines, &pages).map(|it| Growth { line: None, ..it });
        // An allocator's pages stop changing as soon as it has enough, however busy the process is.
        found.extend(growth.filter(|it| it.trend.shape != Shape::Idle));
    }
    // Most steps in mapped ranges are reservations, such as the stacks of threads.
    let is_touched = |step: &Growth| {
        let pages = touched.iter().filter(|it| Some(lines.id(it.stack)) == step.line);
        pages.map(|it| highest(it)).fold(0, u64::saturating_add) >= step.trend.grown_bytes / 2
    };
    found.retain(|it| match &*domain_of(snapshot, &it.usage).name {
        name if it.trend.shape == Shape::Step && is_of_pages(name) => name == "mapped" && is_touched(it),
        _ => true,
    });
    // A leak that began as soon as the program had loaded is not recent, however long that took.
    let loaded_ns = if found.is_empty() { 0 } else { end_of_imports(lines, usages) };
    for Growth { usage, trend, share, .. } in &mut found {
        let from_ns = loaded_ns.max(usage_span(snapshot, usage).from_ns).min(trend.span.from_ns);
        *share =
            trend.span.duration_ns() as f64 / TimeSpan { from_ns, ..trend.span }.duration_ns().max(1) as f64;
        if trend.shape == Shape::Recent && *share >= STEADY_SHARE {
            trend.shape = Shape::Steady;
        }
    }
    found
}
