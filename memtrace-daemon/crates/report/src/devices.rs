//! What the formats share about GPUs, and the text report's part on them.

use std::collections::BTreeSet;
use std::io::{self, Write};

use memtrace_proto::{Detail, Domain, Snapshot, detail::Kind};

use super::{
    Paint, frames, printable, table,
    text::{self, Layout},
    units::{bytes, count, duration},
};

pub fn gpu_index(domain: &Domain) -> Option<u8> {
    domain.device.as_deref()?.strip_prefix("cuda:")?.parse().ok()
}

/// PyTorch's name for an event; `None` if the detail is not one.
pub fn action(detail: &Detail) -> Option<&'static str> {
    Some(match detail.kind() {
        Kind::Alloc => "alloc",
        Kind::FreeRequested => "free_requested",
        Kind::FreeCompleted => "free_completed",
        Kind::SegmentAlloc => "segment_alloc",
        Kind::SegmentFree => "segment_free",
        Kind::SegmentMap => "segment_map",
        Kind::SegmentUnmap => "segment_unmap",
        Kind::Oom => "oom",
        _ => return None,
    })
}

/// Each out-of-memory error, and the stacks that were live at it, largest first.
pub fn errors(snapshot: &Snapshot) -> impl Iterator<Item = (&Detail, &[Detail])> {
    let runs = snapshot.details.chunk_by(|_, next| next.kind() == Kind::LiveAtError);
    runs.filter_map(<[Detail]>::split_first).filter(|(first, _)| first.kind() == Kind::Error)
}

/// One row for each device of each process that uses PyTorch.
pub fn write_table(snapshot: &Snapshot, paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    let header = [
        "PID",
        "DEVICE",
        "ALLOCATED NOW",
        "PEAK",
        "RESERVED",
        "FREE IN IT",
        "LARGEST FREE",
        "OUTSIDE",
        "UNSEEN",
    ];
    let mut rows = vec![paint.header(&header)];
    for process in &snapshot.processes {
        for (domain, pool) in process.domains.iter().filter_map(|domain| Some((domain, domain.pool?))) {
            let it = domain.counters.unwrap_or_default();
            let figures = [
                Some(pool.reported_bytes),
                Some(it.peak_bytes),
                domain.reserved_bytes,
                Some(pool.free_bytes),
                pool.largest_free_bytes,
                pool.outside_bytes,
                Some(pool.unseen_bytes),
            ];
            let names = [&*frames::pid(process), domain.device.as_deref().unwrap_or("?")]
                .map(|it| printable(it).into_owned());
            rows.push(
                names.into_iter().chain(figures.map(|it| it.map_or("unknown".into(), bytes))).collect(),
            );
        }
    }
    if rows.len() == 1 {
        return Ok(());
    }
    writeln!(out, "\n{}", paint.bold("PyTorch's GPU memory"))?;
    table::write(out, 0, "><>>>>>>>", &rows)
}

/// What to add when a GPU's figures were asked for, and there are none.
pub fn late_hint(snapshot: &Snapshot) -> &'static str {
    let is_late = snapshot.processes.iter().flat_map(|it| &it.gaps).any(|gap| gap.kind == "attached_late");
    if is_late { ". After an attach, a GPU appears at the next allocation or free on it" } else { "" }
}

/// The latest error of each process and device, and then earlier ones.
pub fn write_errors(snapshot: &Snapshot, layout: &Layout, out: &mut dyn Write) -> io::Result<()> {
    let limit = layout.stacks.min(3);
    let mut errors: Vec<_> = errors(snapshot).collect();
    errors.sort_by_key(|(error, _)| std::cmp::Reverse(error.time_ns));
    let mut seen = BTreeSet::new();
    let (mut shown, earlier): (Vec<_>, Vec<_>) =
        errors.into_iter().partition(|(it, _)| seen.insert((it.process, it.domain)));
    // The first to fail tends to be the cause.
    shown.reverse();
    shown.extend(earlier);
    let more = shown.split_off(shown.len().min(limit)).len();
    for (error, live) in shown {
        let process = &snapshot.processes[error.process as usize];
        let device = printable(
            process.domains[error.domain as usize].device.as_deref().unwrap_or("an unknown device"),
        );
        let reserved = if error.total_reserved == 0 {
            String::new()
        } else {
            format!(" of {} reserved", bytes(error.total_reserved))
        };
        let after = duration(error.time_ns);
        let asked = bytes(error.size);
        let held = bytes(error.total_allocated);
        writeln!(
            out,
            "\nOut of memory on {device} after {after}: pid {} asked for {asked} with {held} allocated{reserved}",
            printable(&frames::pid(process))
        )?;
        error.stack.map_or(Ok(()), |stack| text::write_stack(snapshot, stack, layout, out))?;
        for holder in live.iter().take(limit) {
            writeln!(out, "  {} was held by", bytes(holder.size))?;
            holder
                .stack
                .map_or(Ok(()), |stack| text::write_stack(snapshot, stack, &layout.with_frames(5), out))?;
        }
    }
    if more > 0 {
        let more = count(more as u64, "more out-of-memory error", "more out-of-memory errors");
        writeln!(out, "\n… and {more}; see --pid, or --format json")?;
    }
    Ok(())
}
