//! What a process's resident set consists of.

use std::{
    cmp::Reverse,
    io::{self, Write},
};

use memtrace_proto::{Footprint, Process, Snapshot, detail::Kind, footprint::Bound, process::State};

use super::{frames::write_stack, layout::Layout};
use crate::{
    display::{
        escape::printable,
        paint::Paint,
        table,
        units::{bytes, count, mark_estimate},
    },
    model::{noise::NOTABLE_PINNED, process::pid_label},
};

/// One part of the resident set.
struct Part {
    /// The title of its column.
    title: &'static str,
    /// `None` if the process has no such part.
    figure: Option<String>,
    meaning: &'static str,
}

const INHERITED: &str = "INHERITED";

fn estimate(sign: &str, size: u64) -> String {
    if size == 0 { bytes(0) } else { format!("~{sign}{}", bytes(size)) }
}

fn untouched(it: &Footprint) -> Part {
    let bound = it.heap_untouched_bound();
    let figure = if bound == Bound::Unknown { "?".into() } else { estimate("-", it.heap_untouched_bytes) };
    let meaning = match bound {
        Bound::Estimate | Bound::Unknown => "of the live heap is on pages that were never touched",
        Bound::AtMost => {
            "of the live heap is on pages that are untouched, or older than the attach or the fork"
        }
        Bound::AtLeast | Bound::Unspecified => {
            "or more of the live heap is on no page that it was seen to touch"
        }
    };
    Part { title: "UNTOUCHED", figure: it.heap_live_bytes.map(|_| figure), meaning }
}

fn allocator(it: &Footprint) -> Part {
    let size = it.allocator_unused_bytes;
    let figure = match it.allocator_unused_bound() {
        Bound::Estimate => estimate("", size),
        Bound::AtLeast | Bound::Unspecified => format!("≥{}", bytes(size)),
        Bound::AtMost => format!("≤{}", bytes(size)),
        Bound::Unknown => "?".into(),
    };
    let meaning = "held by the allocator and not in use: free chunks, headers and padding";
    Part { title: "ALLOCATOR", figure: it.heap_live_bytes.map(|_| figure), meaning }
}

/// They sum to the resident set.
fn parts(it: &Footprint) -> [Part; 8] {
    let part = |title, figure, meaning| Part { title, figure, meaning };
    let unexplained_sign = if it.unexplained_bytes < 0 { "-" } else { "" };
    [
        part(
            "LIVE HEAP",
            it.heap_live_bytes.map(|live| mark_estimate(!it.heap_is_exact, bytes(live))),
            "live heap",
        ),
        untouched(it),
        allocator(it),
        part(
            "OTHER PRIVATE",
            Some(estimate("", it.other_private_bytes)),
            "other private pages: stacks, data, copied pages and other allocators' arenas",
        ),
        part(
            INHERITED,
            (it.private_at_fork_bytes > 0).then(|| estimate("", it.inherited_bytes)),
            "inherited from its parent at the fork, and not copied since",
        ),
        part("SHARED", Some(bytes(it.shared_bytes)), "shared memory"),
        part("FILES", Some(bytes(it.file_bytes)), "pages of files"),
        part(
            "UNEXPLAINED",
            Some(estimate(unexplained_sign, it.unexplained_bytes.unsigned_abs())),
            "unexplained: older than the trace, or the error of sampling",
        ),
    ]
}

