//! Python's small objects keep growing.
//!
//! They are in arenas, whose stacks are those of the busiest code and say nothing of who keeps the objects. But what
//! keeps them is nearly always a dict, a list or a set. Its table is too large for the arenas, and is made anew each time
//! that it is full, by the line that adds to it.

use std::{cmp::Reverse, collections::BTreeMap};

use memtrace_proto::{Frame, Process, Snapshot, Usage};

use super::{
    Finding, Kind,
    holders::line_of,
    sentence::{own_line, who},
};
use crate::{
    display::units::{bytes, duration, mark_estimate},
    model::{
        domain::domain_of,
        frame::{is_python, is_runtime},
        process::{has_exited, traced_span},
        sum::sum_usages,
        timeline::most_at_once,
    },
    transform::{
        digest::{Digest, highest},
        leaks::{Lines, Shape, Trend, is_python_arena, trend},
    },
};

/// Less growth, or a shorter one, is too often a warm-up.
const MIN_BYTES: u64 = 4 << 20;
const MIN_NS: u64 = 4_000_000_000;
/// Growth that began late needs a third of the trace, or this long.
const MIN_RECENT_NS: u64 = 60_000_000_000;
/// A table has at least a pointer for each entry. One that is this many times smaller than the growth would need
/// entries of 8 KiB, and so is more likely a bystander.
const MAX_BYTES_PER_TABLE_BYTE: u64 = 1000;
/// A table is one block, and two while it is copied.
const MAX_TABLE_BLOCKS: u64 = 4;
/// The interpreter's functions that make a container's table.
const RESIZERS: &[&str] = &["dictresize", "set_table_resize", "list_resize", "_PyList_AppendTakeRef"];

/// The growth of the arenas in one process.
struct Growth {
    process: u32,
    domain: u32,
    trend: Trend,
    /// The largest first.
    tables: Vec<Table>,
}

/// What may be the table of a container that keeps the objects.
#[derive(Clone, Copy)]
struct Table {
    stack: u32,
    bytes: u64,
    /// How many sizes it has had.
    sizes: usize,
}

/// One finding for all the processes in which the same line fills the container.
pub fn find(digest: &Digest) -> Vec<Finding> {
    let mut by_process = BTreeMap::<_, Vec<_>>::new();
    let lines = Lines::own(&digest.snapshot, &digest.own);
    let is_of_python = |usage: &&Usage| frames(&digest.snapshot, usage).any(is_python);
    for usage in digest.snapshot.usages.iter().filter(is_of_python).filter(|it| !lines.is_import(it.stack)) {
        by_process.entry(usage.process).or_default().push(usage);
    }
    let mut by_line = BTreeMap::<_, Vec<_>>::new();
    for growth in by_process.values().filter_map(|usages| Growth::of(digest, usages)) {
        by_line.entry(growth.tables.first().map(|it| line_of(digest, it.stack))).or_default().push(growth);
    }
    by_line.into_values().map(|alike| describe(digest, alike)).collect()
}

fn frames<'a>(snapshot: &'a Snapshot, usage: &Usage) -> impl Iterator<Item = &'a Frame> + use<'a> {
    snapshot.stacks[usage.stack as usize].frames.iter().map(|&it| &snapshot.frames[it as usize])
}

impl Growth {
    fn of(digest: &Digest, usages: &[&Usage]) -> Option<Self> {
        let snapshot = &digest.snapshot;
        let process = &snapshot.processes[usages[0].process as usize];
        if has_objects_in_heap(process) {
            return None;
        }
        let arenas = Vec::from_iter(usages.iter().copied().filter(|it| is_arena(snapshot, process, it)));
        let by_domain = ["mapped", "resident"].map(|name| {
            Vec::from_iter(arenas.iter().copied().filter(|it| domain_of(snapshot, it).name == name))
        });
        let (sum, trend) = by_domain.iter().filter(|it| !it.is_empty()).find_map(|arenas| {
            let sum = sum_usages(arenas);
            let trend = trend(snapshot, &sum).filter(|it| goes_on(snapshot, process, it))?;
            Some((sum, trend))
        })?;
        let mut by_domain =
            ["heap", "mapped", "resident"].into_iter().map(|name| tables(digest, usages, name, &trend));
        let tables = by_domain.find(|it| !it.is_empty()).unwrap_or_default();
        Some(Self { process: sum.process, domain: sum.domain, trend, tables })
    }
}

