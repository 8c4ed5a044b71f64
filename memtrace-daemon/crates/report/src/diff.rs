//! What grew and what shrank between two snapshots.

mod formats;

use std::cmp::Reverse;

use hashbrown::HashMap;
use memtrace_proto::{Counters, Frame, Info, Process, Snapshot};

pub use self::formats::DiffFormat;
use super::{
    Selection, View,
    fold::{add, share_frames},
    frames::base_name,
    merge::append,
    select::{domain_key, domain_order},
};

/// Two snapshots, compared stack by stack. A stack's figures are summed over all the processes that have it, so
/// neither pids nor addresses need to agree.
pub struct Diff {
    /// The figure by which the changes are ranked.
    pub view: View,
    /// The earlier snapshot's header.
    pub before: Info,
    /// The later one's.
    pub after: Info,
    /// The processes of both, with their own times, and the frames and stacks that the changes refer to.
    /// The frames are folded as for text. It has no usages.
    pub snapshot: Snapshot,
    /// The index of the later snapshot's first process.
    pub first_after: usize,
    /// Each domain of either snapshot, in the order in which reports show them. Never add them together.
    pub domains: Vec<DomainDiff>,
}

/// One domain on one device, over all processes.
pub struct DomainDiff {
    pub name: String,
    pub device: Option<String>,
    /// Whether the figures of any process are estimates.
    pub estimated: bool,
    /// The totals, which cover stacks that the selection left out too.
    pub totals: Pair,
    /// Every stack of either snapshot: the largest difference first, whatever its sign, and the unchanged last.
    pub changes: Vec<Change>,
}

/// One stack of one kind.
pub struct Change {
    /// Index into the stacks of [`Diff::snapshot`].
    pub stack: u32,
    /// As in a usage; empty in most domains.
    pub kind: String,
    pub figures: Pair,
    /// Indexes into the processes of [`Diff::snapshot`]: those that have the stack, in order.
    pub processes: Vec<u32>,
}

/// Figures in both snapshots. They are 0 where one lacks the stack or the domain.
#[derive(Clone, Copy, Default)]
pub struct Pair {
    pub before: Counters,
    pub after: Counters,
}

impl Pair {
    /// The growth in bytes and in blocks.
    pub fn growth(&self, view: View) -> (i64, i64) {
        let before = view.of(Some(self.before));
        let after = view.of(Some(self.after));
        let minus =
            |a: u64, b: u64| (i128::from(a) - i128::from(b)).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        (minus(after.0, before.0), minus(after.1, before.1))
    }

    fn add(&mut self, is_after: bool, more: Option<Counters>) {
        add(if is_after { &mut self.after } else { &mut self.before }, more.unwrap_or_default());
    }
}