/// A row for each process.
pub fn write_table(processes: &[&Process], paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    let known = Vec::from_iter(processes.iter().filter_map(|process| Some((process, process.footprint?))));
    if known.is_empty() {
        return Ok(());
    }
    let has_forks = known.iter().any(|(_, it)| it.private_at_fork_bytes > 0);
    let columns = |it: &Footprint| parts(it).into_iter().filter(|part| has_forks || part.title != INHERITED);
    let titles = columns(&Footprint::default()).map(|part| part.title);
    let mut rows = vec![paint.header(&Vec::from_iter(["PID", "RSS", "PSS"].into_iter().chain(titles)))];
    for (process, it) in known {
        let first = [
            Some(printable(&pid_label(process)).into_owned()),
            Some(bytes(it.rss_bytes)),
            it.pss_bytes.map(bytes),
        ];
        let cells = first.into_iter().chain(columns(&it).map(|part| part.figure));
        rows.push(cells.map(|cell| cell.unwrap_or("-".into())).collect());
    }
    writeln!(out, "\n{} (~ marks an estimate; --pid explains the parts)", paint.bold("What is resident"))?;
    table::write(out, 0, &">".repeat(rows[0].len()), &rows)
}

/// For a report on one process: its user and cgroup, and then the parts with their meanings.
pub fn write_one(process: &Process, paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    let uid = process.uid.map(|uid| uid.to_string()).unwrap_or_default();
    let facts = [
        ("uid", &uid),
        ("unit", &process.unit),
        ("job", &process.job),
        ("pod", &crate::model::process::pod(process)),
        ("container", if process.container.is_empty() { &process.container_id } else { &process.container }),
        ("cgroup", &process.cgroup),
    ];
    let known = facts.iter().filter(|(_, value)| !value.is_empty());
    let facts: Vec<_> = known.map(|(name, value)| format!("{name} {}", printable(value))).collect();
    if !facts.is_empty() {
        writeln!(out, "{}", paint.dim(&facts.join(", ")))?;
    }
    let Some(it) = process.footprint else { return Ok(()) };
    let title = if process.state() == State::Running {
        "What is resident"
    } else {
        "What was resident when it was last seen"
    };
    writeln!(out, "\n{} (~ marks an estimate)", paint.bold(title))?;
    let row = |figure: String, meaning: &str| vec![figure, meaning.into()];
    let parts = parts(&it).into_iter().filter_map(|part| Some(row(part.figure?, part.meaning)));
    let pinned = it.pinned_bytes.filter(|&size| size >= NOTABLE_PINNED);
    let rows = parts
        .chain([row(paint.bold(&bytes(it.rss_bytes)), &paint.bold("RSS"))])
        .chain(it.pss_bytes.map(|pss| row(bytes(pss), "PSS, which divides each shared page among its users")))
        .chain(pinned.map(|size| {
            row(estimate("", size), "of what the allocator holds is free, and pinned by live blocks")
        }))
        .chain(it.swapped_bytes.filter(|&it| it > 0).map(|it| row(bytes(it), "in swap, and so not in RSS")));
    table::write(out, 2, "><", &Vec::from_iter(rows))
}

/// The stacks whose live blocks pin the most free memory, if any pins much.
pub fn write_pins(snapshot: &Snapshot, layout: &Layout, out: &mut dyn Write) -> io::Result<()> {
    let pins = snapshot.details.iter().filter(|it| it.kind() == Kind::Pin && it.size >= NOTABLE_PINNED);
    let mut pins = Vec::from_iter(pins);
    if pins.is_empty() || layout.has_pattern || layout.max_stacks_of_pages == 0 {
        return Ok(());
    }
    pins.sort_by_key(|pin| Reverse(pin.size));
    writeln!(out, "\n{}", layout.paint.bold("What pins the allocator's free memory"))?;
    for pin in pins.iter().take(layout.max_stacks_of_pages) {
        writeln!(
            out,
            "\n  {} by {} ({}), pid {}{}",
            estimate("", pin.size),
            count(pin.count, "live block", "live blocks"),
            bytes(pin.requested_size),
            printable(&pid_label(&snapshot.processes[pin.process as usize])),
            if pin.time_ns == 0 { "" } else { ", shortly before it ended" },
        )?;
        pin.stack.map_or(Ok(()), |stack| write_stack(snapshot, stack, layout, out))?;
    }
    Ok(())
}