/// With `--python-objects`, each object has its own line, and a leak of them is like any other.
fn has_objects_in_heap(process: &Process) -> bool {
    process.heap_source == "recorder" && !has_note(process, "pymalloc") && !has_note(process, "mimalloc")
}

fn has_note(process: &Process, kind: &str) -> bool {
    process.notes.iter().any(|it| it.kind == kind)
}

fn is_attached(process: &Process) -> bool {
    process.gaps.iter().any(|gap| gap.kind == "attached_late")
}

/// pymalloc maps each arena. mimalloc maps a gigabyte at once, so only its pages show its growth.
fn is_arena(snapshot: &Snapshot, process: &Process, usage: &Usage) -> bool {
    let is_mimallocs = || {
        let function = frames(snapshot, usage).next().and_then(|it| it.function.as_deref());
        has_note(process, "mimalloc")
            || function.is_some_and(|it| it.trim_start_matches('_').starts_with("mi_"))
    };
    is_python_arena(snapshot, usage) && (domain_of(snapshot, usage).name == "mapped" || is_mimallocs())
}

fn goes_on(snapshot: &Snapshot, process: &Process, trend: &Trend) -> bool {
    let traced = traced_span(snapshot, process);
    let lasted = trend.span.duration_ns();
    let has_shape = match trend.shape {
        Shape::Steady => true,
        Shape::Recent => lasted >= MIN_RECENT_NS.min(traced.duration_ns() / 3),
        // A program that has loaded its data and waits looks the same, unless it had been running before.
        Shape::Idle => {
            is_attached(process) || trend.span.from_ns.saturating_sub(traced.from_ns) >= lasted / 2
        }
        _ => false,
    };
    has_shape && lasted >= MIN_NS && trend.grown_bytes >= MIN_BYTES
}

/// The tables in one domain that have grown along with the arenas, the largest first.
fn tables(digest: &Digest, usages: &[&Usage], domain: &str, arenas: &Trend) -> Vec<Table> {
    let snapshot = &digest.snapshot;
    let process = &snapshot.processes[usages[0].process as usize];
    let mut by_line = BTreeMap::<_, Vec<_>>::new();
    for usage in
        usages.iter().filter(|it| domain_of(snapshot, it).name == domain && may_be_table(snapshot, it))
    {
        by_line.entry(line_of(digest, usage.stack)).or_default().push(*usage);
    }
    let table = |usages: Vec<&Usage>| {
        let stack = usages.iter().max_by_key(|it| highest(it))?.stack;
        let sizes = sizes(&sum_usages(&usages), has_exited(process));
        let &(last_ns, bytes) = sizes.last()?;
        // At a steady pace, a table's last doubling is in the second half. One that filled early is a cache's.
        let is_current = last_ns >= arenas.span.from_ns + arenas.span.duration_ns() / 3;
        let is_large = bytes >= arenas.grown_bytes / MAX_BYTES_PER_TABLE_BYTE;
        (is_large && (is_current || sizes.len() == 1)).then_some(Table { stack, bytes, sizes: sizes.len() })
    };
    let (mut grown, once): (Vec<_>, Vec<_>) =
        by_line.into_values().filter_map(table).partition(|it| it.sizes > 1);
    grown.sort_by_key(|it| Reverse(it.bytes));
    // A table that was large before the attach may not double twice in the trace.
    if grown.is_empty() && once.len() == 1 && is_attached(process) && domain == "mapped" {
        once
    } else {
        grown
    }
}

