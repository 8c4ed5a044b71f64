//! The report for people: the process tree, what is resident, the gaps, then the largest stacks.

pub mod footprint;
pub mod processes;
pub mod remarks;
mod stacks;

use std::{
    io::{self, Write},
    time::{Duration, UNIX_EPOCH},
};

use memtrace_proto::{Info, Process, Snapshot};

pub use self::stacks::{frame_rows, kind, owners, pieces, write_stack};
use super::{
    Group, Paint, Selection, View, devices,
    fold::{Frames, fold},
    printable,
    select::{domain_keys, is_of_pages},
    units::{count, duration},
};

/// How much a report shows, and how.
#[derive(Clone, Copy)]
pub struct Layout {
    pub paint: Paint,
    pub stacks: usize,
    pub frames: usize,
    view: View,
    group: Group,
    filtered: bool,
    processes: usize,
    gaps: usize,
    /// The stacks of `resident` and `mapped`, where the heap is shown too.
    stacks_of_pages: usize,
}

impl Layout {
    pub fn report(selection: &Selection) -> Self {
        Self {
            paint: selection.paint,
            stacks: selection.top.unwrap_or(10),
            frames: if selection.whole_stacks { usize::MAX } else { 16 },
            view: selection.view,
            group: selection.group_by,
            filtered: selection.is_filtered(),
            processes: 30,
            gaps: 20,
            stacks_of_pages: selection.top.unwrap_or(3),
        }
    }

    pub fn with_frames(&self, frames: usize) -> Self {
        Self { frames: self.frames.min(frames), ..*self }
    }

    pub fn stacks_of(&self, domain: &str, has_heap: bool) -> usize {
        if has_heap && is_of_pages(domain) { self.stacks_of_pages } else { self.stacks }
    }

    /// So many stacks, lines, functions or modules.
    pub fn entries(&self, number: usize) -> String {
        count(number as u64, self.group.name(), &format!("{}s", self.group.name()))
    }
}

/// Where and when a snapshot was taken.
pub fn moment(info: &Info) -> String {
    let taken = UNIX_EPOCH + Duration::from_nanos(info.started_unix_ns.saturating_add(info.taken_ns));
    let host = super::table::shorten(&printable(&info.host), 60);
    let taken = humantime::format_rfc3339_seconds(taken);
    format!("{host}, {taken}, after {} of tracing", duration(info.taken_ns))
}

pub fn write(snapshot: &Snapshot, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let layout = Layout::report(selection);
    writeln!(out, "{}\n", moment(&snapshot.info.clone().unwrap_or_default()))?;
    let shown = processes::write(snapshot, &layout, out)?;
    match shown[..] {
        [only] => footprint::write_one(only, layout.paint, out)?,
        _ => footprint::write_table(&shown, layout.paint, out)?,
    }
    write_details(snapshot, &layout, out)?;
    let domains = domain_keys(&snapshot.processes);
    let has_heap = domains.iter().any(|key| key.0 == "heap");
    domains
        .into_iter()
        .try_for_each(|key| stacks::write(snapshot, key, layout.stacks_of(key.0, has_heap), &layout, out))
}

/// Whether the private pages were, at their most, much more than the heap ever was.
fn heap_explains_little(process: &Process) -> bool {
    let peak =
        |name: &str| process.domains.iter().find(|it| it.name == name).map(|it| View::Peak.of(it.counters).0);
    peak("heap").is_none_or(|heap| {
        peak("resident").unwrap_or(0) > heap.saturating_mul(2).max(heap.saturating_add(16 << 20))
    })
}

/// What memtraced prints when its command has ended. The peak says more than what a program left at its exit.
pub fn summary(snapshot: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    let mut snapshot = snapshot.clone();
    fold(&mut snapshot, Frames::Merged);
    let selection =
        Selection { view: View::Peak, paint: Paint::for_stream(&io::stderr()), ..Selection::default() };
    let layout = Layout { processes: 8, gaps: 5, stacks: 3, frames: 5, ..Layout::report(&selection) };
    writeln!(out)?;
    let shown = processes::write(&snapshot, &layout, out)?;
    let resident = shown.into_iter().any(heap_explains_little);
    write_details(&snapshot, &layout, out)?;
    for key in domain_keys(&snapshot.processes) {
        if !is_of_pages(key.0) || key.0 == "resident" && resident {
            stacks::write(&snapshot, key, layout.stacks, &layout, out)?;
        }
    }
    writeln!(out)
}

/// Every process, and the gaps.
pub fn listing(snapshot: &Snapshot, paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    let layout =
        Layout { paint, processes: usize::MAX, gaps: usize::MAX, ..Layout::report(&Selection::default()) };
    processes::write(snapshot, &layout, out)?;
    devices::write_table(snapshot, paint, out)?;
    remarks::write_gaps("Gaps", &snapshot.info.clone().unwrap_or_default(), &snapshot.processes, &layout, out)
}

fn write_details(snapshot: &Snapshot, layout: &Layout, out: &mut dyn Write) -> io::Result<()> {
    devices::write_table(snapshot, layout.paint, out)?;
    remarks::write_gaps(
        "Gaps",
        &snapshot.info.clone().unwrap_or_default(),
        &snapshot.processes,
        layout,
        out,
    )?;
    remarks::write_notes(&snapshot.processes, out)?;
    devices::write_errors(snapshot, layout, out)
}
