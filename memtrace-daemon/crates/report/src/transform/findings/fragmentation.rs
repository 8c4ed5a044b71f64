//! Memory that the program has freed, and that malloc can't give back to the kernel.

use std::collections::BTreeMap;

use memtrace_proto::{Detail, Domain, Process, Snapshot, Timeline, detail};

use super::{
    Finding, Kind,
    holders::line_of,
    sentence::{line_and_caller, who},
    shares::{Share, at_one_time, largest_line, part_of, total},
};
use crate::{
    display::units::{bytes, count},
    model::process::traced_span,
    transform::digest::Digest,
};

const SECOND: u64 = 1_000_000_000;

/// It stands out from this size, and from one part in [`LEAST_SHARE`] of the process's own pages.
const LEAST_BYTES: u64 = 32 << 20;
const LEAST_SHARE: u64 = 4;

/// What has gone unused for this long is not about to be used again, or freed by a program that is ending.
const LONG_UNUSED: u64 = 60 * SECOND;

/// The most that headers and padding add to a small block.
const BLOCK_OVERHEAD: u64 = 32;

/// Holes of this mean size have whole pages, which `malloc_trim` gives back.
const TRIMMABLE_HOLE: u64 = 16 << 10;

/// With any other gap, live blocks may be missing from the heap, and would pass for free memory.
const HARMLESS_GAPS: &[&str] = &["attached_late", "truncated_stacks", "python_unreadable", "over_budget"];

pub(super) fn find(digest: &Digest) -> Vec<Finding> {
    let snapshot = &digest.snapshot;
    let mut by_line = BTreeMap::<_, Vec<_>>::new();
    for share in (0..snapshot.processes.len() as u32).filter_map(|process| share(snapshot, process)) {
        let line = largest_line(digest, std::slice::from_ref(&share)).map(|line| line_of(digest, line.stack));
        by_line.entry(line).or_default().push(share);
    }
    by_line.into_values().map(|shares| describe(digest, &at_one_time(digest, shares))).collect()
}

fn pins(snapshot: &Snapshot, process: u32) -> impl Iterator<Item = (u32, &Detail)> {
    let pins =
        snapshot.details.iter().filter(move |it| it.kind() == detail::Kind::Pin && it.process == process);
    pins.filter_map(|pin| Some((pin.stack?, pin)))
}

/// What the process holds free, if that stands out.
fn share(snapshot: &Snapshot, index: u32) -> Option<Share> {
    let process = &snapshot.processes[index as usize];
    let footprint = process.footprint?;
    let (domain, heap) = (0..).zip(&process.domains).find(|(_, it)| it.name == "heap")?;
    let free = footprint.pinned_bytes.or_else(|| free_in_sampled_heap(process, heap))?;
    let not_own = [footprint.inherited_bytes, footprint.shared_bytes, footprint.file_bytes];
    let own = footprint.rss_bytes.saturating_sub(total(not_own));
    let stands_out = free >= LEAST_BYTES.max(own / LEAST_SHARE) && has_lasted(snapshot, process, heap, free);
    let parts = || pins(snapshot, index).map(|(stack, pin)| (stack, pin.size)).collect();
    stands_out.then(|| Share { process: index, domain, bytes: free, parts: parts() })
}

/// A sampled heap has no pins. This is what its allocator holds beyond the live blocks, as far as it was seen to be freed.
fn free_in_sampled_heap(process: &Process, heap: &Domain) -> Option<u64> {
    let counters = heap.counters?;
    let unused = process.footprint?.allocator_unused_bytes;
    let free = unused.saturating_sub(counters.live_count.saturating_mul(BLOCK_OVERHEAD));
    let is_known = heap.estimated && process.gaps.iter().all(|gap| HARMLESS_GAPS.contains(&&*gap.kind));
    is_known.then(|| free.min(counters.peak_bytes.saturating_sub(counters.live_bytes)))
}

/// How a heap has used the memory that is free now.
#[derive(Default)]
struct Use {
    /// When it last had half of that in live blocks.
    last_ns: Option<u64>,
    /// The longest that it has left it free before, if it has used it again afterwards.
    longest_pause_ns: Option<u64>,
}

