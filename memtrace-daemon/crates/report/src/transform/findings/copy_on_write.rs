//! Forked workers that have copied the memory which they shared with their parent, by writing to it.

use std::collections::BTreeMap;

use memtrace_proto::{Process, Snapshot, Usage, process::State};

use super::{
    Finding, Kind,
    sentence::{line_and_caller, who},
    shares::{Share, at_one_time, largest_line, part_of, total},
};
use crate::{
    display::units::bytes,
    model::{
        frame::is_python,
        process::{has_exited, rss},
    },
    transform::digest::Digest,
};

/// Any worker copies a few pages of its libraries' and its interpreter's data.
const LEAST_EACH: u64 = 16 << 20;

/// They stand out from this size between them, and from one part in [`LEAST_SHARE`] of the job's private pages.
const LEAST_BYTES: u64 = 32 << 20;
const LEAST_SHARE: u64 = 10;

/// The functions of CPython's garbage collector, which writes to every object that it tracks.
const COLLECTOR: &[&str] = &["gc_collect", "_PyGC_Collect", "_Py_RunGC", "PyGC_Collect"];

pub(super) fn find(digest: &Digest) -> Vec<Finding> {
    let snapshot = &digest.snapshot;
    let mut copies = BTreeMap::<_, Vec<_>>::new();
    for usage in snapshot.usages.iter().filter(|usage| usage.kind == "copied") {
        copies.entry(usage.process).or_default().push(usage);
    }
    // A fork keeps its command, whatever title it takes.
    let mut jobs = BTreeMap::<_, Vec<_>>::new();
    for share in copies.values().filter_map(|usages| share(snapshot, usages)) {
        jobs.entry(&snapshot.processes[share.process as usize].command).or_default().push(share);
    }
    jobs.into_values().filter_map(|shares| describe(digest, &at_one_time(digest, shares))).collect()
}

/// Whether it was found running, under a parent with the same command.
fn was_forked_before_attach(snapshot: &Snapshot, process: &Process) -> bool {
    let is_parent = |it: &Process| {
        (&it.host, it.pid, &it.command) == (&process.host, process.parent_pid, &process.command)
    };
    process.gaps.iter().any(|gap| gap.kind == "attached_late") && snapshot.processes.iter().any(is_parent)
}

/// What a worker has copied. `copies` are its usages of that kind, at least one.
fn share(snapshot: &Snapshot, copies: &[&Usage]) -> Option<Share> {
    let Usage { process: index, domain, .. } = *copies[0];
    let process = &snapshot.processes[index as usize];
    let footprint = process.footprint.filter(|_| process.state() != State::Execed)?;
    let part = |usage: &&Usage| {
        let counters = usage.counters.unwrap_or_default();
        // It may have unmapped them as it ended.
        let before = if has_exited(process) { counters.peak_bytes } else { 0 };
        (usage.stack, counters.live_bytes.max(before))
    };
    let parts = Vec::from_iter(copies.iter().map(part));
    let copied = total(parts.iter().map(|&(_, bytes)| bytes));
    let bytes = match footprint.private_at_fork_bytes {
        0 if copied >= LEAST_EACH && was_forked_before_attach(snapshot, process) => copied,
        // A write to a private mapping of a file copies a page too, but leaves as many inherited.
        at_fork => copied.min(at_fork.saturating_sub(footprint.inherited_bytes)),
    };
    (bytes >= LEAST_EACH).then_some(Share { process: index, domain, bytes, parts })
}

/// About how many private bytes the workers and their parent have between them.
fn size_of_job(workers: &[&Process]) -> u64 {
    let shared = workers.iter().filter_map(|it| it.footprint).map(|it| it.private_at_fork_bytes).max();
    let own = |worker: &&Process| {
        let it = worker.footprint.unwrap_or_default();
        let older = it.unexplained_bytes.max(0) as u64;
        rss(worker).unwrap_or(0).saturating_sub(total([
            it.inherited_bytes,
            older,
            it.shared_bytes,
            it.file_bytes,
        ]))
    };
    total(workers.iter().map(own).chain(shared))
}

fn next_step(snapshot: &Snapshot, stack: u32) -> &'static str {
    let frames = || snapshot.stacks[stack as usize].frames.iter().map(|&it| &snapshot.frames[it as usize]);
    let mut functions = frames().filter(|it| !is_python(it)).filter_map(|it| it.function.as_deref());
    if functions.any(|name| COLLECTOR.iter().any(|start| name.starts_with(start))) {
        "Python's garbage collector writes to every object that it visits: call gc.freeze() before the fork."
    } else if frames().any(is_python) {
        "Even reading a Python object writes to it: keep shared data in NumPy arrays that are only read, or in \
         shared memory."
    } else {
        "Keep what they write apart from what they only read, or put it in shared memory."
    }
}

