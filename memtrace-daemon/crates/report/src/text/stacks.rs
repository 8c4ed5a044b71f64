//! The largest stacks of a domain, and a stack's frames.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
};

use memtrace_proto::{Counters, Process, Snapshot, Usage, frame::Kind};

use super::{Layout, remarks::list_pids};
use crate::{
    Group, View,
    fold::add,
    frames, printable,
    select::{DomainKey, domain_key, domain_of},
    table::{self, shorten},
    units::{about, bytes, count, duration},
};

/// So many of what the domain counts.
pub fn pieces(domain: &str, number: u64) -> String {
    match domain {
        "resident" => count(number, "page", "pages"),
        "mapped" => count(number, "range", "ranges"),
        _ => count(number, "block", "blocks"),
    }
}

/// What follows a usage's size.
pub fn kind(kind: &str) -> String {
    if kind.is_empty() { String::new() } else { format!(" {}", printable(kind)) }
}

/// Their pids, and the first one's name.
pub fn owners(processes: &[&Process]) -> String {
    let name = processes.first().map(|it| frames::command_line(it)).unwrap_or_default();
    let others = processes.iter().any(|it| frames::command_line(it) != name);
    format!(
        "{} ({}{})",
        list_pids(processes),
        shorten(&printable(&name), 50),
        if others { ", …" } else { "" }
    )
}

pub fn write(
    snapshot: &Snapshot,
    key: DomainKey,
    limit: usize,
    layout: &Layout,
    out: &mut dyn Write,
) -> io::Result<()> {
    let view = layout.view;
    let paint = layout.paint;
    let mut sum = Counters::default();
    let mut estimated = false;
    let mut kinds = BTreeMap::<_, u64>::new();
    for domain in snapshot.processes.iter().flat_map(|it| &it.domains).filter(|it| domain_key(it) == key) {
        add(&mut sum, domain.counters.unwrap_or_default());
        estimated |= domain.estimated;
        for it in domain.kinds.iter().filter(|it| view == View::Live && it.live_bytes > 0) {
            let total = kinds.entry(&it.kind).or_default();
            *total = total.saturating_add(it.live_bytes);
        }
    }
    let (total, blocks) = view.of(Some(sum));
    if limit == 0 || key.0 != "heap" && (total, blocks, sum.failed_count) == (0, 0, 0) {
        return Ok(());
    }
    let name = frames::domain_title(key) + if estimated { ", estimated" } else { "" };
    let mut totals =
        format!("{}: {} in {}", printable(&name), about(estimated, bytes(total)), pieces(key.0, blocks));
    if !kinds.is_empty() {
        totals += &format!(
            "; {}",
            Vec::from_iter(kinds.iter().map(|(name, &size)| about(estimated, bytes(size)) + &kind(name)))
                .join(", ")
        );
    }
    if sum.failed_count > 0 {
        totals += &format!("; {} failed", count(sum.failed_count, "call", "calls"));
    }
    writeln!(
        out,
        "\n{} ({totals})",
        paint.bold(&format!("Largest {}s by {}", layout.group.name(), view.measure()))
    )?;

    let in_view =
        |usage: &&Usage| domain_key(domain_of(snapshot, usage)) == key && view.of(usage.counters) > (0, 0);
    let mut usages: Vec<_> = snapshot.usages.iter().filter(in_view).collect();
    usages.sort_by_key(|usage| Reverse(view.of(usage.counters)));
    if layout.filtered {
        let matched = usages.iter().map(|usage| view.of(usage.counters).0).fold(0, u64::saturating_add);
        writeln!(
            out,
            "The filter leaves {} in {}.",
            about(estimated, bytes(matched)),
            layout.entries(usages.len())
        )?;
    }
    let mut rows = Vec::new();
    for (rank, usage) in (1..).zip(usages.iter().take(limit)) {
        let (size, blocks) = view.of(usage.counters);
        let share = format!("{:.0}%", 100.0 * size as f64 / total.max(1) as f64);
        let size = paint.bold(&about(domain_of(snapshot, usage).estimated, bytes(size))) + &kind(&usage.kind);
        let blocks = if blocks == 0 { "unseen blocks".into() } else { pieces(key.0, blocks) };
        let owner = owners(&[&snapshot.processes[usage.process as usize]]);
        if layout.group == Group::Stack {
            let age = usage.live_age_ns.filter(|_| view == View::Live);
            let age = age.map(|age| format!(", mean age {}", duration(age))).unwrap_or_default();
            writeln!(out, "\n{rank}. {size} ({share}) in {blocks}{age}, {owner}")?;
            write_stack(snapshot, usage.stack, layout, out)?;
        } else {
            let mut place = frame_rows(snapshot, usage.stack, layout).swap_remove(0);
            place.resize(2, String::new());
            rows.push([size, share, blocks].into_iter().chain(place).chain([paint.dim(&owner)]).collect());
        }
    }
    table::write(out, 2, ">>><<<", &rows)
}

/// Each frame's function and location, and remarks on the stack. There is at least one row.
pub fn frame_rows(snapshot: &Snapshot, stack: u32, layout: &Layout) -> Vec<Vec<String>> {
    let stack = &snapshot.stacks[stack as usize];
    let limit = layout.frames;
    let remark = |text: &str| vec![layout.paint.dim(&format!("… {text}"))];
    // Recursion is shown once, with its depth.
    let runs: Vec<_> = stack.frames.chunk_by(|a, b| a == b).collect();
    let mut rows = Vec::new();
    // A library can have dozens of frames inside the Python line, which must stay in sight.
    let python = runs.iter().position(|run| snapshot.frames[run[0] as usize].kind() == Kind::Python);
    let skipped = python.filter(|&at| at > limit / 2).map_or(0, |at| at - 1);
    if skipped > 0 {
        rows.push(remark(&count(skipped as u64, "native frame", "native frames")));
    }
    let runs = &runs[skipped..];
    for run in runs.iter().take(limit) {
        let frame = &snapshot.frames[run[0] as usize];
        let mut function =
            shorten(&printable(&frames::function(frame)), if limit == usize::MAX { 4000 } else { 70 });
        if frame.inlined {
            function += " (inlined)";
        }
        if run.len() > 1 {
            function += &format!(" ×{}", run.len());
        }
        let location = frames::location(frame).map(|at| layout.paint.place(&printable(&at)));
        rows.push([function].into_iter().chain(location).collect());
    }
    if let hidden @ 1.. = runs.iter().skip(limit).map(|run| run.len() as u64).sum() {
        rows.push(remark(&count(hidden, "more frame", "more frames")));
    }
    if runs.is_empty() && stack.truncation.is_empty() {
        rows.push(vec!["(no frames of this kind)".into()]);
    }
    if !stack.truncation.is_empty() {
        rows.push(remark(&format!("incomplete: {}", printable(&stack.truncation))));
    }
    if stack.by_frame_pointers {
        rows.push(remark("partly by frame pointers, which can skip a caller"));
    }
    rows
}

pub fn write_stack(snapshot: &Snapshot, stack: u32, layout: &Layout, out: &mut dyn Write) -> io::Result<()> {
    table::write(out, 5, "<<", &frame_rows(snapshot, stack, layout))
}