fn use_of(timeline: &Timeline, live: u64, free: u64) -> Use {
    let mut found = Use::default();
    let mut before = 0;
    let mut was_emptied = false;
    for ((&start, &max), &end) in timeline.start_ns.iter().zip(&timeline.max_bytes).zip(&timeline.end_bytes) {
        if max.max(before) >= live.saturating_add(free / 2) {
            let pause = found.last_ns.filter(|_| was_emptied).map(|last| start.saturating_sub(last));
            found.longest_pause_ns = found.longest_pause_ns.max(pause);
            found.last_ns = Some(start.saturating_add(timeline.interval_ns));
            was_emptied = false;
        }
        was_emptied |= end <= live.saturating_add(free / 4);
        before = end;
    }
    found
}

/// Whether the free memory has lain unused. A pool between two jobs has as much, and so has a program that is ending.
fn has_lasted(snapshot: &Snapshot, process: &Process, heap: &Domain, free: u64) -> bool {
    let Some((timeline, counters)) = heap.timeline.as_ref().zip(heap.counters) else { return false };
    let span = traced_span(snapshot, process);
    let used = use_of(timeline, counters.live_bytes, free);
    let least = match used.longest_pause_ns {
        Some(pause) => pause.saturating_mul(3).max(LONG_UNUSED),
        None => (span.duration_ns() / 10).clamp(SECOND, LONG_UNUSED),
    };
    span.to_ns.saturating_sub(used.last_ns.unwrap_or(span.from_ns)) >= least
}

fn describe(digest: &Digest, shares: &[Share]) -> Finding {
    let snapshot = &digest.snapshot;
    let processes = Vec::from_iter(shares.iter().map(|share| share.process));
    let free = total(shares.iter().map(|share| share.bytes));
    let opening = format!("In {}, malloc holds {} free", who(snapshot, &processes), bytes(free));
    let line = largest_line(digest, shares);
    let text = match line {
        None => format!(
            "{opening} and has not given it back to the kernel. A sampled heap can't show which blocks pin it: \
             trace it with --heap exact."
        ),
        Some(line) => {
            let pins = processes.iter().flat_map(|&process| pins(snapshot, process));
            let pins = Vec::from_iter(
                pins.filter(|&(stack, _)| line_of(digest, stack) == line_of(digest, line.stack)),
            );
            let blocks = total(pins.iter().map(|(_, pin)| pin.count));
            let live = total(pins.iter().map(|(_, pin)| pin.requested_size));
            let part = part_of(line, free);
            let or_trim = if line.bytes / blocks.max(1) >= TRIMMABLE_HOLE {
                ", or call malloc_trim(0) after the frees"
            } else {
                ""
            };
            format!(
                "{opening}, {part}pinned by {} ({}) from {}. Allocate what lives long apart from what is soon \
                 freed{or_trim}.",
                count(blocks, "live block", "live blocks"),
                bytes(live),
                line_and_caller(digest, line),
            )
        }
    };
    let stack = line.map(|line| line.stack);
    Finding { kind: Kind::Fragmentation, processes, domain: Some(shares[0].domain), bytes: free, text, stack }
}

#[cfg(test)]
mod tests {
    use memtrace_proto::{Footprint, Gap};

    use super::*;
    use crate::model::made_up::{MIB, add_stack, add_usage, job, native, timeline};

    /// Its live heap has these MiB, one figure a second, and at the end 170 MiB is free and pinned.
    fn server(live: &[u64]) -> Snapshot {
        let mut snapshot = job("server", live.len() as u64);
        let points = live.iter().map(|&size| (size * MIB, size * MIB));
        add_usage(&mut snapshot, "heap", &[native("read_body", "/srv/server")], timeline(points));
        let live = live[live.len() - 1] * MIB;
        snapshot.processes[0].footprint = Some(Footprint {
            rss_bytes: live + 172 * MIB,
            heap_live_bytes: Some(live),
            allocator_unused_bytes: 171 * MIB,
            pinned_bytes: Some(170 * MIB),
            ..Footprint::default()
        });
        pin(&mut snapshot, "open_session", 170 * MIB, 600);
        snapshot
    }

