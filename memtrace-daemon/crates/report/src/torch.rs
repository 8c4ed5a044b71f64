//! The pickle that PyTorch's memory visualizer and `_memory_viz.py` read.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
};

use anyhow::bail;
use memtrace_proto::{Detail, Domain, Snapshot, detail::Kind};

use super::{devices, frames, pickle::Pickler};

/// PyTorch serves requests of up to 1 MiB from segments of this size.
const SMALL_SEGMENT: u64 = 2 << 20;

/// The format has room for one process.
pub fn check(snapshot: &Snapshot) -> anyhow::Result<()> {
    let with_gpu =
        snapshot.processes.iter().filter(|process| process.domains.iter().any(|it| it.pool.is_some()));
    match &Vec::from_iter(with_gpu.map(frames::pid).collect::<BTreeSet<_>>())[..] {
        [] => {
            bail!(
                "no process has used PyTorch's CUDA allocator in this trace, so there is nothing to write in its format{}",
                super::devices::late_hint(snapshot)
            )
        }
        [_] => Ok(()),
        pids => bail!("PyTorch's format holds one process. Choose with --pid: {}", pids.join(", ")),
    }
}

/// A segment, and its blocks in order.
type Filled<'a> = (Detail, Vec<&'a Detail>);

/// Every block needs a segment, so one that was cut from a segment older than the trace gets one of its own.
fn fill_segments<'a>(details: &[&'a Detail]) -> Vec<Filled<'a>> {
    let is_segment = |detail: &&&Detail| matches!(detail.kind(), Kind::Segment | Kind::ExpandableSegment);
    let mut segments: BTreeMap<_, _> =
        details.iter().filter(is_segment).map(|it| (it.address, (**it, Vec::new()))).collect();
    for &block in details.iter().filter(|detail| matches!(detail.kind(), Kind::Block | Kind::PendingBlock)) {
        match segments.range_mut(..=block.address).next_back() {
            Some((_, (segment, blocks))) if end(block) <= end(segment) => blocks.push(block),
            _ => drop(
                segments
                    .insert(block.address, (Detail { kind: Kind::Segment.into(), ..*block }, vec![block])),
            ),
        }
    }
    segments.into_values().collect()
}

/// A segment and a block that stand for what is older than the trace, so that the totals are PyTorch's.
fn unseen(domain: &Domain, known: &[Filled]) -> Option<(Detail, Detail)> {
    let allocated = domain.pool?.unseen_bytes;
    let size = known
        .iter()
        .fold(domain.reserved_bytes?, |rest, (segment, _)| rest.saturating_sub(segment.size))
        .max(allocated);
    let detail =
        |kind: Kind, size| Detail { kind: kind.into(), size, requested_size: size, ..Detail::default() };
    (size > 0).then(|| (detail(Kind::Segment, size), detail(Kind::Block, allocated)))
}

fn end(detail: &Detail) -> u64 {
    detail.address.saturating_add(detail.size)
}

fn write_frames(out: &mut Pickler, snapshot: &Snapshot, stack: Option<u32>) -> io::Result<()> {
    out.text("frames")?;
    let Some(stack) = stack else { return out.list([(); 0], |_, ()| Ok(())) };
    let frame = |out: &mut Pickler, &index: &u32| {
        let frame = &snapshot.frames[index as usize];
        let file = frame.file.as_deref().or(frame.module.as_deref()).unwrap_or("??");
        out.shared(snapshot.stacks.len() as u32 + index, |out| {
            out.dict(|out| {
                out.texts(&[("name", &frames::function(frame)), ("filename", file)])?;
                out.numbers(&[("line", frame.line.unwrap_or(0).into())])
            })
        })
    };
    out.shared(stack, |out| out.list(&snapshot.stacks[stack as usize].frames, frame))
}

