//! Gaps, which say why figures are incomplete, and notes. Each is shown once, with the processes that have it.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
};

use memtrace_proto::{Info, Process};

use super::{layout::Layout, phrases::list_programs};
use crate::{
    display::{escape::printable, units::count},
    model::{
        noise::{SharedGap, choices, is_about_names, is_choice, minor_processes, ranked_gaps},
        process::size,
        view::View,
    },
};

/// What the processes that lack the recorder are told, if others have it.
const NO_RECORDER: &str = "it has no recorder, so the probes traced its heap. That is as exact, but slower";

/// So many notes about names are shown, of the processes that have at least this part of the largest one's size.
const MAX_NOTES_ON_NAMES: usize = 3;
const NOTABLE_PART: u64 = 4;

/// Writes the notes of all but wrappers and small helpers.
pub fn write_notes(processes: &[Process], out: &mut dyn Write) -> io::Result<()> {
    let has_recorder = processes.iter().any(|it| it.heap_source == "recorder");
    let mut by_note = BTreeMap::<_, Vec<_>>::new();
    for (process, _) in processes.iter().zip(minor_processes(processes)).filter(|(_, is_minor)| !is_minor) {
        let has_fallen_back = has_recorder && process.heap_source == "probes" && is_busy(process);
        let of_figures = process.notes.iter().filter(|it| !is_about_names(it));
        let notes = of_figures.map(|it| &*it.detail).chain(has_fallen_back.then_some(NO_RECORDER));
        notes.for_each(|note| by_note.entry(note).or_default().push(process));
    }
    by_note.into_iter().chain(notes_on_names(processes)).try_for_each(|(note, affected)| {
        writeln!(out, "\nNote, {}: {}", list_programs(&affected), printable(note))
    })
}

/// Those of the largest processes. Nearly every shell and helper is stripped, and nobody misses their names.
fn notes_on_names(processes: &[Process]) -> Vec<(&str, Vec<&Process>)> {
    let largest = processes.iter().map(|it| size(it, View::Peak)).max().unwrap_or(0);
    let mut notable =
        Vec::from_iter(processes.iter().filter(|it| size(it, View::Peak) >= largest / NOTABLE_PART));
    notable.sort_by_cached_key(|it| Reverse(size(it, View::Peak)));
    let mut notes = Vec::<(&str, Vec<_>)>::new();
    for process in notable {
        for note in process.notes.iter().filter(|it| is_about_names(it)) {
            match notes.iter().position(|(known, _)| *known == note.detail) {
                Some(index) => notes[index].1.push(process),
                None if notes.len() < MAX_NOTES_ON_NAMES => notes.push((&note.detail, vec![process])),
                None => {}
            }
        }
    }
    notes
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