    fn pin(snapshot: &mut Snapshot, function: &str, size: u64, count: u64) {
        let stack = Some(add_stack(snapshot, &[native(function, "/srv/server")]));
        let kind = detail::Kind::Pin.into();
        snapshot.details.push(Detail {
            kind,
            stack,
            size,
            count,
            requested_size: 96 * count,
            ..Detail::default()
        });
    }

    fn texts(snapshot: &Snapshot) -> Vec<String> {
        find(&Digest::of(snapshot, &[])).into_iter().map(|it| it.text).collect()
    }

    const FREED: &[u64] = &[60, 171, 1, 1, 1];

    #[test]
    fn the_blocks_that_pin_are_named_and_not_those_that_were_freed() {
        let expected = "In pid 100 (server), malloc holds 170 MiB free, pinned by 600 live blocks (56.2 KiB) from \
                        open_session (server). Allocate what lives long apart from what is soon freed, or call \
                        malloc_trim(0) after the frees.";
        assert_eq!(texts(&server(FREED)), [expected]);
        // Holes that were too small to be used again were never all live at once.
        assert_eq!(texts(&server(&[20, 40, 20, 40, 20])), [expected]);
    }

    #[test]
    fn a_line_that_pins_only_a_part_is_said_to_and_small_holes_are_not_to_be_trimmed() {
        let mut snapshot = server(FREED);
        snapshot.details.clear();
        pin(&mut snapshot, "intern", 100 * MIB, 50_000);
        pin(&mut snapshot, "open_session", 70 * MIB, 600);
        let text = texts(&snapshot).remove(0);
        assert!(
            text.contains("170 MiB free, 100 MiB of it pinned by 50,000 live blocks (4.58 MiB) from intern")
        );
        assert!(!text.contains("malloc_trim"), "{text}");
    }

    #[test]
    fn workers_with_one_cause_are_one_finding() {
        let mut snapshot = server(FREED);
        snapshot.processes.push(Process { id: 2, pid: 101, ..snapshot.processes[0].clone() });
        snapshot.details.push(Detail { process: 1, ..snapshot.details[0] });
        let [text] = &texts(&snapshot)[..] else { panic!() };
        assert!(
            text.starts_with("In pid 100, 101 (server), malloc holds 340 MiB free, pinned by 1,200"),
            "{text}"
        );
    }

    #[test]
    fn healthy_heaps_with_as_much_free_memory_are_left_alone() {
        let long_job = [vec![171; 100], vec![1; 5]].concat();
        for (why, live) in [
            ("a pool that uses it again", &[171, 1, 1, 171, 1, 1, 171, 1, 1, 1, 1, 1][..]),
            ("a program that frees all as it ends", &[60, 171, 171, 1]),
            ("the same after a long run", &long_job),
            ("a small part of a large heap", &[2000, 2171, 2000, 2000, 2000]),
        ] {
            assert_eq!(texts(&server(live)), [""; 0], "{why}");
        }
        let idle_pool = [vec![171, 1, 171], vec![1; 70]].concat();
        assert_eq!(texts(&server(&idle_pool)).len(), 1);
    }

    #[test]
    fn without_pins_only_a_sampled_heap_that_has_freed_as_much_has_a_finding() {
        let without_pins = |live: &[u64], is_sampled, gap: &str| {
            let mut snapshot = server(live);
            snapshot.details.clear();
            let process = &mut snapshot.processes[0];
            process.footprint.as_mut().unwrap().pinned_bytes = None;
            process.domains[0].estimated = is_sampled;
            process.gaps.push(Gap { kind: gap.into(), ..Gap::default() });
            texts(&snapshot)
        };
        let text = without_pins(FREED, true, "attached_late").remove(0);
        assert!(text.contains("170 MiB free and has not") && text.ends_with("--heap exact."), "{text}");
        assert!(without_pins(FREED, true, "allocator_not_probed").is_empty());
        assert!(without_pins(FREED, false, "attached_late").is_empty());
        assert!(without_pins(&[9, 9, 9], true, "attached_late").is_empty());
    }
}
