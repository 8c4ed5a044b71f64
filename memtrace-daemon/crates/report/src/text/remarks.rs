//! Gaps and notes.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
};

use memtrace_proto::{Info, Process};

use super::Layout;
use crate::{frames, printable, units::count};

pub fn list_pids(processes: &[&Process]) -> String {
    let mut processes = processes.to_vec();
    processes.sort_by_key(|it| (&it.host, it.pid));
    processes.dedup_by_key(|it| (it.host.clone(), it.pid));
    let listed = processes.iter().take(5).map(|it| frames::pid(it)).collect::<Vec<_>>().join(", ");
    match processes.len().saturating_sub(5) {
        0 => format!("pid {}", printable(&listed)),
        more => format!("pid {} and {more} more", printable(&listed)),
    }
}

pub fn write_notes(processes: &[Process], out: &mut dyn Write) -> io::Result<()> {
    let mut by_note = BTreeMap::<_, Vec<_>>::new();
    for process in processes {
        process.notes.iter().for_each(|note| by_note.entry(&note.detail).or_default().push(process));
    }
    by_note
        .iter()
        .try_for_each(|(note, with)| writeln!(out, "\nNote, {}: {}", list_pids(with), printable(note)))
}

pub fn write_gaps(
    title: &str,
    info: &Info,
    processes: &[Process],
    layout: &Layout,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut by_gap = BTreeMap::<_, Vec<_>>::new();
    for process in processes {
        process.gaps.iter().for_each(|gap| by_gap.entry((&gap.kind, &gap.detail)).or_default().push(process));
    }
    if by_gap.is_empty() && info.lost_events == 0 && info.folded_gaps.is_empty() {
        return Ok(());
    }
    let mark = layout.paint.warning("!");
    writeln!(out, "\n{}", layout.paint.warning(title))?;
    if info.lost_events > 0 {
        writeln!(out, "{mark} {} lost in all", count(info.lost_events, "event", "events"))?;
    }
    info.folded_gaps.iter().try_for_each(|gap| writeln!(out, "{mark} {}", printable(&gap.detail)))?;
    // One of each kind comes first, so that the limit hides no kind.
    let mut gaps: Vec<_> = by_gap.into_iter().collect();
    gaps.sort_by_key(|((kind, _), with)| (*kind, Reverse(with.len())));
    let mut ranked: Vec<_> =
        gaps.chunk_by(|a, b| a.0.0 == b.0.0).flat_map(|kind| kind.iter().enumerate()).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    for (_, ((_, detail), with)) in ranked.iter().take(layout.gaps) {
        writeln!(out, "{mark} {}: {}", list_pids(with), printable(detail))?;
    }
    match gaps.len().saturating_sub(layout.gaps) {
        0 => Ok(()),
        hidden => writeln!(out, "{mark} … and {hidden} more, which --pid or --format json shows"),
    }
}
