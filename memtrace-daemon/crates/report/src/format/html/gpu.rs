//! The GPUs, PyTorch's pools, their segments, and out-of-memory errors.

use std::cmp::Reverse;

use hashbrown::HashMap;
use memtrace_proto::{Detail, Gpu, Snapshot, detail::Kind};
use serde_json::{Value, json};

use super::{
    domains::Domains,
    series::{Point, Series, microseconds},
    stacks::Table,
};
use crate::{
    display::units::number,
    model::gpu::{self, OutOfMemory, out_of_memory_errors},
};

/// The most segments and blocks in all the maps of GPU memory together.
const MAX_EXTENTS: usize = 100_000;
/// The most stacks that are shown of those that held memory at an error.
const MAX_HOLDERS: usize = 5;
/// The most points in a timeline of reserved bytes.
const MAX_POINTS: usize = 512;

pub fn stacks_of_errors(snapshot: &Snapshot) -> impl Iterator<Item = u32> {
    let details =
        out_of_memory_errors(snapshot).flat_map(|it| it.holders.iter().take(MAX_HOLDERS).chain([it.request]));
    details.filter_map(|detail| detail.stack)
}

pub fn errors(snapshot: &Snapshot, domains: &Domains, table: &Table) -> Vec<Value> {
    let stack = |detail: &Detail| detail.stack.map(|stack| table.index_of(stack));
    let describe = |OutOfMemory { request, holders }| {
        let holders = holders.iter().take(MAX_HOLDERS).map(|it| json!({"size": it.size, "stack": stack(it)}));
        json!({
            "process": request.process,
            "domain": domains.index(&snapshot.processes[request.process as usize].domains[request.domain as usize]),
            "time": microseconds(request.time_ns),
            "size": request.size,
            "allocated": request.total_allocated,
            "reserved": request.total_reserved,
            "stack": stack(request),
            "holders": Value::from_iter(holders),
        })
    };
    out_of_memory_errors(snapshot).map(describe).collect()
}

/// One for each GPU of each process.
pub fn devices(snapshot: &Snapshot) -> Vec<Value> {
    let all = snapshot
        .processes
        .iter()
        .enumerate()
        .flat_map(|(process, it)| it.gpus.iter().map(move |it| (process, it)));
    let describe = |(process, it): (usize, &Gpu)| {
        json!({
            "process": process,
            "device": it.device,
            "index": it.index,
            "uuid": it.uuid,
            "counted": it.counted_bytes,
            "driver": it.driver_bytes,
            "context": gpu::context_and_unseen(it),
            "outside": Value::from_iter(it.outside.iter().map(|share| json!([gpu::library_name(share), share.bytes]))),
        })
    };
    all.map(describe).collect()
}

/// One for each device of each process that uses PyTorch.
pub fn pools(snapshot: &Snapshot, domains: &Domains, table: &Table, notices: &mut Vec<String>) -> Vec<Value> {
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
    let room = MAX_EXTENTS / all.clone().count().max(1);
    let mut left_out = 0;
    let mut pools = Vec::new();
    for (process, at, domain, pool) in all {
        let details = details.remove(&(process, at)).unwrap_or_default();
        let events = details.iter().filter(|detail| gpu::action_name(detail).is_some());
        let reserved = events.map(|event| Point {
            start_ns: event.time_ns,
            max: event.total_reserved,
            end: event.total_reserved,
        });
        pools.push(json!({
            "process": process,
            "domain": domains.index(domain),
            "allocated": pool.reported_bytes,
            "reserved": domain.reserved_bytes,
            "free": pool.free_bytes,
            "largestFree": pool.largest_free_bytes,
            "private": pool.private_pool_bytes,
            "mayHidePrivate": gpu::may_hide_private_pools(&pool),
            "outside": pool.outside_bytes,
            "unseen": pool.unseen_bytes,
            "droppedEvents": pool.dropped_events,
            "reservedTimeline": Series::new(1, reserved, MAX_POINTS.min(room)),
            "segments": segments(&details, table, room, &mut left_out),
        }));
    }
    if left_out > 0 {
        notices.push(format!("The maps of GPU memory leave out {} of their segments.", number(left_out)));
    }
    pools
}

/// The largest segments with their blocks, up to `room` of both together. It adds the number of other segments to
/// `left_out`.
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
            let stack = it.stack.map(|stack| table.index_of(stack));
            json!([it.address - segment.address, it.size, stack, it.kind() == Kind::PendingBlock])
        });
        shown.push(json!({
            "address": format!("{:#x}", segment.address),
            "stream": format!("{:#x}", segment.stream),
            "size": segment.size,
            "expandable": segment.kind() == Kind::ExpandableSegment,
            "privatePool": segment.private_pool.map(|it| format!("({}, {})", it.first, it.second)),
            "blocks": Value::from_iter(inside),
        }));
    }
    shown
}