/// Whether the interpreter itself has asked malloc for a few blocks. Pages say nothing of blocks, so they need the name
/// of a function that makes tables.
fn may_be_table(snapshot: &Snapshot, usage: &Usage) -> bool {
    let native = || frames(snapshot, usage).take_while(|it| !is_python(it));
    if domain_of(snapshot, usage).name == "resident" {
        let mut functions = native().filter_map(|it| it.function.as_deref());
        return usage.kind == "anonymous"
            && functions.any(|name| RESIZERS.iter().any(|it| name.starts_with(it)));
    }
    let counters = usage.counters.unwrap_or_default();
    let is_break = native().any(|it| it.function.as_deref().is_some_and(|name| name.ends_with("brk")));
    counters.live_count.max(counters.peak_count) <= MAX_TABLE_BLOCKS
        && native().find(|it| !is_runtime(it)).is_some_and(|it| it.internal)
        && !is_break
        && !is_python_arena(snapshot, usage)
}

/// Each size that the usage has risen to and not fallen below since, with its time.
fn sizes(usage: &Usage, has_exited: bool) -> Vec<(u64, u64)> {
    let Some(timeline) = &usage.timeline else { return Vec::new() };
    let mut points =
        Vec::from_iter(timeline.start_ns.iter().copied().zip(timeline.end_bytes.iter().copied()));
    // Python frees its containers as it exits.
    while has_exited && points.last_chunk().is_some_and(|[before, last]| last.1 < before.1 || last.1 == 0) {
        points.pop();
    }
    let mut sizes = Vec::<(u64, u64)>::new();
    for (time, size) in points {
        let fallen_to = sizes.partition_point(|it| it.1 < size);
        let since = sizes.get(fallen_to).map_or(time, |it| it.0);
        sizes.truncate(fallen_to);
        sizes.extend((size > 0).then_some((since, size)));
    }
    sizes
}

fn describe(digest: &Digest, mut alike: Vec<Growth>) -> Finding {
    alike.sort_by_key(|it| Reverse(it.trend.grown_bytes));
    let first = &alike[0];
    let processes = Vec::from_iter(alike.iter().map(|it| it.process));
    let traced = |it: &Growth| traced_span(&digest.snapshot, &digest.snapshot.processes[it.process as usize]);
    let (_, grown) = most_at_once(alike.iter().map(|it| (traced(it), it.trend.grown_bytes)));
    let span = alike.iter().fold(first.trend.span, |span, it| span.union(it.trend.span)).duration_ns();
    let by_rates: f64 =
        alike.iter().map(|it| it.trend.bytes_per_minute * it.trend.span.duration_ns() as f64).sum();
    let estimated =
        digest.snapshot.processes[first.process as usize].domains[first.domain as usize].estimated;
    let line = |table: &Table| own_line(digest, table.stack);
    let cause = match &first.tables[..] {
        [] => "No container was seen to grow with them. Launch it with --python-objects to see each object's line.".into(),
        [only] if only.sizes == 1 => format!(
            "The one large block that Python has allocated and kept meanwhile is from {}. Check whether that line fills \
             a container that keeps them, or launch it with --python-objects.",
            line(only)
        ),
        [largest, rest @ ..] => {
            let second = rest.first().filter(|it| it.bytes >= largest.bytes / 8);
            format!(
                "The container that keeps doubling with them is filled by {}{}. Look for what should remove its entries.",
                line(largest),
                second.map(|it| format!(", and a smaller one by {}", line(it))).unwrap_or_default()
            )
        }
    };
    let text = format!(
        "Likely leak: Python's small objects have grown by {} in {}, at {} a minute, in {}. {cause}",
        mark_estimate(estimated, bytes(grown)),
        duration(span),
        mark_estimate(estimated, bytes((by_rates / span.max(1) as f64) as u64)),
        who(&digest.snapshot, &processes)
    );
    let (domain, stack) = (Some(first.domain), first.tables.first().map(|it| it.stack));
    Finding { kind: Kind::PythonObjects, processes, domain, bytes: grown, text, stack }
}

#[cfg(test)]
mod tests {
    use memtrace_proto::Gap;

    use super::*;
    use crate::model::made_up::{MIB, add_usage, job, native, python, timeline};

