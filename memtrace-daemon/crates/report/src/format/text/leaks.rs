//! The stacks that keep growing.

use std::io::{self, Write};

use memtrace_proto::Snapshot;

use super::{
    findings,
    frames::write_stack,
    layout::Layout,
    phrases::{count_in, headline, list_processes},
    remarks::{write_gaps, write_notes},
};
use crate::{
    display::{
        escape::printable,
        table::sparkline,
        units::{bytes, count, duration, mark_estimate},
    },
    model::{
        domain::{DomainKey, is_of_pages},
        process::{any_has_gap, is_fork_before_exec},
        timeline::resample,
        view::View,
    },
    transform::{
        leaks::{Leaks, MIN_TRACED_NS, Shape, Suspect},
        selection::Selection,
    },
};

const CHART_WIDTH: usize = 24;

/// Writes the stacks that keep growing in each domain, the likeliest leak first.
pub fn write_leaks(leaks: &Leaks, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let snapshot = leaks.snapshot;
    let layout = Layout::new(selection, snapshot);
    let info = snapshot.info.clone().unwrap_or_default();
    writeln!(out, "{}", headline(&info))?;
    findings::write(&info, layout.paint, out)?;
    write_gaps("Gaps", &info, &snapshot.processes, &layout, out)?;
    write_notes(&snapshot.processes, out)?;
    if snapshot.processes.is_empty() {
        return writeln!(out, "\nNo process is followed.");
    }
    let brief: Vec<_> = snapshot.processes.iter().filter(|it| leaks.is_too_brief(it)).collect();
    if let listed @ 1.. = brief.iter().filter(|it| !is_fork_before_exec(it)).count() {
        let processes = count(listed as u64, "process", "processes");
        let least = duration(MIN_TRACED_NS);
        writeln!(
            out,
            "\nNot judged: {processes} traced for under {least}. `memtracectl report` shows what was not freed."
        )?;
    }
    if brief.len() == snapshot.processes.len() {
        return Ok(());
    }
    let heap_grows = leaks.domains.iter().any(|(key, suspects)| key.name == "heap" && !suspects.is_empty());
    for (key, suspects) in &leaks.domains {
        let name = printable(&key.title()).into_owned();
        if !suspects.is_empty() {
            let entries = layout.group.count(suspects.len());
            writeln!(out, "\n{} ({name}: {entries})", layout.paint.bold("Growing"))?;
            for (rank, suspect) in (1..).zip(suspects).take(layout.max_stacks_in(key.name, heap_grows)) {
                write_suspect(snapshot, *key, rank, suspect, &layout, out)?;
            }
        } else if !(heap_grows && is_of_pages(key.name)) {
            let lacks_stacks = any_has_gap(&snapshot.processes, "filtered");
            let among = if lacks_stacks { ", among the stacks that were saved" } else { "" };
            writeln!(out, "\nNothing keeps growing in {name}{among}.")?;
        }
    }
    Ok(())
}

fn write_suspect(
    snapshot: &Snapshot,
    domain: DomainKey,
    rank: u32,
    suspect: &Suspect,
    layout: &Layout,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Suspect { usage, trend, processes, traced, estimated, .. } = suspect;
    let kind = if usage.kind.is_empty() { String::new() } else { format!(" ({})", printable(&usage.kind)) };
    let rate = format!("+{} a minute{kind}", bytes(trend.bytes_per_minute.round() as u64));
    let rate = mark_estimate(*estimated, rate);
    let span = duration(trend.span.duration_ns());
    let growth = match trend.shape {
        Shape::Steady => format!("{}, steadily for {span}", layout.paint.bad(&rate)),
        Shape::Recent => format!("{}, only for the last {span}", layout.paint.warning(&rate)),
        Shape::Slowing => format!("{}, and slowing", layout.paint.bold(&rate)),
        Shape::Idle => format!("{}, for {span}, until the process fell idle", layout.paint.bold(&rate)),
    };
    writeln!(out, "\n{rank}. {growth}, {}", list_processes(processes))?;

    let chart = usage.timeline.as_ref().map(|it| sparkline(&resample(it, *traced, CHART_WIDTH)));
    let live = View::Live.of(usage.counters);
    let most = usage.timeline.iter().flat_map(|it| &it.max_bytes).copied().max().unwrap_or(0);
    let was_freed_at_exit = live.bytes < most / 2 && processes.iter().all(|it| it.ended_ns.is_some());
    let size = if was_freed_at_exit {
        format!(
            "reached {}, and {} was left at the end",
            mark_estimate(*estimated, bytes(most)),
            bytes(live.bytes)
        )
    } else {
        let age = usage.live_age_ns.map(|age| format!(", mean age {}", duration(age))).unwrap_or_default();
        format!(
            "{} live in {}{age}",
            mark_estimate(*estimated, bytes(live.bytes)),
            count_in(domain, live.count)
        )
    };
    writeln!(out, "   {}  {size}", layout.paint.dim(&chart.unwrap_or_default()))?;
    write_stack(snapshot, usage.stack, layout, out)
}
