//! A line whose memory keeps growing.
//!
//! `leaks` lists all that grows. A finding needs more: a size that matters, and growth that has gone on for long enough
//! not to be a start-up, a cache that is nearly full or a range that is never touched.

use memtrace_proto::{Domain, Snapshot, Usage};

use super::{
    Finding, Kind,
    holders::{self, line_of, usages_of},
    sentence::{line_and_caller, name, own_line, who},
};
use crate::{
    display::units::{bytes, count, duration, mark_estimate},
    model::{
        domain::{domain_of, is_of_pages},
        own::Rank,
    },
    transform::{
        digest::{Digest, highest},
        leaks::{Growth, Lines, MIN_GROWTH_NS, Shape, Suspect, suspects},
    },
};

/// The least growth that matters, in bytes and as a part of its domain's peak.
const LEAST_BYTES: u64 = 1 << 20;
const LEAST_SHARE: u64 = 200;
/// The same for pages whose holder is not known, which a start-up or a collector's young heap can take too.
const LEAST_UNHELD_BYTES: u64 = 16 << 20;
/// Growth that began late needs a third of the trace, or this long.
const LEAST_RECENT_NS: u64 = 60_000_000_000;
/// A leak with less than this part of the first one's stake is left to `leaks`.
const LEAST_STAKE: f64 = 0.02;
const MAX_LEAKS: usize = 3;

pub fn find(digest: &Digest) -> Vec<Finding> {
    let leaks = lasting(digest, MIN_GROWTH_NS, None);
    let least = leaks.first().map_or(0.0, |it| it.stake * LEAST_STAKE);
    let stands_alone = |it: &&Suspect| !leaks.iter().any(|other| is_carried_along(digest, it, other));
    let notable = leaks.iter().filter(|it| it.stake >= least).filter(stands_alone);
    notable.take(MAX_LEAKS).map(|it| finding(digest, it)).collect()
}

/// Whether a library's line grows in step with a far larger leak of the user's. An object that is kept keeps all that it
/// refers to, such as the rest of a request.
fn is_carried_along(digest: &Digest, leak: &Suspect, larger: &Suspect) -> bool {
    let is_own = |it: &Suspect| {
        let line = digest.own.line(&digest.snapshot.stacks[it.usage.stack as usize].frames);
        line.is_some_and(|line| digest.own.rank(line) == Rank::Own)
    };
    let span = larger.trend.span;
    leak.has_holder()
        && !is_own(leak)
        && is_own(larger)
        && larger.processes.contains(&leak.processes[0])
        && leak.trend.grown_bytes <= larger.trend.grown_bytes / 4
        && leak.trend.span.from_ns.abs_diff(span.from_ns) <= span.duration_ns() / 4
}

/// The leaking line and, if most of its bytes come through one, its caller. A constructor or a helper is seldom at fault.
fn leaking_line(digest: &Digest, leak: &Suspect) -> String {
    let Usage { process, domain, stack, .. } = leak.parts[0].usage;
    let line = line_of(digest, stack);
    let of_line = usages_of(digest, process, domain).filter(|it| line_of(digest, it.stack) == line);
    let holder = holders::largest(digest, of_line.map(|it| (it.stack, highest(it))));
    holder.map_or_else(|| own_line(digest, stack), |it| line_and_caller(digest, it))
}

/// Every leak in the `wanted` domains that has grown for at least so long.
pub fn lasting(digest: &Digest, least_ns: u64, wanted: Option<&dyn Fn(&Domain) -> bool>) -> Vec<Suspect> {
    let lines = Lines::own(&digest.snapshot, &digest.own);
    let mut leaks = suspects(&lines, wanted);
    leaks.retain(|it| {
        it.parts[0].trend.span.duration_ns() >= least_ns && is_leak(&digest.snapshot, &lines, it)
    });
    leaks
}

pub fn finding(digest: &Digest, leak: &Suspect) -> Finding {
    Finding {
        kind: Kind::Leak,
        processes: leak.processes.clone(),
        domain: Some(leak.usage.domain),
        bytes: leak.trend.grown_bytes,
        text: describe(digest, leak),
        stack: leak.has_holder().then_some(leak.usage.stack),
    }
}