fn describe(digest: &Digest, shares: &[Share]) -> Option<Finding> {
    let snapshot = &digest.snapshot;
    let processes = Vec::from_iter(shares.iter().map(|share| share.process));
    let workers = Vec::from_iter(processes.iter().map(|&it| &snapshot.processes[it as usize]));
    let copied = total(shares.iter().map(|share| share.bytes));
    if copied < LEAST_BYTES.max(size_of_job(&workers) / LEAST_SHARE) {
        return None;
    }
    let line = largest_line(digest, shares)?;
    let who = who(snapshot, &processes);
    let what = match shares.len() as u64 {
        1 => format!(
            "A forked worker, {who}, has copied ~{} of the memory that it shared with its parent",
            bytes(copied)
        ),
        many => format!(
            "{many} forked workers, {who}, have copied ~{} (~{} each) of the memory that they shared with their parent",
            bytes(copied),
            bytes(copied / many),
        ),
    };
    let part = part_of(line, copied);
    let stack = line.stack;
    Some(Finding {
        kind: Kind::CopyOnWrite,
        processes,
        domain: Some(shares[0].domain),
        bytes: copied,
        text: format!("{what}, {part}at {}. {}", line_and_caller(digest, line), next_step(snapshot, stack)),
        stack: Some(stack),
    })
}

#[cfg(test)]
mod tests {
    use memtrace_proto::{Footprint, Frame, Gap};

    use super::*;
    use crate::model::made_up::{MIB, SECOND, add_usage, job, native, python, timeline};

    fn reading() -> Vec<Frame> {
        vec![
            python("fetch", "/usr/lib/python3.11/site-packages/torch/fetch.py"),
            python("label", "/job/data.py"),
        ]
    }

    /// Adds a worker that has inherited 300 MiB, and has copied so many of them.
    fn add_worker<'a>(snapshot: &'a mut Snapshot, frames: &[Frame], copied: u64) -> &'a mut Process {
        let number = snapshot.processes.len() as u32;
        let footprint = Footprint {
            rss_bytes: 310 * MIB,
            other_private_bytes: copied * MIB,
            inherited_bytes: (300 - copied) * MIB,
            private_at_fork_bytes: 300 * MIB,
            file_bytes: 10 * MIB,
            ..Footprint::default()
        };
        snapshot.processes.push(Process {
            id: (1 + number).into(),
            pid: 100 + number,
            parent_id: 1,
            parent_pid: 100,
            footprint: Some(footprint),
            ..snapshot.processes[0].clone()
        });
        add_usage(snapshot, "resident", frames, timeline([(copied * MIB, copied * MIB)])).kind =
            "copied".into();
        snapshot.processes.last_mut().unwrap()
    }

    /// The findings for four such workers, each of which has been through `adjust`.
    fn texts(frames: &[Frame], copied: u64, adjust: impl Fn(&mut Process)) -> Vec<String> {
        let mut snapshot = job("python3 train.py", 60);
        (0..4).for_each(|_| adjust(add_worker(&mut snapshot, frames, copied)));
        find(&Digest::of(&snapshot, &[])).into_iter().map(|it| it.text).collect()
    }

    #[test]
    fn all_the_workers_are_one_finding_with_the_users_line() {
        let expected = "4 forked workers, pid 101, 102, 103, 104 (python3 train.py), have copied ~480 MiB (~120 MiB each) \
                        of the memory that they shared with their parent, at label (data.py:7). Even reading a Python \
                        object writes to it: keep shared data in NumPy arrays that are only read, or in shared memory.";
        assert_eq!(texts(&reading(), 120, |_| {}), [expected]);
        let found_running = |worker: &mut Process| {
            worker.gaps.push(Gap { kind: "attached_late".into(), ..Gap::default() });
            let it = worker.footprint.as_mut().unwrap();
            it.unexplained_bytes = std::mem::take(&mut it.inherited_bytes) as i64;
            it.private_at_fork_bytes = 0;
        };
        assert_eq!(texts(&reading(), 120, found_running), [expected]);
    }

    #[test]
    fn workers_that_replace_each_other_are_not_added_up() {
        let two_at_a_time = |worker: &mut Process| {
            worker.started_ns = u64::from(worker.pid - 101) / 2 * 20 * SECOND;
            worker.ended_ns = Some(worker.started_ns + 19 * SECOND);
        };
        let text = texts(&reading(), 120, two_at_a_time).remove(0);
        assert!(
            text.starts_with("2 forked workers, pid 103, 104 (python3 train.py), have copied ~240 MiB"),
            "{text}"
        );
    }

    #[test]
    fn the_next_step_fits_the_code() {
        let collecting = [vec![native("gc_collect_main", "/usr/bin/python3.11")], reading()].concat();
        assert!(texts(&collecting, 120, |_| {})[0].ends_with("call gc.freeze() before the fork."));
        assert!(!texts(&[native("count_hit", "/srv/server")], 120, |_| {})[0].contains("Python"));
    }

    #[test]
    fn healthy_workers_are_left_alone() {
        let is_quiet = |copied, adjust: fn(&mut Footprint)| {
            texts(&reading(), copied, |worker| adjust(worker.footprint.as_mut().unwrap())).is_empty()
        };
        assert!(is_quiet(10, |_| {}), "they only read an array");
        assert!(
            is_quiet(120, |it| it.inherited_bytes = 298 * MIB),
            "they write to a private mapping of a file"
        );
        assert!(is_quiet(120, |it| it.private_at_fork_bytes = 0), "the same in programs of their own");
        assert!(is_quiet(20, |it| it.rss_bytes = 2000 * MIB), "it is little beside what they allocate");
        assert!(texts(&reading(), 120, |worker| worker.set_state(State::Execed)).is_empty());
    }
}
