//! Memory that was held for a short while has set a process's peak.

use std::cmp::Reverse;

use memtrace_proto::{Domain, Process, Timeline, Usage};

use super::{
    Finding, Kind,
    holders::{self, Holder, line_of, usages_of},
    sentence::{line_and_caller, who},
};
use crate::{
    display::units::{bytes, duration, mark_estimate},
    model::{
        process::{peak_rss, traced_span},
        timeline::{TimeSpan, resample},
        view::View,
    },
    transform::digest::Digest,
};

/// A lower spike is not worth a finding.
const MIN_BYTES: u64 = 32 << 20;
/// A process that was traced for less has no usual level.
const MIN_TRACED_NS: u64 = 1_000_000_000;
/// How many slices of time a trace is judged in.
const SLICES: usize = 200;
/// A level that is held in more slices than this is the program's working set.
const MAX_SLICES: usize = SLICES * 3 / 10;
/// So is one that comes back more often than this, as in a training loop, unless it is rare in time.
const MAX_REPEATS: usize = 3;
const RARE_SLICES: usize = SLICES / 10;
/// The slices at the end in which a process may be freeing everything.
const TEARDOWN_SLICES: usize = SLICES / 50;

/// The spike that set one domain's peak.
#[derive(Clone, Copy)]
struct Spike<'a> {
    process: u32,
    index: u32,
    domain: &'a Domain,
    span: TimeSpan,
    /// The median of the live bytes over time.
    usual: u64,
    /// How far the peak is above that.
    height: u64,
    /// For how long it was at over half that height.
    lasted_ns: u64,
}

/// At most one for the host's memory and one for the GPUs'.
pub fn find(digest: &Digest) -> Vec<Finding> {
    let processes = || (0..).zip(&digest.snapshot.processes);
    let highest = processes().filter_map(|(_, it)| peak_rss(it)).max().unwrap_or(0);
    // The spike of a small helper has not set the job's peak.
    let large = processes().filter(|(_, it)| peak_rss(it).unwrap_or(0) >= highest / 2);
    let on_host = large.filter_map(|(index, process)| on_host(digest, index, process)).collect();
    let on_gpus = processes().filter_map(|(index, process)| on_a_gpu(digest, index, process)).collect();
    [on_host, on_gpus].into_iter().filter_map(|spikes| describe(digest, spikes)).collect()
}

fn spikes<'a>(digest: &Digest, index: u32, process: &'a Process, name: &str) -> Vec<Spike<'a>> {
    let span = traced_span(&digest.snapshot, process);
    let named =
        (0..).zip(&process.domains).filter(|(_, it)| it.name == name && it.device.as_deref() != Some("cpu"));
    named.filter_map(|(at, domain)| Spike::of(index, at, domain, span)).collect()
}

fn on_host<'a>(digest: &Digest, index: u32, process: &'a Process) -> Option<Spike<'a>> {
    let rss = peak_rss(process)?;
    // It must be a good part of the resident set. If it is far more, it was mostly never touched.
    let counts = |it: &Spike| (rss / 4..=rss.saturating_mul(2)).contains(&it.height);
    let [heap, pages] =
        ["heap", "resident"].map(|name| spikes(digest, index, process, name).pop().filter(counts));
    heap.filter(|heap| pages.is_none_or(|pages| heap.height >= pages.height / 2)).or(pages)
}

fn on_a_gpu<'a>(digest: &Digest, index: u32, process: &'a Process) -> Option<Spike<'a>> {
    // Under PyTorch, `cuda` has only its cache.
    let name = if process.domains.iter().any(|it| it.pool.is_some()) { "torch" } else { "cuda" };
    spikes(digest, index, process, name).into_iter().max_by_key(|it| it.height)
}

fn median(timeline: &Timeline, span: TimeSpan) -> u64 {
    *resample(timeline, span, SLICES).select_nth_unstable(SLICES / 2).1
}

impl<'a> Spike<'a> {
    fn of(process: u32, index: u32, domain: &'a Domain, traced: TimeSpan) -> Option<Self> {
        let from_ns = domain.started_ns.unwrap_or(0).max(traced.from_ns);
        let span = TimeSpan { from_ns, to_ns: domain.stopped_ns.unwrap_or(traced.to_ns).max(from_ns) };
        let timeline = domain.timeline.as_ref().filter(|_| span.duration_ns() >= MIN_TRACED_NS)?;
        let usual = median(timeline, span);
        let height = View::Peak.of(domain.counters).bytes.saturating_sub(usual);
        if height < MIN_BYTES.max(usual / 2) {
            return None;
        }
        let levels = resample(timeline, span, SLICES);
        let is_high = |level: &u64| *level > usual + height / 2;
        let runs = levels.chunk_by(|a, b| is_high(a) == is_high(b)).filter(|run| is_high(&run[0]));
        let highest =
            Vec::from_iter(runs.filter(|run| run.iter().any(|&level| level >= usual + height / 10 * 9)));
        let high_slices = levels.iter().filter(|level| is_high(level)).count();
        let is_brief = high_slices <= if highest.len() > MAX_REPEATS { RARE_SLICES } else { MAX_SLICES };
        let top = (0..SLICES).rev().max_by_key(|&at| levels[at])?;
        let lasted = levels[..top].iter().rev().take_while(|it| is_high(it)).count()
            + levels[top..].iter().take_while(|it| is_high(it)).count();
        let has_fallen = levels.get(top..SLICES - TEARDOWN_SLICES)?.iter().any(|level| !is_high(level));
        let lasted_ns = span.duration_ns() / SLICES as u64 * lasted as u64;
        (is_brief && has_fallen).then_some(Self { process, index, domain, span, usual, height, lasted_ns })
    }

