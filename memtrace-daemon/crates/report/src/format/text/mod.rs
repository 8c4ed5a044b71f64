//! Reports for people, and the pieces of them that a terminal interface can reuse.

mod check;
mod diff;
mod findings;
mod footprint;
mod frames;
mod gpu;
mod layout;
mod leaks;
mod phrases;
mod processes;
mod remarks;
mod stacks;
mod tree;
mod window;

use std::io::{self, Write};

use memtrace_proto::{Findings, Info, Packed, Process, Snapshot};

pub(super) use self::diff::write_diff;
use self::layout::Layout;
pub use self::{
    check::write_verdict,
    frames::whole_stack_rows,
    leaks::write_leaks,
    phrases::{count_in, headline, kind_suffix, list_processes},
    tree::{TreeRow, process_tree},
    window::describe_window,
};
use crate::{
    display::paint::Paint,
    model::{
        domain::{domain_keys, is_of_pages},
        view::View,
    },
    transform::{
        findings::{find, find_in_packed},
        fold::{Frames, fold},
        largest::largest_at_peak,
        selection::Selection,
    },
};

/// How many stacks of each domain the summary shows.
const SUMMARY_STACKS: usize = 3;

/// The whole report: the findings, the process tree, what is resident, the gaps, and then the largest stacks.
pub(super) fn write(snapshot: &Snapshot, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let layout =
        Layout { view: selection.opening_view(&snapshot.processes), ..Layout::new(selection, snapshot) };
    let info = snapshot.info.clone().unwrap_or_default();
    writeln!(out, "{}", headline(&info))?;
    window::write(&info, &snapshot.processes, out)?;
    findings::write(&info, layout.paint, out)?;
    writeln!(out)?;
    let shown = processes::write(snapshot, &layout, out)?;
    match shown[..] {
        [only] => footprint::write_one(only, layout.paint, out)?,
        _ => footprint::write_table(&shown, layout.paint, out)?,
    }
    footprint::write_pins(snapshot, &layout, out)?;
    write_gpus_and_remarks(snapshot, &layout, out)?;
    let domains = domain_keys(&snapshot.processes);
    let has_heap = domains.iter().any(|key| key.name == "heap");
    domains.into_iter().try_for_each(|key| {
        stacks::write(snapshot, key, layout.max_stacks_in(key.name, has_heap), &layout, out)
    })
}

/// Whether the peak of its resident pages is far above that of its heap, or its heap was not traced.
fn heap_explains_little(process: &Process) -> bool {
    let peak = |name: &str| {
        process.domains.iter().find(|it| it.name == name).map(|it| View::Peak.of(it.counters).bytes)
    };
    peak("heap").is_none_or(|heap| {
        peak("resident").unwrap_or(0) > heap.saturating_mul(2).max(heap.saturating_add(16 << 20))
    })
}

/// Writes the short report that follows a traced command, in colour if standard error is a terminal.
///
/// It ranks stacks by their peak, which says more than what a program left at its exit.
pub fn write_summary(snapshot: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    write_summary_of(snapshot.clone(), find(snapshot, &[]), out)
}

/// The same for a packed snapshot, of which little more than the stacks that are shown is unpacked.
pub fn write_packed_summary(snapshot: &Packed, out: &mut dyn Write) -> io::Result<()> {
    write_summary_of(largest_at_peak(snapshot, SUMMARY_STACKS), find_in_packed(snapshot, &[]), out)
}

fn write_summary_of(mut snapshot: Snapshot, found: Findings, out: &mut dyn Write) -> io::Result<()> {
    fold(&mut snapshot, Frames::Merged);
    let selection =
        Selection { view: Some(View::Peak), paint: Paint::for_stream(&io::stderr()), ..Selection::default() };
    let layout = Layout {
        max_processes: 8,
        max_gaps: 5,
        max_stacks: SUMMARY_STACKS,
        min_percent: 1,
        max_frames: Some(5),
        ..Layout::new(&selection, &snapshot)
    };
    // Those findings say whose the pages are. Their first touchers would only be taken for the culprits.
    let explains_pages =
        found.findings.iter().any(|it| matches!(&*it.kind, "python_objects" | "fragmentation"));
    findings::write(&Info { findings: Some(found), ..Info::default() }, layout.paint, out)?;
    writeln!(out)?;
    let shown = processes::write(&snapshot, &layout, out)?;
    let shows_resident = !explains_pages && shown.into_iter().any(heap_explains_little);
    write_gpus_and_remarks(&snapshot, &layout, out)?;
    for key in domain_keys(&snapshot.processes) {
        if !is_of_pages(key.name) || key.name == "resident" && shows_resident {
            stacks::write(&snapshot, key, layout.max_stacks, &layout, out)?;
        }
    }
    writeln!(out)
}

/// Writes every process, its GPUs and its gaps, with no stacks.
pub fn write_processes(snapshot: &Snapshot, paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    let layout = Layout {
        paint,
        max_processes: usize::MAX,
        folds_minor: false,
        max_gaps: usize::MAX,
        ..Layout::new(&Selection::default(), snapshot)
    };
    processes::write(snapshot, &layout, out)?;
    gpu::write_table(snapshot, paint, out)?;
    remarks::write_gaps("Gaps", &snapshot.info.clone().unwrap_or_default(), &snapshot.processes, &layout, out)
}

/// What comes between the processes and the stacks.
fn write_gpus_and_remarks(snapshot: &Snapshot, layout: &Layout, out: &mut dyn Write) -> io::Result<()> {
    gpu::write_table(snapshot, layout.paint, out)?;
    remarks::write_gaps(
        "Gaps",
        &snapshot.info.clone().unwrap_or_default(),
        &snapshot.processes,
        layout,
        out,
    )?;
    remarks::write_notes(&snapshot.processes, out)?;
    gpu::write_errors(snapshot, layout, out)
}