    const LIBC: &str = "/usr/lib/libc.so.6";

    fn interpreter() -> Frame {
        Frame { internal: true, ..native("?", "/usr/bin/python3.11") }
    }

    fn map(snapshot: &mut Snapshot, frames: &[Frame], level: impl Fn(u64) -> u64) {
        let points = (0..30).map(|second| (level(second), level(second)));
        add_usage(snapshot, "mapped", frames, timeline(points)).kind = "anonymous".into();
    }

    /// The heap is off. `search` maps the arenas, of which there are `arenas(second)`.
    fn service(arenas: impl Fn(u64) -> u64) -> Snapshot {
        let mut snapshot = job("python app.py", 30);
        let frames = [native("mmap64", LIBC), interpreter(), python("search", "/job/app.py")];
        map(&mut snapshot, &frames, |second| arenas(second) * MIB);
        snapshot
    }

    fn add_table(snapshot: &mut Snapshot, function: &str, size: impl Fn(u64) -> u64) {
        let frames =
            [native("mmap64", LIBC), native("malloc", LIBC), interpreter(), python(function, "/job/app.py")];
        map(snapshot, &frames, size);
    }

    fn doubling(second: u64) -> u64 {
        (second + 1).next_power_of_two() << 16
    }

    fn texts(snapshot: &Snapshot) -> Vec<String> {
        find(&Digest::of(snapshot, &[])).into_iter().map(|it| it.text).collect()
    }

    #[test]
    fn names_the_container_that_doubles_and_not_the_code_that_maps_the_arenas() {
        let mut snapshot = service(|second| second + 1);
        add_table(&mut snapshot, "fill_cache", |second| doubling(second.min(4)) * 64);
        add_table(&mut snapshot, "load_words", |_| 50 * MIB);
        add_table(&mut snapshot, "remember", doubling);
        let [text] = &texts(&snapshot)[..] else { panic!() };
        assert!(text.starts_with("Likely leak: Python's small objects have grown by 29.0 MiB"), "{text}");
        assert!(
            text.contains("is filled by remember (app.py:7). Look") && !text.contains("search"),
            "{text}"
        );
    }

    #[test]
    fn with_no_container_it_names_no_line() {
        let mut snapshot = service(|second| second * 100);
        add_table(&mut snapshot, "time_request", |second| doubling(second) / 64);
        let [text] = &texts(&snapshot)[..] else { panic!() };
        assert!(text.contains("No container was seen") && !text.contains("app.py:"), "{text}");
    }

    #[test]
    fn one_resize_is_a_hint_only_after_an_attach() {
        let mut snapshot = service(|second| second + 1);
        add_table(&mut snapshot, "remember", |second| if second > 5 { 40 * MIB } else { 0 });
        assert!(!texts(&snapshot)[0].contains("remember"));
        snapshot.processes[0].gaps.push(Gap { kind: "attached_late".into(), ..Gap::default() });
        assert!(texts(&snapshot)[0].contains("is from remember (app.py:7). Check whether"));
    }

    #[test]
    fn a_cache_that_fills_a_sawtooth_and_an_import_are_healthy() {
        assert_eq!(texts(&service(|second| second.min(10) * 4)), [""; 0]);
        assert_eq!(texts(&service(|second| 10 + second % 7 * 4)), [""; 0]);
        let mut snapshot = job("python app.py", 30);
        let importlib = Frame { internal: true, ..python("_find_and_load", "<frozen importlib._bootstrap>") };
        let frames = [native("mmap64", LIBC), interpreter(), importlib, python("<module>", "/job/app.py")];
        map(&mut snapshot, &frames, |second| second * MIB);
        assert_eq!(texts(&snapshot), [""; 0]);
    }

    #[test]
    fn objects_that_are_in_the_heap_are_left_to_the_finding_of_leaks() {
        let mut snapshot = service(|second| second + 1);
        snapshot.processes[0].heap_source = "recorder".into();
        assert_eq!(texts(&snapshot), [""; 0]);
    }
}