fn write_segment(
    out: &mut Pickler,
    snapshot: &Snapshot,
    device: u32,
    (segment, blocks): &Filled,
) -> io::Result<()> {
    let mut tiles = Vec::new();
    let mut free_from = segment.address;
    for block in blocks.iter().copied().map(Some).chain([None]) {
        let size = block.map_or(end(segment), |block| block.address).saturating_sub(free_from);
        tiles.extend((size > 0).then(|| Detail { address: free_from, size, ..Detail::default() }));
        tiles.extend(block.copied());
        free_from = block.map_or(0, end);
    }
    let sum =
        |size: fn(&Detail) -> u64| blocks.iter().fold(0u64, |sum, block| sum.saturating_add(size(block)));
    out.dict(|out| {
        out.numbers(&[
            ("device", device.into()),
            ("address", segment.address),
            ("total_size", segment.size),
            ("stream", segment.stream),
            ("allocated_size", sum(|block| if block.kind() == Kind::Block { block.size } else { 0 })),
            ("active_size", sum(|block| block.size)),
            ("requested_size", sum(|block| block.requested_size)),
        ])?;
        out.texts(&[(
            "segment_type",
            if segment.requested_size <= SMALL_SEGMENT { "small" } else { "large" },
        )])?;
        out.text("segment_pool_id").and_then(|()| out.pair(0, 0))?;
        out.text("is_expandable").and_then(|()| out.flag(segment.kind() == Kind::ExpandableSegment))?;
        write_frames(out, snapshot, segment.stack)?;
        out.text("blocks")?;
        out.list(&tiles, |out, block| {
            let state = match block.kind() {
                Kind::Block => "active_allocated",
                Kind::PendingBlock => "active_pending_free",
                _ => "inactive",
            };
            out.dict(|out| {
                out.numbers(&[
                    ("address", block.address),
                    ("size", block.size),
                    ("requested_size", block.requested_size),
                ])?;
                out.texts(&[("state", state)])?;
                write_frames(out, snapshot, block.stack)
            })
        })
    })
}

pub fn write(snapshot: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    // If the process has exec'd, its last program is the one.
    let process =
        snapshot.processes.iter().rposition(|process| process.domains.iter().any(|it| it.pool.is_some()));
    let mut by_device: Vec<Vec<&Detail>> = Vec::new();
    for detail in snapshot.details.iter().filter(|detail| Some(detail.process as usize) == process) {
        let domain = &snapshot.processes[detail.process as usize].domains[detail.domain as usize];
        if let Some(device) = devices::gpu_index(domain).filter(|_| domain.pool.is_some()) {
            by_device.resize_with(by_device.len().max(usize::from(device) + 1), Vec::new);
            by_device[usize::from(device)].push(detail);
        }
    }
    let started = snapshot.info.as_ref().map_or(0, |info| info.started_unix_ns);
    let event = |out: &mut Pickler, (event, action): (&Detail, &str)| {
        out.dict(|out| {
            out.texts(&[("action", action)])?;
            out.numbers(&[
                (if event.kind() == Kind::Oom { "device_free" } else { "addr" }, event.address),
                ("size", event.requested_size),
                ("stream", event.stream),
                ("time_us", started.saturating_add(event.time_ns) / 1000),
            ])?;
            write_frames(out, snapshot, event.stack)
        })
    };
    let mut filled: Vec<_> = by_device.iter().map(|all| fill_segments(all)).collect();
    let domains = process.iter().flat_map(|&index| &snapshot.processes[index].domains);
    let older: Vec<_> = domains
        .filter_map(|domain| {
            let device = usize::from(devices::gpu_index(domain)?);
            Some((device, unseen(domain, filled.get(device)?)?))
        })
        .collect();
    for (device, (segment, block)) in &older {
        filled[*device].insert(0, (*segment, Vec::from_iter((block.size > 0).then_some(block))));
    }
    let segments = (0..).zip(filled).flat_map(|(device, all)| all.into_iter().map(move |it| (device, it)));
    Pickler::write(out, |out| {
        out.dict(|out| {
            out.text("segments")?;
            out.list(segments, |out, (device, segment)| write_segment(out, snapshot, device, &segment))?;
            out.text("device_traces")?;
            out.list(&by_device, |out, all| {
                out.list(all.iter().filter_map(|&it| Some((it, devices::action(it)?))), event)
            })
        })
    })
}
