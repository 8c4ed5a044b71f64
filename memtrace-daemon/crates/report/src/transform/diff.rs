//! What grew and what shrank between two snapshots.

use std::cmp::Reverse;

use hashbrown::HashMap;
use memtrace_proto::{Counters, Frame, Info, Process, Snapshot, Window, resolution::Accuracy};

use super::{
    compact::dedup_frames,
    error::{Error, Reason},
    merge::append,
    needs::Needs,
    selection::Selection,
    window::{Times, apply_window},
};
use crate::model::{domain::DomainKey, frame::base_name, process::gap_kinds, sum::add_counters, view::View};

/// Whether two frames must have the same line number to match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineNumbers {
    /// They must, as in two runs of one program.
    Compare,
    /// They need not, as in two versions of a program, where an edit may have moved the code.
    Ignore,
}

/// Two snapshots, compared stack by stack. [`write_diff`](crate::write_diff) shows it.
///
/// A stack's figures are summed over all the processes that have it, so neither pids nor addresses need to agree.
pub struct Diff {
    /// The figure by which the changes are ranked.
    pub(crate) view: View,
    /// The processes of both snapshots, and the frames and stacks that the changes refer to. It has no usages.
    pub(crate) snapshot: Snapshot,
    /// Each domain of either snapshot, in the order in which reports show them.
    pub(crate) domains: Vec<DomainDiff>,
    /// The earlier snapshot's header, and the later one's.
    infos: [Info; 2],
    /// The index of the later snapshot's first process.
    first_after: usize,
}

/// One of the two snapshots.
pub struct Side<'a> {
    pub info: &'a Info,
    pub processes: &'a [Process],
}

/// One domain on one device, over all processes.
pub struct DomainDiff {
    pub name: String,
    pub device: Option<String>,
    /// Whether the figures of any process are estimates.
    pub estimated: bool,
    /// The totals, which cover stacks that the selection left out too.
    pub totals: BeforeAfter,
    /// Every stack of either snapshot: the largest difference first, whatever its sign, and the unchanged last.
    pub changes: Vec<Change>,
}

impl DomainDiff {
    pub fn key(&self) -> DomainKey<'_> {
        DomainKey { name: &self.name, device: self.device.as_deref() }
    }
}

/// What became of one stack's memory of one kind.
pub struct Change {
    /// Index into the stacks of [`Diff::snapshot`].
    pub stack: u32,
    /// As in `Usage::kind`; empty in most domains.
    pub kind: String,
    pub figures: BeforeAfter,
    /// Indexes into the processes of [`Diff::snapshot`]: those that have the stack, in order.
    pub processes: Vec<u32>,
}

/// Figures in both snapshots. They are 0 where one lacks the stack or the domain.
#[derive(Clone, Copy, Default)]
pub struct BeforeAfter {
    pub before: Counters,
    pub after: Counters,
}

/// By how much an amount grew. It is negative for what shrank.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Growth {
    pub bytes: i64,
    pub count: i64,
}

impl BeforeAfter {
    pub fn growth(&self, view: View) -> Growth {
        let before = view.of(self.before);
        let after = view.of(self.after);
        let minus =
            |a: u64, b: u64| (i128::from(a) - i128::from(b)).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        Growth { bytes: minus(after.bytes, before.bytes), count: minus(after.count, before.count) }
    }
}

/// The part of a frame that is the same in another run, folder or build. The module and offset count only if there
/// is no name to go by.
fn stable_key(frame: &Frame) -> Frame {
    let base = |path: &Option<String>| path.as_deref().map(|path| base_name(path).to_owned());
    let unnamed = frame.function.is_none();
    Frame {
        kind: frame.kind,
        function: frame.function.clone(),
        file: base(&frame.file),
        line: frame.line,
        module: base(&frame.module).filter(|_| unnamed),
        offset: frame.offset.filter(|_| unnamed && frame.module.is_some()),
        ..Frame::default()
    }
}

fn heap_was_off(snapshot: &Snapshot) -> bool {
    let mut domains = snapshot.processes.iter().flat_map(|process| &process.domains);
    !snapshot.processes.is_empty() && domains.all(|domain| domain.name != "heap")
}

