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
    model::{
        process::{has_exited, traced_span},
        timeline::TimeSpan,
    },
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
    let (free, own) = match pins(snapshot, index).next().filter(|(_, pin)| pin.time_ns != 0) {
        // The process has freed these pins as it ended, so its footprint no longer has them.
        Some((_, pin)) => {
            let bytes = total(pins(snapshot, index).map(|(_, pin)| pin.size));
            let resident = process.domains.iter().find(|it| it.name == "resident").and_then(|it| it.counters);
            (
                Free { bytes, live: pin.total_allocated, time_ns: pin.time_ns },
                resident.map_or(0, |it| it.peak_bytes),
            )
        }
        None => {
            let bytes = footprint.pinned_bytes.or_else(|| free_in_sampled_heap(process, heap))?;
            let not_own = total([footprint.inherited_bytes, footprint.shared_bytes, footprint.file_bytes]);
            let free = Free { bytes, live: heap.counters?.live_bytes, time_ns: u64::MAX };
            (free, footprint.rss_bytes.saturating_sub(not_own))
        }
    };
    let stands_out = free.bytes >= LEAST_BYTES.max(own / LEAST_SHARE)
        && free.has_lasted(heap.timeline.as_ref()?, traced_span(snapshot, process));
    let parts = || pins(snapshot, index).map(|(stack, pin)| (stack, pin.size)).collect();
    stands_out.then(|| Share { process: index, domain, bytes: free.bytes, parts: parts() })
}

/// A sampled heap has no pins. This is what its allocator holds beyond the live blocks, as far as it was seen to be freed.
fn free_in_sampled_heap(process: &Process, heap: &Domain) -> Option<u64> {
    let counters = heap.counters?;
    let unused = process.footprint?.allocator_unused_bytes;
    let free = unused.saturating_sub(counters.live_count.saturating_mul(BLOCK_OVERHEAD));
    let is_known = heap.estimated && process.gaps.iter().all(|gap| HARMLESS_GAPS.contains(&&*gap.kind));
    is_known.then(|| free.min(counters.peak_bytes.saturating_sub(counters.live_bytes)))
}

/// A heap's free memory at one moment.
struct Free {
    bytes: u64,
    /// The live heap at that moment.
    live: u64,
    time_ns: u64,
}

impl Free {
    /// Whether it has lain unused. A pool between two jobs has as much, and so has a program that is freeing its data.
    fn has_lasted(&self, timeline: &Timeline, span: TimeSpan) -> bool {
        let above = |part: u64| self.live.saturating_add(self.bytes / part);
        // When half of it was last in live blocks; and the longest that the heap has done without it in between.
        let mut last_used = None;
        let mut longest_pause = None;
        let mut was_emptied = false;
        // From when the heap had come down to its size at the moment, until it left that again.
        let mut from_ns = Some(span.from_ns);
        let mut to_ns = span.to_ns;
        let mut before = 0;
        for ((&start, &max), &end) in
            timeline.start_ns.iter().zip(&timeline.max_bytes).zip(&timeline.end_bytes)
        {
            let after = start.saturating_add(timeline.interval_ns);
            if max.max(before) >= above(2) {
                let pause = last_used.filter(|_| was_emptied).map(|last| start.saturating_sub(last));
                longest_pause = longest_pause.max(pause);
                last_used = Some(after);
                was_emptied = false;
                from_ns = None;
            }
            was_emptied |= end <= above(4);
            from_ns = from_ns.or((end <= above(16)).then_some(after));
            if after > self.time_ns && end < self.live.saturating_sub(self.bytes / 16) {
                to_ns = to_ns.min(start);
            }
            before = end;
        }
        let least = match longest_pause {
            Some(pause) => pause.saturating_mul(3).max(LONG_UNUSED),
            None => (span.duration_ns() / 10).clamp(SECOND, LONG_UNUSED),
        };
        from_ns.is_some_and(|from_ns| to_ns.saturating_sub(from_ns) >= least)
    }
}

fn describe(digest: &Digest, shares: &[Share]) -> Finding {
    let snapshot = &digest.snapshot;
    let processes = Vec::from_iter(shares.iter().map(|share| share.process));
    let free = total(shares.iter().map(|share| share.bytes));
    let line = largest_line(digest, shares);
    let has_ended = processes.iter().all(|&it| has_exited(&snapshot.processes[it as usize]));
    let holds = if has_ended { "held" } else { "holds" };
    let at_least = if line.is_none() { "at least " } else { "" };
    let opening = format!("In {}, malloc {holds} {at_least}{} free", who(snapshot, &processes), bytes(free));
    let text = match line {
        None => {
            format!("{opening}. A sampled heap can't show which blocks pin that: trace it with --heap exact.")
        }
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
            ("the same when that is slow", &[171, 150, 130, 110, 90, 70, 50, 30, 15, 1]),
            ("a small part of a large heap", &[2000, 2171, 2000, 2000, 2000]),
        ] {
            assert_eq!(texts(&server(live)), [""; 0], "{why}");
        }
        let idle_pool = [vec![171, 1, 171], vec![1; 70]].concat();
        assert_eq!(texts(&server(&idle_pool)).len(), 1);
    }

    #[test]
    fn pins_from_before_a_teardown_count_unless_they_are_from_the_midst_of_it() {
        let ended = |live: &[u64], second: usize| {
            let mut snapshot = server(live);
            snapshot.processes[0].footprint.as_mut().unwrap().pinned_bytes = Some(0);
            snapshot.details[0].time_ns = second as u64 * SECOND + 1;
            snapshot.details[0].total_allocated = live[second] * MIB;
            texts(&snapshot)
        };
        assert!(ended(&[400, 230, 230, 230, 230, 0], 3)[0].contains("170 MiB free, pinned by 600"));
        assert!(ended(&[400, 360, 320, 280, 230, 190, 150, 100, 50, 0], 4).is_empty());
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
        assert!(text.contains("at least 170 MiB free. A") && text.ends_with("--heap exact."), "{text}");
        assert!(without_pins(FREED, true, "allocator_not_probed").is_empty());
        assert!(without_pins(FREED, false, "attached_late").is_empty());
        assert!(without_pins(&[9, 9, 9], true, "attached_late").is_empty());
    }
}
