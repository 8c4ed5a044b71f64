//! Gaps, which say why figures are incomplete, and notes. Each is shown once, with the processes that have it.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
};

use memtrace_proto::{Info, Process};

use super::{layout::Layout, phrases::list_pids};
use crate::display::{escape::printable, units::count};

pub fn write_notes(processes: &[Process], out: &mut dyn Write) -> io::Result<()> {
    let mut by_note = BTreeMap::<_, Vec<_>>::new();
    for process in processes {
        process.notes.iter().for_each(|note| by_note.entry(&note.detail).or_default().push(process));
    }
    by_note.iter().try_for_each(|(note, affected)| {
        writeln!(out, "\nNote, {}: {}", list_pids(affected), printable(note))
    })
}

pub fn write_gaps(
    title: &str,
    info: &Info,
    processes: &[Process],
    layout: &Layout,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut by_kind = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for process in processes {
        for gap in &process.gaps {
            by_kind.entry(&gap.kind).or_default().entry(&gap.detail).or_default().push(process);
        }
    }
    if by_kind.is_empty() && info.lost_events == 0 && info.folded_gaps.is_empty() {
        return Ok(());
    }
    let mark = layout.paint.warning("!");
    writeln!(out, "\n{}", layout.paint.warning(title))?;
    if info.lost_events > 0 {
        writeln!(out, "{mark} {} lost in all", count(info.lost_events, "event", "events"))?;
    }
    info.folded_gaps.iter().try_for_each(|gap| writeln!(out, "{mark} {}", printable(&gap.detail)))?;
    // Show the commonest gap of every kind before the second of any, so that the limit hides no kind.
    let mut gaps = Vec::new();
    for by_detail in by_kind.into_values() {
        let mut commonest_first = Vec::from_iter(by_detail);
        commonest_first.sort_by_key(|(_, affected)| Reverse(affected.len()));
        gaps.extend(commonest_first.into_iter().enumerate());
    }
    gaps.sort_by_key(|(rank_in_kind, _)| *rank_in_kind);
    for (_, (detail, affected)) in gaps.iter().take(layout.max_gaps) {
        writeln!(out, "{mark} {}: {}", list_pids(affected), printable(detail))?;
    }
    match gaps.len().saturating_sub(layout.max_gaps) {
        0 => Ok(()),
        hidden => writeln!(out, "{mark} … and {hidden} more, which --pid or --format json shows"),
    }
}
