//! PyTorch's pools, their segments, and out-of-memory errors.

use std::cmp::Reverse;

use hashbrown::HashMap;
use memtrace_proto::{Detail, Snapshot, detail::Kind};
use serde_json::{Value, json};

use super::{
    processes::Domains,
    series::{Series, microseconds},
    stacks::Table,
};
use crate::{devices, units::number};

/// The segments and blocks that all maps share.
const EXTENTS: usize = 100_000;
/// The stacks that are shown of those that were live at an error.
const HOLDERS: usize = 5;
const POINTS: usize = 512;

pub fn stacks_of_errors(snapshot: &Snapshot) -> impl Iterator<Item = u32> {
    let details =
        devices::errors(snapshot).flat_map(|(error, live)| live.iter().take(HOLDERS).chain([error]));
    details.filter_map(|detail| detail.stack)
}

pub fn errors(snapshot: &Snapshot, domains: &Domains, table: &Table) -> Vec<Value> {
    let stack = |detail: &Detail| detail.stack.map(|stack| table.place(stack));
    let describe = |(error, live): (&Detail, &[Detail])| {
        let holders = live.iter().take(HOLDERS).map(|it| json!({"size": it.size, "stack": stack(it)}));
        json!({
            "process": error.process,
            "domain": domains.index(&snapshot.processes[error.process as usize].domains[error.domain as usize]),
            "time": microseconds(error.time_ns),
            "size": error.size,
            "allocated": error.total_allocated,
            "reserved": error.total_reserved,
            "stack": stack(error),
            "holders": Value::from_iter(holders),
        })
    };
    devices::errors(snapshot).map(describe).collect()
}

/// One for each device of each process that uses PyTorch.
pub fn pools(snapshot: &Snapshot, domains: &Domains, table: &Table, merged: &mut Vec<String>) -> Vec<Value> {
    let mut details = HashMap::<_, Vec<&Detail>>::new();
    for detail in &snapshot.details {
        details.entry((detail.process as usize, detail.domain as usize)).or_default().push(detail);
    }
    let all = snapshot.processes.iter().enumerate().flat_map(|(process, it)| {
        it.domains
            .iter()
            .enumerate()
            .filter_map(move |(at, domain)| Some((process, at, domain, domain.pool?)))
    });
    let room = EXTENTS / all.clone().count().max(1);
    let mut left_out = 0;
    let mut pools = Vec::new();
    for (process, at, domain, pool) in all {
        let details = details.remove(&(process, at)).unwrap_or_default();
        let events = details.iter().filter(|detail| devices::action(detail).is_some());
        let reserved = events.map(|event| [event.time_ns, event.total_reserved, event.total_reserved]);
        pools.push(json!({
            "process": process,
            "domain": domains.index(domain),
            "allocated": pool.reported_bytes,
            "reserved": domain.reserved_bytes,
            "free": pool.free_bytes,
            "largestFree": pool.largest_free_bytes,
            "outside": pool.outside_bytes,
            "unseen": pool.unseen_bytes,
            "droppedEvents": pool.dropped_events,
            "reservedTimeline": Series::new(1, reserved, POINTS.min(room)),
            "segments": segments(&details, table, room, &mut left_out),
        }));
    }
    if left_out > 0 {
        merged.push(format!("The maps of GPU memory leave out {} of their segments.", number(left_out)));
    }
    pools
}

/// The largest segments, with their blocks, as far as there is `room` for both.
fn segments(details: &[&Detail], table: &Table, mut room: usize, left_out: &mut u64) -> Vec<Value> {
    let of_kinds = |kinds: [Kind; 2]| Vec::from_iter(details.iter().filter(|it| kinds.contains(&it.kind())));
    let mut segments = of_kinds([Kind::Segment, Kind::ExpandableSegment]);
    let mut blocks = of_kinds([Kind::Block, Kind::PendingBlock]);
    segments.sort_by_key(|segment| Reverse(segment.size));
    blocks.sort_by_key(|block| block.address);
    let mut shown = Vec::new();
    for segment in segments {
        let first_from = |address: u64| blocks.partition_point(|block| block.address < address);
        let inside =
            &blocks[first_from(segment.address)..first_from(segment.address.saturating_add(segment.size))];
        let Some(left) = room.checked_sub(1 + inside.len()) else {
            *left_out += 1;
            continue;
        };
        room = left;
        let inside = inside.iter().map(|it| {
            let stack = it.stack.map(|stack| table.place(stack));
            json!([it.address - segment.address, it.size, stack, it.kind() == Kind::PendingBlock])
        });
        shown.push(json!({
            "address": format!("{:#x}", segment.address),
            "stream": format!("{:#x}", segment.stream),
            "size": segment.size,
            "expandable": segment.kind() == Kind::ExpandableSegment,
            "blocks": Value::from_iter(inside),
        }));
    }
    shown
}
