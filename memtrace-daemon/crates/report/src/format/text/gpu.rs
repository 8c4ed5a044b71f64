//! What each process holds on each GPU, and out-of-memory errors.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    io::{self, Write},
};

use memtrace_proto::{Gpu, Process, Snapshot};

use super::{frames::write_stack, layout::Layout};
use crate::{
    display::{
        escape::printable,
        paint::Paint,
        table,
        units::{bytes, count, duration},
    },
    model::{
        gpu::{OutOfMemory, context_and_unseen, library_name, may_hide_private_pools, out_of_memory_errors},
        process::pid_label,
    },
};

/// How many of the libraries that hold memory outside PyTorch are named.
const MAX_LIBRARIES: usize = 4;

/// The start of a UUID is enough to tell GPUs apart.
const SHORT_UUID: usize = "GPU-1a2b3c4d".len();

/// PyTorch's pools, and then the GPUs as a whole.
pub fn write_table(snapshot: &Snapshot, paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    write_pools(snapshot, paint, out)?;
    write_gpus(snapshot, paint, out)
}

fn known(size: Option<u64>) -> String {
    size.map_or("unknown".into(), bytes)
}

fn first_cells(process: &Process, device: Option<&str>) -> Vec<String> {
    [&*pid_label(process), device.unwrap_or("?")].map(|it| printable(it).into_owned()).into()
}

/// One row for each device of each process that uses PyTorch.
fn write_pools(snapshot: &Snapshot, paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    let pools = snapshot.processes.iter().flat_map(|process| {
        process.domains.iter().filter_map(move |domain| Some((process, domain, domain.pool?)))
    });
    let has_private = pools.clone().any(|(_, _, pool)| pool.private_pool_bytes > Some(0));
    let mut header = vec!["PID", "DEVICE", "ALLOCATED NOW", "PEAK", "RESERVED", "FREE IN IT", "LARGEST FREE"];
    header.extend(has_private.then_some("PRIVATE POOLS"));
    header.extend(["OUTSIDE", "UNSEEN"]);
    let mut rows = vec![paint.header(&header)];
    for (process, domain, pool) in pools {
        let figures = [
            Some(pool.reported_bytes),
            Some(domain.counters.unwrap_or_default().peak_bytes),
            domain.reserved_bytes,
            Some(pool.free_bytes),
            pool.largest_free_bytes,
        ];
        let bound =
            if pool.private_pool_bytes.is_some() && pool.unseen_reserved_bytes > 0 { "≥ " } else { "" };
        let mut row = first_cells(process, domain.device.as_deref());
        let mut figures = figures.map(known);
        if may_hide_private_pools(&pool) && pool.free_bytes > 0 {
            figures[3].insert_str(0, "≤ ");
        }
        row.extend(figures);
        row.extend(has_private.then(|| format!("{bound}{}", known(pool.private_pool_bytes))));
        row.extend([pool.outside_bytes, Some(pool.unseen_bytes)].map(known));
        rows.push(row);
    }
    if rows.len() == 1 {
        return Ok(());
    }
    writeln!(out, "\n{}", paint.bold("PyTorch's GPU memory"))?;
    table::write(out, 0, &"><>>>>>>>>"[..header.len()], &rows)
}

/// Such as `3 GPU-1a2b3c4d`.
fn physical_name(gpu: &Gpu) -> String {
    let uuid = gpu.uuid.as_ref().map(|it| it.chars().take(SHORT_UUID).collect());
    let parts = Vec::from_iter(gpu.index.map(|index| index.to_string()).into_iter().chain(uuid));
    if parts.is_empty() { "unknown".into() } else { printable(&parts.join(" ")).into_owned() }
}

fn libraries(gpu: &Gpu) -> String {
    let (named, others) = gpu.outside.split_at(gpu.outside.len().min(MAX_LIBRARIES));
    let mut parts =
        Vec::from_iter(named.iter().map(|it| format!("{} {}", printable(library_name(it)), bytes(it.bytes))));
    let rest = others.iter().map(|it| it.bytes).reduce(u64::saturating_add);
    parts.extend(rest.map(|rest| format!("others {}", bytes(rest))));
    parts.join(", ")
}

/// One row for each GPU of each process, if there is more to say of it than PyTorch's table has.
fn write_gpus(snapshot: &Snapshot, paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    let gpus =
        snapshot.processes.iter().flat_map(|process| process.gpus.iter().map(move |gpu| (process, gpu)));
    let has_news = |gpu: &Gpu| {
        gpu.driver_bytes.is_some()
            || !gpu.outside.is_empty()
            || (gpu.uuid.is_some() && gpu.counted_bytes != Some(0))
    };
    let gpus = Vec::from_iter(gpus.filter(|(_, gpu)| has_news(gpu)));
    if gpus.is_empty() {
        return Ok(());
    }
    let has_driver = gpus.iter().any(|(_, gpu)| gpu.driver_bytes.is_some());
    let has_outside = gpus.iter().any(|(_, gpu)| !gpu.outside.is_empty());
    let mut header = vec!["PID", "DEVICE", "GPU", "COUNTED"];
    header.extend(["DRIVER SAYS", "CONTEXT AND UNSEEN"].into_iter().filter(|_| has_driver));
    header.extend(has_outside.then_some("OUTSIDE PYTORCH"));
    let mut rows = vec![paint.header(&header)];
    for (process, gpu) in gpus {
        let mut row = first_cells(process, gpu.device.as_deref());
        row.extend([physical_name(gpu), known(gpu.counted_bytes)]);
        row.extend([gpu.driver_bytes, context_and_unseen(gpu)].into_iter().filter(|_| has_driver).map(known));
        row.push(libraries(gpu));
        rows.push(row);
    }
    writeln!(out, "\n{}", paint.bold("GPUs"))?;
    table::write(out, 0, if has_driver { "><<>>><" } else { "><<><" }, &rows)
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
        let reserved = match (request.total_reserved, request.private_pool_bytes()) {
            (0, _) => String::new(),
            (reserved, 0) => format!(" of {} reserved", bytes(reserved)),
            (reserved, private) => {
                format!(" of {} reserved, and {} unused in private pools", bytes(reserved), bytes(private))
            }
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