    /// The line that was furthest above its own usual level at the peak.
    fn cause(&self, digest: &Digest) -> Option<Holder> {
        let excess = |usage: &Usage| {
            let usual = usage.timeline.as_ref().map_or(0, |it| median_at_ends(it, self.span));
            (usage.stack, View::Peak.of(usage.counters).bytes.saturating_sub(usual))
        };
        holders::largest(digest, usages_of(digest, self.process, self.index).map(excess))
    }
}

/// A stack's intervals are wide, so that its maxima make a brief spike look long. Their ends don't.
fn median_at_ends(timeline: &Timeline, span: TimeSpan) -> u64 {
    median(&Timeline { max_bytes: timeline.end_bytes.clone(), ..timeline.clone() }, span)
}

fn is_older_than_trace(digest: &Digest, spike: &Spike, cause: &Holder) -> bool {
    spike.domain.pool.is_some() && digest.snapshot.stacks[cause.stack as usize].frames.is_empty()
}

/// The highest of the spikes, and the processes that have one from the same line.
fn describe(digest: &Digest, mut spikes: Vec<Spike>) -> Option<Finding> {
    const MAX_COMPARED: usize = 64;
    spikes.sort_by_key(|it| Reverse(it.height));
    let spike = spikes.first()?;
    // What was there before the trace has not risen: it has only been freed since.
    let cause = spike.cause(digest).filter(|it| !is_older_than_trace(digest, spike, it))?;
    let is_alike = |it: &&Spike| {
        it.cause(digest).is_some_and(|it| line_of(digest, it.stack) == line_of(digest, cause.stack))
    };
    let processes = Vec::from_iter(spikes.iter().take(MAX_COMPARED).filter(is_alike).map(|it| it.process));
    let size = |size| mark_estimate(spike.domain.estimated, bytes(size));
    let place = spike.domain.device.as_ref().map(|device| format!(" on {device}")).unwrap_or_default();
    let mut text = format!(
        "A spike set the peak of {}{place}: {} against a usual {}, for {} at {} into the trace. ",
        who(&digest.snapshot, &processes),
        View::Peak.mark(spike.domain.estimated, spike.domain.resolution, bytes(spike.usual + spike.height)),
        size(spike.usual),
        duration(spike.lasted_ns.max(100_000_000)),
        duration(spike.domain.peak_ns)
    );
    let verb = if spike.domain.name == "resident" { "first touched" } else { "allocated" };
    let is_named = cause.bytes >= spike.height / 4;
    text += &if is_named {
        let (share, line) = (size(cause.bytes), line_and_caller(digest, cause));
        format!("{share} of that was {verb} by {line}. To lower the peak, do that work in smaller pieces.")
    } else {
        "No one line has much of it. `--view peak --group-by own` lists them all.".into()
    };
    let (domain, stack) = (Some(spike.index), is_named.then_some(cause.stack));
    Some(Finding { kind: Kind::Spike, processes, domain, bytes: spike.height, text, stack })
}

#[cfg(test)]
mod tests {
    use memtrace_proto::Snapshot;

    use super::*;
    use crate::model::made_up::{MIB, add_usage, job, python, timeline};

    /// A model of 100 MiB, and a second line with each second's `level` in MiB.
    fn with_levels(level: impl Fn(u64) -> u64) -> Snapshot {
        let mut snapshot = job("python etl.py", 100);
        add_usage(
            &mut snapshot,
            "heap",
            &[python("load", "/job/etl.py")],
            timeline([(100 * MIB, 100 * MIB)]),
        );
        let points = (0..100).map(|second| (level(second) * MIB, level(second) * MIB));
        let frames = [python("merge", "/job/etl.py"), python("enrich", "/job/etl.py")];
        add_usage(&mut snapshot, "heap", &frames, timeline(points));
        snapshot.processes[0].peak_rss_bytes =
            snapshot.processes[0].domains[0].counters.map(|it| it.peak_bytes);
        snapshot
    }

    fn texts(snapshot: &Snapshot) -> Vec<String> {
        find(&Digest::of(snapshot, &[])).into_iter().map(|it| it.text).collect()
    }

    #[test]
    fn names_the_line_of_the_spike_and_not_the_largest() {
        assert_eq!(
            texts(&with_levels(|second| if (40..43).contains(&second) { 80 } else { 0 })),
            [
                "A spike set the peak of pid 100 (python etl.py): 180 MiB against a usual 100 MiB, for 3.0s at 40.0s into \
              the trace. 80.0 MiB of that was allocated by merge (etl.py:7) under enrich (etl.py:7). To lower the \
              peak, do that work in smaller pieces."
            ]
        );
    }

    #[test]
    fn a_working_set_is_no_spike() {
        type Level = fn(u64) -> u64;
        let healthy: [(&str, Level); 5] = [
            ("a training loop", |second| second % 5 * 100),
            ("a late step", |second| if second > 80 { 400 } else { 0 }),
            ("a ramp, freed at the exit", |second| if second < 99 { second * second / 10 } else { 0 }),
            ("a long phase", |second| if (20..60).contains(&second) { 400 } else { 0 }),
            ("a small bump", |second| if second == 50 { 40 } else { 0 }),
        ];
        for (what, level) in healthy {
            assert_eq!(texts(&with_levels(level)), [""; 0], "{what}");
        }
    }

    #[test]
    fn a_reserve_that_was_never_touched_is_no_spike() {
        let mut snapshot = with_levels(|second| if second == 50 { 4000 } else { 0 });
        snapshot.processes[0].peak_rss_bytes = Some(110 * MIB);
        assert_eq!(texts(&snapshot), [""; 0]);
    }
}