/// What stays of a frame in another run, from another folder or of another build.
fn identity(frame: &Frame) -> Frame {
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

impl Diff {
    /// With `ignore_lines`, frames match even if an edit has moved them.
    pub fn new(
        [before, after]: [Snapshot; 2],
        selection: &Selection,
        format: DiffFormat,
        ignore_lines: bool,
    ) -> anyhow::Result<Self> {
        let [info_before, info_after] = [&before, &after].map(|it| it.info.clone().unwrap_or_default());
        let [off_before, off_after] = [&before, &after].map(|it| {
            !it.processes.is_empty()
                && it.processes.iter().flat_map(|it| &it.domains).all(|it| it.name != "heap")
        });
        let mut snapshot = Snapshot::default();
        let mut last_id = 0;
        append(&mut snapshot, before, &mut last_id);
        let last_before = last_id;
        append(&mut snapshot, after, &mut last_id);
        for process in snapshot.processes.iter_mut().filter(|it| it.host.is_empty()) {
            if info_before.host != info_after.host || selection.host.is_some() {
                process.host.clone_from(if process.id > last_before {
                    &info_after.host
                } else {
                    &info_before.host
                });
            }
        }
        snapshot.details.clear();
        snapshot.usages.iter_mut().for_each(|usage| usage.timeline = None);
        snapshot.frames.iter_mut().filter(|_| ignore_lines).for_each(|frame| frame.line = None);
        selection.narrow(&mut snapshot, format == DiffFormat::Folded)?;
        selection.simplify(&mut snapshot);
        share_frames(&mut snapshot, identity);

        let first_after = snapshot.processes.partition_point(|process| process.id <= last_before);
        let mut domains = compare(&snapshot, first_after);
        // A heap that was not traced has not shrunk to nothing.
        if off_before != off_after
            && domains.extract_if(.., |it| it.name == "heap").count() > 0
            && domains.is_empty()
        {
            anyhow::bail!("only one of the two has the heap. Compare another --domain, such as resident");
        }
        snapshot.usages = Vec::new();
        for domain in &mut domains {
            domain.changes.sort_by_key(|it| {
                let (bytes, blocks) = it.figures.growth(selection.view);
                Reverse((bytes.unsigned_abs(), blocks.unsigned_abs()))
            });
            domain
                .changes
                .truncate(selection.top.filter(|_| format != DiffFormat::Text).unwrap_or(usize::MAX));
        }
        Ok(Self {
            view: selection.view,
            before: info_before,
            after: info_after,
            snapshot,
            first_after,
            domains,
        })
    }

    /// The processes of the earlier snapshot, and of the later.
    pub fn processes(&self) -> (&[Process], &[Process]) {
        self.snapshot.processes.split_at(self.first_after)
    }
}

fn compare(snapshot: &Snapshot, first_after: usize) -> Vec<DomainDiff> {
    let mut domains = Vec::new();
    let mut index_of = HashMap::new();
    for (index, process) in snapshot.processes.iter().enumerate() {
        for domain in &process.domains {
            let at = *index_of.entry(domain_key(domain)).or_insert_with(|| {
                let name = domain.name.clone();
                let device = domain.device.clone();
                domains.push(DomainDiff {
                    name,
                    device,
                    estimated: false,
                    totals: Pair::default(),
                    changes: Vec::new(),
                });
                domains.len() - 1
            });
            domains[at].estimated |= domain.estimated;
            domains[at].totals.add(index >= first_after, domain.counters);
        }
    }
    let mut place_of = HashMap::new();
    for usage in &snapshot.usages {
        let at = index_of[&domain_key(super::select::domain_of(snapshot, usage))];
        let changes = &mut domains[at].changes;
        let place = *place_of.entry((at, usage.stack, &usage.kind)).or_insert_with(|| {
            let stack = usage.stack;
            let kind = usage.kind.clone();
            changes.push(Change { stack, kind, figures: Pair::default(), processes: Vec::new() });
            changes.len() - 1
        });
        changes[place].figures.add(usage.process as usize >= first_after, usage.counters);
        changes[place].processes.push(usage.process);
    }
    domains.iter_mut().flat_map(|it| &mut it.changes).for_each(|it| it.processes.sort_unstable());
    domains.sort_by(|a, b| {
        domain_order((&a.name, a.device.as_deref())).cmp(&domain_order((&b.name, b.device.as_deref())))
    });
    domains
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::sample;

    fn growths(after: Snapshot, ignore_lines: bool) -> Vec<i64> {
        let diff =
            Diff::new([sample(), after], &Selection::default(), DiffFormat::Json, ignore_lines).unwrap();
        diff.domains[0].changes.iter().map(|it| it.figures.growth(View::Live).0).collect()
    }

    #[test]
    fn another_run_matches_by_frame() {
        let mut after = sample();
        after.processes.iter_mut().for_each(|process| process.pid += 100);
        for frame in &mut after.frames[..3] {
            (frame.offset, frame.module) = (Some(0x9999), Some("/opt/server-2".into()));
        }
        after.usages[1].counters.as_mut().unwrap().live_bytes -= 70;
        after.usages[2].counters.as_mut().unwrap().live_bytes += 50;
        assert_eq!(growths(after.clone(), false), [-70, 50, 0]);
        after.frames[0].line = Some(8);
        assert_eq!(growths(after.clone(), false), [(2 << 20) + 50, -(2 << 20), -70, 0]);
        assert_eq!(growths(after, true), [-70, 50, 0]);
    }

    #[test]
    fn a_heap_that_one_side_did_not_trace_is_not_compared() {
        let mut after = sample();
        after.processes.iter_mut().flat_map(|it| &mut it.domains).for_each(|it| it.name = "resident".into());
        let diff = Diff::new([sample(), after], &Selection::default(), DiffFormat::Json, false).unwrap();
        assert_eq!(Vec::from_iter(diff.domains.iter().map(|it| &it.name)), ["resident"]);
    }

    #[test]
    fn kinds_stay_apart() {
        let mut after = sample();
        after.usages[0].kind = "shared".into();
        assert_eq!(growths(after, false), [-1024, 1024, 0, 0]);
    }
}