impl Diff {
    /// Compares what the `selection` leaves of two snapshots, for a [`DiffFormat`](crate::DiffFormat).
    pub fn new(
        mut before: Snapshot,
        mut after: Snapshot,
        selection: &Selection,
        format: impl Into<Needs>,
        line_numbers: LineNumbers,
    ) -> Result<Self, Error> {
        let needs = format.into();
        for snapshot in [&mut before, &mut after] {
            if let Some(window) = selection.times.window(snapshot)? {
                apply_window(snapshot, window)?;
            }
        }
        let selection = &Selection { times: Times::default(), ..selection.clone() };
        let info_before = before.info.clone().unwrap_or_default();
        let info_after = after.info.clone().unwrap_or_default();
        let heap_on_one_side = heap_was_off(&before) != heap_was_off(&after);

        // In one snapshot the two sides can share their stacks. A process's id tells which side it came from.
        let mut snapshot = Snapshot::default();
        let mut last_id = 0;
        append(&mut snapshot, before, &mut last_id);
        let last_id_before = last_id;
        append(&mut snapshot, after, &mut last_id);
        if info_before.host != info_after.host || selection.host.is_some() {
            for process in snapshot.processes.iter_mut().filter(|it| it.host.is_empty()) {
                let info = if process.id <= last_id_before { &info_before } else { &info_after };
                process.host.clone_from(&info.host);
            }
        }
        snapshot.details.clear();
        for usage in &mut snapshot.usages {
            usage.timeline = None;
            usage.samples = Vec::new();
        }
        if line_numbers == LineNumbers::Ignore {
            snapshot.frames.iter_mut().for_each(|frame| frame.line = None);
        }
        selection.filter(&mut snapshot, needs)?;
        selection.fold_and_group(&mut snapshot);
        dedup_frames(&mut snapshot, stable_key);

        let first_after = snapshot.processes.partition_point(|process| process.id <= last_id_before);
        let mut domains = compare(&snapshot, first_after, selection.view());
        snapshot.usages = Vec::new();
        // A heap that one side did not trace would seem to have grown from nothing, or shrunk to it.
        if heap_on_one_side && domains.iter().any(|it| it.name == "heap") {
            domains.retain(|it| it.name != "heap");
            if domains.is_empty() {
                return Err(Reason::HeapOnOneSide.into());
            }
        }
        for domain in &mut domains {
            domain.changes.sort_by_key(|it| {
                let growth = it.figures.growth(selection.view());
                Reverse((growth.bytes.unsigned_abs(), growth.count.unsigned_abs()))
            });
            if let Some(top) = selection.top.filter(|_| !needs.every_stack) {
                domain.changes.truncate(top);
            }
        }
        Ok(Self { view: selection.view(), snapshot, domains, infos: [info_before, info_after], first_after })
    }

    /// Compares the start of the selection's window with its end, in one snapshot. In the view `peak`, it compares the
    /// highest moment before the window with the highest in it.
    pub fn within(
        mut after: Snapshot,
        selection: &Selection,
        format: impl Into<Needs>,
    ) -> Result<Self, Error> {
        let window = selection.times.window(&after)?.unwrap_or_default();
        let view = selection.view();
        let until = |to_ns| Window { to_ns, only_running: view == View::Live, ..Window::default() };
        let mut before = after.clone();
        // Such a window is passed on to be refused.
        let is_backwards = window.to_ns.is_some_and(|to_ns| to_ns < window.from_ns());
        apply_window(
            &mut after,
            if view == View::Peak || is_backwards { window } else { until(window.to_ns) },
        )?;
        apply_window(&mut before, until(Some(window.from_ns())))?;
        let selection = Selection { times: Times::default(), ..selection.clone() };
        Self::new(before, after, &selection, format, LineNumbers::Compare)
    }

    /// Each kind of gap that either snapshot has.
    pub fn gap_kinds(&self) -> Vec<&str> {
        gap_kinds(&self.infos, &self.snapshot.processes)
    }

    pub(crate) fn before(&self) -> Side<'_> {
        Side { info: &self.infos[0], processes: &self.snapshot.processes[..self.first_after] }
    }

    pub(crate) fn after(&self) -> Side<'_> {
        Side { info: &self.infos[1], processes: &self.snapshot.processes[self.first_after..] }
    }

    /// The processes that have the stack in the later snapshot or, if there are none, in the earlier.
    pub(crate) fn processes_of(&self, change: &Change) -> Vec<&Process> {
        let first_after = change.processes.partition_point(|&index| (index as usize) < self.first_after);
        let (before, after) = change.processes.split_at(first_after);
        let indexes = if after.is_empty() { before } else { after };
        indexes.iter().map(|&index| &self.snapshot.processes[index as usize]).collect()
    }
}

