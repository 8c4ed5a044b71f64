//! The part of a snapshot that describes a GPU's memory.

use memtrace_core::{
    domain::{Domain, DomainSummary, Gpu},
    ledger::{Action, Extent, ExtentKind, PrivatePool},
    stack::{Cut, StackRef},
};
use memtrace_proto::{self as proto, Detail, detail::Kind};

use super::Session;
use crate::gpu::uuid_text;

/// What the books say of it. The driver's part is added later.
pub fn gpu(gpu: &Gpu) -> proto::Gpu {
    let share = |(module, bytes): &(Option<String>, u64)| proto::LibraryShare {
        module: module.clone(),
        bytes: *bytes,
    };
    proto::Gpu {
        device: Domain::Cuda(gpu.device).device(),
        index: None,
        uuid: gpu.uuid.as_ref().map(uuid_text),
        counted_bytes: Some(gpu.counted),
        driver_bytes: None,
        outside: gpu.outside.iter().map(share).collect(),
    }
}

fn private_pool(PrivatePool(first, second): PrivatePool) -> proto::PrivatePool {
    proto::PrivatePool { first, second }
}

/// `gpus` are those of the same process.
pub fn pool(summary: &DomainSummary, gpus: &[Gpu]) -> Option<proto::Pool> {
    let Domain::Torch(device) = summary.domain else { return None };
    let pool = &summary.pool;
    let live = summary.statement.total.live.bytes;
    let unseen = summary.statement.accounts.iter().find(|account| account.stack.cut == Some(Cut::Unseen));
    let unseen_bytes = unseen.map_or(0, |account| account.counters().live.bytes);
    let outside = |device| gpus.iter().find(|it| it.device == device).map_or(0, Gpu::outside_bytes);
    let private_pool_bytes = pool.private_free();
    let not_free = [pool.allocated, pool.pending_bytes(), private_pool_bytes.unwrap_or(0)];
    Some(proto::Pool {
        reported_bytes: pool.allocated,
        unseen_bytes,
        free_bytes: not_free.into_iter().fold(pool.reserved, u64::saturating_sub),
        private_pool_bytes,
        unseen_reserved_bytes: pool.reserved.saturating_sub(pool.segment_bytes()),
        largest_free_bytes: (unseen_bytes == 0
            && live == pool.allocated
            && pool.segment_bytes() == pool.reserved)
            .then(|| pool.largest_free()),
        outside_bytes: (outside(None) == 0).then(|| outside(Some(device))),
        dropped_events: pool.dropped_events,
    })
}

fn extent_kind(kind: ExtentKind) -> Kind {
    match kind {
        ExtentKind::Block => Kind::Block,
        ExtentKind::PendingBlock => Kind::PendingBlock,
        ExtentKind::Segment => Kind::Segment,
        ExtentKind::ExpandableSegment => Kind::ExpandableSegment,
    }
}

fn event_kind(action: Action) -> Kind {
    match action {
        Action::Alloc => Kind::Alloc,
        Action::FreeRequested => Kind::FreeRequested,
        Action::FreeCompleted => Kind::FreeCompleted,
        Action::SegmentAlloc => Kind::SegmentAlloc,
        Action::SegmentFree => Kind::SegmentFree,
        Action::SegmentMap => Kind::SegmentMap,
        Action::SegmentUnmap => Kind::SegmentUnmap,
        Action::OutOfMemory => Kind::Oom,
    }
}

/// `base` has the indexes of the process and the domain, and `index` gives that of a stack.
pub fn details(
    session: &Session,
    mut index: impl FnMut(&StackRef) -> u32,
    summary: &DomainSummary,
    base: Detail,
) -> Vec<Detail> {
    let mut out = Vec::new();
    let mut detail = |kind: Kind, address, extent: &Extent<StackRef>| Detail {
        kind: kind.into(),
        stack: extent.stack.as_ref().map(&mut index),
        address,
        size: extent.size,
        requested_size: extent.requested,
        stream: extent.stream,
        private_pool: extent.private_pool.map(private_pool),
        ..base
    };
    let extents = summary.pool.segments.iter().chain(&summary.pool.blocks);
    out.extend(extents.map(|(&address, extent)| detail(extent_kind(extent.kind), address, extent)));
    out.extend(summary.pool.events.iter().map(|event| Detail {
        time_ns: session.since_start(event.time),
        thread: event.thread,
        total_allocated: event.allocated,
        total_reserved: event.reserved,
        ..detail(event_kind(event.action), event.address, &event.extent)
    }));
    for error in &summary.out_of_memory {
        let base = Detail { time_ns: session.since_start(error.at.time), thread: error.at.thread, ..base };
        out.push(Detail {
            kind: Kind::Error.into(),
            stack: Some(index(&error.stack)),
            size: error.requested,
            requested_size: error.requested,
            total_allocated: error.allocated,
            total_reserved: error.reserved,
            private_pool: error.private_pool.map(private_pool),
            private_pool_bytes: error.private_free,
            ..base
        });
        out.extend(error.live.iter().map(|(stack, live)| Detail {
            kind: Kind::LiveAtError.into(),
            stack: Some(index(stack)),
            size: live.bytes,
            count: live.count,
            ..base
        }));
    }
    out
}
