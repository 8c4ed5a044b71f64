//! The pickle that PyTorch's memory visualizer and `_memory_viz.py` read.

mod history;
mod pickle;
mod segments;

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use memtrace_proto::{Detail, Domain, Snapshot, detail::Kind};

use self::{
    history::History,
    pickle::Pickler,
    segments::{BlockState, Segment, segments},
};
use crate::{
    model::{frame, gpu, process::pid_label},
    transform::error::{Error, Reason},
};

/// PyTorch serves requests of up to 1 MiB from segments of this size.
const SMALL_SEGMENT: u64 = 2 << 20;

/// Fails unless exactly one process has used PyTorch's CUDA allocator, since the format has room for no more.
pub fn check(snapshot: &Snapshot) -> Result<(), Error> {
    let pids: BTreeSet<_> = snapshot.processes.iter().filter(|it| gpu::has_pool(it)).map(pid_label).collect();
    let is_rewound = |it: &Domain| it.name == "torch" && gpu::index(it).is_some() && it.resolution.is_some();
    match pids.len() {
        0 if snapshot.processes.iter().flat_map(|it| &it.domains).any(is_rewound) => {
            Err(Reason::TorchEventsDropped.into())
        }
        0 => Err(Reason::NoTorchProcess { hint: gpu::late_attach_hint(snapshot) }.into()),
        1 => Ok(()),
        _ => Err(Reason::SeveralTorchProcesses(pids.into_iter().collect()).into()),
    }
}

fn write_frames(out: &mut Pickler, snapshot: &Snapshot, stack: Option<u32>) -> io::Result<()> {
    out.text("frames")?;
    let Some(stack) = stack else { return out.list([(); 0], |_, ()| Ok(())) };
    let frame = |out: &mut Pickler, &index: &u32| {
        let frame = &snapshot.frames[index as usize];
        let file = frame.file.as_deref().or(frame.module.as_deref()).unwrap_or("??");
        // The memo's keys are the stacks' indexes, and after those the frames'.
        out.memoized(snapshot.stacks.len() as u32 + index, |out| {
            out.dict(|out| {
                out.texts(&[("name", &frame::function(frame)), ("filename", file)])?;
                out.numbers(&[("line", frame.line.unwrap_or(0).into())])
            })
        })
    };
    out.memoized(stack, |out| out.list(&snapshot.stacks[stack as usize].frames, frame))
}

/// The ordinary pool's id is (0, 0).
fn write_pool(out: &mut Pickler, key: &str, detail: &Detail) -> io::Result<()> {
    let pool = detail.private_pool.unwrap_or_default();
    out.text(key)?;
    out.pair(pool.first.into(), pool.second.into())
}

fn write_block(out: &mut Pickler, snapshot: &Snapshot, state: BlockState, block: &Detail) -> io::Result<()> {
    let state = match state {
        BlockState::Allocated => "active_allocated",
        BlockState::PendingFree => "active_pending_free",
        BlockState::Free => "inactive",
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
}

fn write_segment(out: &mut Pickler, snapshot: &Snapshot, device: u64, segment: &Segment) -> io::Result<()> {
    let Segment { detail, blocks } = segment;
    let sum = |size: fn(&Detail) -> u64| blocks.iter().map(size).fold(0, u64::saturating_add);
    out.dict(|out| {
        out.numbers(&[
            ("device", device),
            ("address", detail.address),
            ("total_size", detail.size),
            ("stream", detail.stream),
            ("allocated_size", sum(|block| if block.kind() == Kind::Block { block.size } else { 0 })),
            ("active_size", sum(|block| block.size)),
            ("requested_size", sum(|block| block.requested_size)),
        ])?;
        out.texts(&[(
            "segment_type",
            if detail.requested_size <= SMALL_SEGMENT { "small" } else { "large" },
        )])?;
        write_pool(out, "segment_pool_id", detail)?;
        out.text("is_expandable").and_then(|()| out.boolean(detail.kind() == Kind::ExpandableSegment))?;
        write_frames(out, snapshot, detail.stack)?;
        out.text("blocks")?;
        out.list(segment.all_blocks(), |out, (state, block)| write_block(out, snapshot, state, &block))
    })
}

/// Writes the allocator's events that are among one device's details.
fn write_events(out: &mut Pickler, snapshot: &Snapshot, details: &[&Detail]) -> io::Result<()> {
    let started = snapshot.info.as_ref().map_or(0, |info| info.started_unix_ns);
    let events = details.iter().filter_map(|detail| Some((detail, gpu::action_name(detail)?)));
    out.list(events, |out, (event, action)| {
        out.dict(|out| {
            out.texts(&[("action", action)])?;
            out.numbers(&[
                // A failed request has no address, and that field holds the device's free bytes.
                (if event.kind() == Kind::Oom { "device_free" } else { "addr" }, event.address),
                ("size", event.requested_size),
                ("stream", event.stream),
                ("time_us", started.saturating_add(event.time_ns) / 1000),
            ])?;
            write_pool(out, "pool_id", event)?;
            write_frames(out, snapshot, event.stack)
        })
    })
}

pub fn write(snapshot: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    // A process that has exec'd has an entry for each of its programs. Take the last.
    let process = snapshot.processes.iter().rposition(gpu::has_pool);
    let domains = process.map_or(&[][..], |index| &snapshot.processes[index].domains);

    let mut details = vec![Vec::new(); domains.len()];
    for detail in snapshot.details.iter().filter(|detail| Some(detail.process as usize) == process) {
        details[detail.domain as usize].push(detail);
    }
    let mut by_device: Vec<History> = Vec::new();
    for (domain, details) in domains.iter().zip(&details) {
        if let Some(device) = gpu::index(domain).filter(|_| domain.pool.is_some()).map(usize::from) {
            by_device.resize_with(by_device.len().max(device + 1), History::default);
            by_device[device] = History::new(domain, details);
        }
    }

    let segments = (0..)
        .zip(&by_device)
        .flat_map(|(device, history)| segments(&history.state).map(move |it| (device, it)));
    Pickler::write(out, |out| {
        out.dict(|out| {
            out.text("segments")?;
            out.list(segments, |out, (device, segment)| write_segment(out, snapshot, device, &segment))?;
            out.text("device_traces")?;
            out.list(&by_device, |out, history| write_events(out, snapshot, &history.events))
        })
    })
}
