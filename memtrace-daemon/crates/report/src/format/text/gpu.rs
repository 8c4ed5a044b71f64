//! PyTorch's memory on each GPU, and out-of-memory errors.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    io::{self, Write},
};

use memtrace_proto::Snapshot;

use super::{frames::write_stack, layout::Layout};
use crate::{
    display::{
        escape::printable,
        paint::Paint,
        table,
        units::{bytes, count, duration},
    },
    model::{
        gpu::{OutOfMemory, out_of_memory_errors},
        process::pid_label,
    },
};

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
            let names = [&*pid_label(process), domain.device.as_deref().unwrap_or("?")]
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

/// Writes a few errors: the latest of each process and device, and then earlier ones.
pub fn write_errors(snapshot: &Snapshot, layout: &Layout, out: &mut dyn Write) -> io::Result<()> {
    let limit = layout.max_stacks.min(3);
    let mut errors: Vec<_> = out_of_memory_errors(snapshot).collect();
    errors.sort_by_key(|it| Reverse(it.request.time_ns));
    let mut seen = BTreeSet::new();
    let (mut shown, earlier): (Vec<_>, Vec<_>) =
        errors.into_iter().partition(|it| seen.insert((it.request.process, it.request.domain)));
    // Among processes, the first to fail tends to be the cause, so it comes first.
    shown.reverse();
    shown.extend(earlier);
    let more = shown.split_off(shown.len().min(limit)).len();
    let holder_layout = Layout { max_frames: Some(5), ..layout.clone() };
    for OutOfMemory { request, holders } in shown {
        let process = &snapshot.processes[request.process as usize];
        let device = printable(
            process.domains[request.domain as usize].device.as_deref().unwrap_or("an unknown device"),
        );
        let reserved = if request.total_reserved == 0 {
            String::new()
        } else {
            format!(" of {} reserved", bytes(request.total_reserved))
        };
        let after = duration(request.time_ns);
        let asked = bytes(request.size);
        let held = bytes(request.total_allocated);
        writeln!(
            out,
            "\nOut of memory on {device} after {after}: pid {} asked for {asked} with {held} allocated{reserved}",
            printable(&pid_label(process))
        )?;
        request.stack.map_or(Ok(()), |stack| write_stack(snapshot, stack, layout, out))?;
        for holder in holders.iter().take(limit) {
            writeln!(out, "  {} was held by", bytes(holder.size))?;
            holder.stack.map_or(Ok(()), |stack| write_stack(snapshot, stack, &holder_layout, out))?;
        }
    }
    if more > 0 {
        let more = count(more as u64, "more out-of-memory error", "more out-of-memory errors");
        writeln!(out, "\n… and {more}; see --pid, or --format json")?;
    }
    Ok(())
}
