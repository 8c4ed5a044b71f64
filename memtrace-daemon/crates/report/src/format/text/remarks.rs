//! Gaps, which say why figures are incomplete, and notes. Each is shown once, with the processes that have it.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use memtrace_proto::{Info, Process};

use super::{layout::Layout, phrases::list_programs};
use crate::{
    display::{escape::printable, units::count},
    model::noise::{SharedGap, choices, is_choice, minor_processes, ranked_gaps},
};

/// What the processes that lack the recorder are told, if others have it.
const NO_RECORDER: &str = "it has no recorder, so the probes traced its heap. That is as exact, but slower";

/// Writes the notes of all but wrappers and small helpers.
pub fn write_notes(processes: &[Process], out: &mut dyn Write) -> io::Result<()> {
    let has_recorder = processes.iter().any(|it| it.heap_source == "recorder");
    let mut by_note = BTreeMap::<_, Vec<_>>::new();
    for (process, _) in processes.iter().zip(minor_processes(processes)).filter(|(_, is_minor)| !is_minor) {
        let has_fallen_back = has_recorder && process.heap_source == "probes" && is_busy(process);
        let notes = process.notes.iter().map(|it| &*it.detail).chain(has_fallen_back.then_some(NO_RECORDER));
        notes.for_each(|note| by_note.entry(note).or_default().push(process));
    }
    by_note.iter().try_for_each(|(note, affected)| {
        writeln!(out, "\nNote, {}: {}", list_programs(affected), printable(note))
    })
}

/// Whether it has made enough calls for the probes' cost to be felt.
fn is_busy(process: &Process) -> bool {
    let heap = process.domains.iter().find(|it| it.name == "heap").and_then(|it| it.counters);
    heap.is_some_and(|it| it.allocated_count >= 10_000)
}

/// Writes the options that leave something out, and then the gaps that nobody chose.
pub fn write_gaps(
    title: &str,
    info: &Info,
    processes: &[Process],
    layout: &Layout,
    out: &mut dyn Write,
) -> io::Result<()> {
    for SharedGap { gap, processes: affected } in choices(processes) {
        let is_of_all = affected.len() == processes.len();
        let whose = if is_of_all { String::new() } else { format!(" for {}", list_programs(&affected)) };
        writeln!(out, "\n{}", layout.paint.dim(&format!("As asked{whose}, {}.", printable(&gap.detail))))?;
    }
    let gaps = ranked_gaps(processes);
    let folded_gaps = Vec::from_iter(info.folded_gaps.iter().filter(|gap| !is_choice(gap)));
    if gaps.is_empty() && info.lost_events == 0 && folded_gaps.is_empty() {
        return Ok(());
    }
    let mark = layout.paint.warning("!");
    writeln!(out, "\n{}", layout.paint.warning(title))?;
    if info.lost_events > 0 {
        writeln!(out, "{mark} {} lost in all", count(info.lost_events, "event", "events"))?;
    }
    for SharedGap { gap, processes } in gaps.iter().take(layout.max_gaps) {
        writeln!(out, "{mark} {}: {}", list_programs(processes), printable(&gap.detail))?;
    }
    folded_gaps.iter().try_for_each(|gap| writeln!(out, "{mark} {}", printable(&gap.detail)))?;
    match gaps.len().saturating_sub(layout.max_gaps) {
        0 => Ok(()),
        hidden => writeln!(out, "{mark} … and {hidden} more, which --pid or --format json shows"),
    }
}