fn is_leak(snapshot: &Snapshot, lines: &Lines, suspect: &Suspect) -> bool {
    let first = &suspect.parts[0];
    let domain = domain_of(snapshot, &first.usage);
    let peak = domain.counters.unwrap_or_default().peak_bytes;
    let least = if is_of_pages(&domain.name) { LEAST_BYTES } else { LEAST_BYTES.max(peak / LEAST_SHARE) };
    let growing = first.trend.span.duration_ns();
    let goes_on = match first.trend.shape {
        Shape::Steady => true,
        Shape::Recent => growing >= LEAST_RECENT_NS || first.share >= 1.0 / 3.0,
        Shape::Idle => !is_of_pages(&domain.name) && !first.may_be_start_up(snapshot),
        Shape::Slowing | Shape::Step => false,
    };
    let takes_memory = match &*domain.name {
        _ if !suspect.has_holder() => {
            suspect.trend.grown_bytes >= LEAST_UNHELD_BYTES && maps_more(snapshot, first)
        }
        "mapped" => first.is_resident(snapshot),
        // Copies have a finding of their own, and shared pages that only fill a mapping are bounded by it.
        "resident" => false,
        _ => true,
    };
    let is_import = suspect.has_holder() && lines.is_import(first.usage.stack);
    goes_on && suspect.trend.grown_bytes >= least && takes_memory && !is_import
}

/// Whether the process keeps mapping more. If not, its pages only fill what it has set aside, such as a ring or a
/// collector's heap.
fn maps_more(snapshot: &Snapshot, pages: &Growth) -> bool {
    pages.trend.shape == Shape::Steady && pages.rises_in(snapshot, "mapped")
}

fn describe(digest: &Digest, leak: &Suspect) -> String {
    let snapshot = &digest.snapshot;
    let who = who(snapshot, &leak.processes);
    let grown = mark_estimate(leak.estimated, bytes(leak.trend.grown_bytes));
    let rate = mark_estimate(leak.estimated, bytes(leak.trend.bytes_per_minute as u64));
    let span = duration(leak.trend.span.duration_ns());
    let pace = match leak.trend.shape {
        _ if leak.trend.doubles => format!("in {span}, in a table that keeps doubling"),
        Shape::Recent => format!("in the last {span}, at {rate} a minute"),
        Shape::Idle => format!("in {span}, at {rate} a minute until the process fell idle"),
        _ => format!("in {span}, at {rate} a minute"),
    };
    let process = &snapshot.processes[leak.processes[0] as usize];
    if !leak.has_holder() {
        let next = if process.domains.iter().any(|it| it.name == "heap" && it.stopped_ns.is_none()) {
            "It is in an allocator that memtrace can't see into, so use that runtime's own heap profiler."
        } else {
            "The pages are an allocator's, so trace it with --heap sampled or exact to see which line holds them."
        };
        return format!("Likely leak: the resident memory of {who} has grown by {grown} {pace}. {next}");
    }
    let line = if leak.model_call.is_some() {
        own_line(digest, leak.usage.stack)
    } else {
        leaking_line(digest, leak)
    };
    let memory = match (&*leak.domain, leak.title()) {
        ("torch", title) => title.replacen("torch", "tensors", 1),
        ("heap", title) => title,
        (name, title) => title.replacen(name, &format!("{name} memory"), 1),
    };
    let (subject, next) = match leak.model_call {
        Some(call) => (
            format!(
                "the model that {} calls, in {line} and {},",
                name(&snapshot.frames[call as usize]),
                count(leak.lines as u64 - 1, "more line", "more lines")
            ),
            "Its graph is being kept: call it under torch.no_grad(), or keep only .item() or .detach() of its results.",
        ),
        None if leak.domain == "torch" => (
            line,
            "Look for what keeps them, such as a result that is stored without .item() or torch.no_grad().",
        ),
        None if leak.trend.doubles => (line, "Look for what should remove its entries."),
        None => (line, "Look for what should free it; `memtracectl leaks [FILE]` has the stack."),
    };
    format!("Likely leak: {subject} has gained {grown} of {memory} {pace}, in {who}. {next}")
}