/// Sums each domain and each stack on both sides. The processes from `first_after` on are the later snapshot's.
fn compare(snapshot: &Snapshot, first_after: usize, view: View) -> Vec<DomainDiff> {
    let add = |sums: &mut BeforeAfter, process: usize, counters| {
        add_counters(if process < first_after { &mut sums.before } else { &mut sums.after }, counters);
    };
    let mut domains = Vec::new();
    let mut index_of_domain = HashMap::new();
    for (process_index, process) in snapshot.processes.iter().enumerate() {
        for domain in &process.domains {
            let index = *index_of_domain.entry(DomainKey::of(domain)).or_insert_with(|| {
                domains.push(DomainDiff {
                    name: domain.name.clone(),
                    device: domain.device.clone(),
                    estimated: false,
                    totals: BeforeAfter::default(),
                    changes: Vec::new(),
                });
                domains.len() - 1
            });
            domains[index].estimated |=
                domain.estimated || view.accuracy(domain.resolution) != Accuracy::Unspecified;
            add(&mut domains[index].totals, process_index, domain.counters);
        }
    }
    let mut index_of_change = HashMap::new();
    for usage in &snapshot.usages {
        let domain = index_of_domain[&DomainKey::of_usage(snapshot, usage)];
        let changes = &mut domains[domain].changes;
        let index = *index_of_change.entry((domain, usage.stack, &usage.kind)).or_insert_with(|| {
            changes.push(Change {
                stack: usage.stack,
                kind: usage.kind.clone(),
                figures: BeforeAfter::default(),
                processes: Vec::new(),
            });
            changes.len() - 1
        });
        add(&mut changes[index].figures, usage.process as usize, usage.counters);
        changes[index].processes.push(usage.process);
    }
    domains.iter_mut().flat_map(|it| &mut it.changes).for_each(|it| it.processes.sort_unstable());
    domains.sort_by(|a, b| a.key().cmp(&b.key()));
    domains
}

#[cfg(test)]
mod tests {
    use memtrace_proto::sample::sample;

    use super::*;

    fn growths(after: Snapshot, line_numbers: LineNumbers) -> Vec<i64> {
        let diff = Diff::new(sample(), after, &Selection::default(), Needs::NONE, line_numbers).unwrap();
        diff.domains[0].changes.iter().map(|it| it.figures.growth(View::Live).bytes).collect()
    }

    #[test]
    fn another_run_matches_by_frame() {
        let mut after = sample();
        after.processes.iter_mut().for_each(|process| process.pid += 100);
        for frame in &mut after.frames[..3] {
            frame.offset = Some(0x9999);
            frame.module = Some("/opt/server-2".into());
        }
        after.usages[1].counters.as_mut().unwrap().live_bytes -= 70;
        after.usages[2].counters.as_mut().unwrap().live_bytes += 50;
        assert_eq!(growths(after.clone(), LineNumbers::Compare), [-70, 50, 0]);
        after.frames[0].line = Some(8);
        assert_eq!(growths(after.clone(), LineNumbers::Compare), [(2 << 20) + 50, -(2 << 20), -70, 0]);
        assert_eq!(growths(after, LineNumbers::Ignore), [-70, 50, 0]);
    }

    #[test]
    fn a_heap_that_one_side_did_not_trace_is_not_compared() {
        let mut after = sample();
        after.processes.iter_mut().flat_map(|it| &mut it.domains).for_each(|it| it.name = "resident".into());
        let diff =
            Diff::new(sample(), after, &Selection::default(), Needs::NONE, LineNumbers::Compare).unwrap();
        assert_eq!(Vec::from_iter(diff.domains.iter().map(|it| &it.name)), ["resident"]);
    }

    #[test]
    fn kinds_stay_apart() {
        let mut after = sample();
        after.usages[0].kind = "shared".into();
        assert_eq!(growths(after, LineNumbers::Compare), [-1024, 1024, 0, 0]);
    }
}
