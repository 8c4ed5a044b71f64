//! The report for people: the process tree, the gaps, then the largest stacks.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
    time::{Duration, UNIX_EPOCH},
};

use memtrace_proto::{Counters, Domain, Process, Snapshot, Usage, frame::Kind, process::State};

use super::{
    Selection, View, devices,
    fold::{Frames, add, fold},
    frames, printable,
    select::{domain_key, domain_of, domain_rank, leading_domain},
    table::{self, shorten},
    tree,
    units::{bytes, count, duration, number},
};

/// How much a report shows.
#[derive(Clone, Copy)]
struct Limits {
    processes: usize,
    gaps: usize,
    stacks: usize,
    frames: usize,
}

const REPORT: Limits = Limits { processes: 30, gaps: 20, stacks: 10, frames: 16 };
const SUMMARY: Limits = Limits { processes: 8, gaps: 5, stacks: 3, frames: 5 };

pub fn write(snapshot: &Snapshot, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let info = snapshot.info.clone().unwrap_or_default();
    let taken = UNIX_EPOCH + Duration::from_nanos(info.started_unix_ns.saturating_add(info.taken_ns));
    let (host, taken) = (printable(&info.host), humantime::format_rfc3339_seconds(taken));
    writeln!(out, "{host}, {taken}, after {} of tracing\n", duration(info.taken_ns))?;
    let frames = if selection.whole_stacks { usize::MAX } else { REPORT.frames };
    report(
        snapshot,
        selection.view,
        Limits { stacks: selection.top.unwrap_or(REPORT.stacks), frames, ..REPORT },
        out,
    )
}

/// What memtraced prints when its command has ended. The peak says more than what a program left at its exit.
pub fn summary(snapshot: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    let mut snapshot = snapshot.clone();
    fold(&mut snapshot, Frames::Merged);
    writeln!(out)?;
    report(&snapshot, View::Peak, SUMMARY, out)?;
    writeln!(out)
}

/// Every process, and the gaps.
pub fn processes(snapshot: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    process_table(snapshot, View::Live, usize::MAX, out)?;
    devices::write_table(snapshot, out)?;
    gaps(snapshot, usize::MAX, out)
}

fn report(snapshot: &Snapshot, view: View, limits: Limits, out: &mut dyn Write) -> io::Result<()> {
    process_table(snapshot, view, limits.processes, out)?;
    devices::write_table(snapshot, out)?;
    gaps(snapshot, limits.gaps, out)?;
    notes(snapshot, out)?;
    devices::write_errors(snapshot, limits.stacks.min(3), limits.frames, out)?;
    let domains: BTreeSet<_> = snapshot
        .processes
        .iter()
        .flat_map(|process| &process.domains)
        .filter(|it| {
            it.name == "heap"
                || view.of(it.counters) > (0, 0)
                || it.counters.is_some_and(|it| it.failed_count > 0)
        })
        .map(domain_key)
        .collect();
    let mut domains = Vec::from_iter(domains);
    domains.sort_by_key(|&(name, device)| (domain_rank(name), device == Some("cpu")));
    domains
        .into_iter()
        .filter(|_| limits.stacks > 0)
        .try_for_each(|domain| stacks(snapshot, domain, view, limits, out))
}

fn state(process: &Process) -> String {
    match (process.state(), process.exit_code, process.exit_signal) {
        (State::Exited, Some(code), _) => format!("exited {code}"),
        (State::Exited, _, Some(signal)) => format!("signal {signal}"),
        (State::Exited, ..) => "exited".into(),
        (State::Execed, ..) => "exec'd".into(),
        (State::Unfollowed, ..) => "unfollowed".into(),
        (State::Running | State::Unspecified, ..) => "running".into(),
    }
}

fn figures(counters: Option<Counters>) -> [String; 4] {
    counters.map_or(["-"; 4].map(Into::into), |it| {
        [bytes(it.live_bytes), bytes(it.peak_bytes), bytes(it.allocated_bytes), number(it.allocated_count)]
    })
}

fn process_table(snapshot: &Snapshot, view: View, limit: usize, out: &mut dyn Write) -> io::Result<()> {
    let all = &snapshot.processes;
    let info = snapshot.info.clone().unwrap_or_default();
    if all.is_empty() && info.folded_processes == 0 {
        return writeln!(out, "No process is followed. Start with `memtracectl follow PID`.");
    }
    // The columns are of one domain, on all its devices.
    let leading =
        leading_domain(all.iter().flat_map(|it| &it.domains).chain(&info.folded_domains).map(|it| &it.name));
    let total = |domains: &[Domain]| {
        let counters =
            domains.iter().filter(|it| Some(&it.name) == leading.as_ref()).filter_map(|it| it.counters);
        counters.reduce(|mut sum, more| {
            add(&mut sum, more);
            sum
        })
    };
    if let Some(name) = leading.as_ref().filter(|name| *name != "heap") {
        writeln!(out, "Processes ({}, summed over devices, whose peaks need not coincide)", printable(name))?;
    }
    let size = |process: &Process, view: View| {
        process.domains.iter().map(|it| view.of(it.counters).0).max().unwrap_or(0)
    };
    let eligible =
        |process: &Process| all.len() == 1 || !tree::is_prelude(process, size(process, View::Peak));
    let shown = tree::rows(all, limit, |process| size(process, view), eligible);

    let mut rows =
        vec![["PID", "STATE", "LIVE", "PEAK", "ALLOCATED", "CALLS", "PROCESS"].map(String::from).to_vec()];
    for row in &shown {
        let process = &all[row.index];
        let name = shorten(&printable(&frames::command_line(process)), 70);
        let name = format!("{}{name}{}", row.branches, if process.gaps.is_empty() { "" } else { " !" });
        let figures = figures(total(&process.domains));
        rows.push(
            [process.pid.to_string(), state(process)].into_iter().chain(figures).chain([name]).collect(),
        );
    }
    if info.folded_processes > 0 {
        let name = format!(
            "{} not kept (see --keep-exited)",
            count(info.folded_processes, "small process", "small processes")
        );
        let figures = figures(total(&info.folded_domains));
        rows.push([String::new(), "exited".into()].into_iter().chain(figures).chain([name]).collect());
    }
    table::write(out, 0, "><>>>><", &rows)?;
    match all.iter().filter(|process| eligible(process)).count() - shown.len() {
        0 => Ok(()),
        hidden => writeln!(out, "… and {}", count(hidden as u64, "smaller process", "smaller processes")),
    }
}

fn list_pids(pids: &BTreeSet<u32>) -> String {
    let listed = pids.iter().take(5).map(u32::to_string).collect::<Vec<_>>().join(", ");
    match pids.len().saturating_sub(5) {
        0 => format!("pid {listed}"),
        more => format!("pid {listed} and {more} more"),
    }
}

fn notes(snapshot: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    let mut pids_by_note = BTreeMap::<_, BTreeSet<u32>>::new();
    for process in &snapshot.processes {
        for note in &process.notes {
            pids_by_note.entry(&note.detail).or_default().insert(process.pid);
        }
    }
    pids_by_note
        .iter()
        .try_for_each(|(note, pids)| writeln!(out, "\nNote, {}: {}", list_pids(pids), printable(note)))
}

fn gaps(snapshot: &Snapshot, limit: usize, out: &mut dyn Write) -> io::Result<()> {
    let mut pids_by_gap: hashbrown::HashMap<_, BTreeSet<u32>> = hashbrown::HashMap::new();
    for process in &snapshot.processes {
        for gap in &process.gaps {
            pids_by_gap.entry((&gap.kind, &gap.detail)).or_default().insert(process.pid);
        }
    }
    let lost = snapshot.info.as_ref().map_or(0, |info| info.lost_events);
    let folded = snapshot.info.as_ref().map_or(&[][..], |info| &info.folded_gaps);
    if pids_by_gap.is_empty() && lost == 0 && folded.is_empty() {
        return Ok(());
    }
    writeln!(out, "\nGaps")?;
    if lost > 0 {
        writeln!(out, "! {} lost in all", count(lost, "event", "events"))?;
    }
    folded.iter().try_for_each(|gap| writeln!(out, "! {}", printable(&gap.detail)))?;
    // One of each kind comes first, so that the limit hides no kind.
    let mut gaps: Vec<_> = pids_by_gap.into_iter().collect();
    gaps.sort_by_key(|((kind, detail), pids)| (*kind, Reverse(pids.len()), *detail));
    let mut ranked: Vec<_> =
        gaps.chunk_by(|a, b| a.0.0 == b.0.0).flat_map(|kind| kind.iter().enumerate()).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    for (_, ((_, detail), pids)) in ranked.iter().take(limit) {
        writeln!(out, "! {}: {}", list_pids(pids), printable(detail))?;
    }
    match gaps.len().saturating_sub(limit) {
        0 => Ok(()),
        hidden => writeln!(out, "! … and {hidden} more, which --pid or --format json shows"),
    }
}

fn stacks(
    snapshot: &Snapshot,
    key: (&str, Option<&str>),
    view: View,
    limits: Limits,
    out: &mut dyn Write,
) -> io::Result<()> {
    let domains = || {
        snapshot
            .processes
            .iter()
            .flat_map(|process| &process.domains)
            .filter(|domain| domain_key(domain) == key)
    };
    let sum = |figure: &dyn Fn(Option<Counters>) -> u64| {
        domains().map(|it| figure(it.counters)).fold(0, u64::saturating_add)
    };
    let (total, blocks) = (sum(&|counters| view.of(counters).0), sum(&|counters| view.of(counters).1));
    let measure = match view {
        View::Live => "live bytes",
        View::Peak => "bytes at each process's peak",
        View::Allocated => "bytes allocated",
        View::Temporary => "temporary bytes",
    };
    let name = key.1.map_or(key.0.into(), |device| format!("{} on {device}", key.0));
    let (name, blocks) = (printable(&name), count(blocks, "block", "blocks"));
    let failed = match sum(&|counters| counters.unwrap_or_default().failed_count) {
        0 => String::new(),
        failed => format!("; {} failed", count(failed, "call", "calls")),
    };
    writeln!(out, "\nLargest stacks by {measure} ({name}: {} in {blocks}{failed})", bytes(total))?;

    let in_view =
        |usage: &&Usage| domain_key(domain_of(snapshot, usage)) == key && view.of(usage.counters) > (0, 0);
    let mut usages: Vec<_> = snapshot.usages.iter().filter(in_view).collect();
    usages.sort_by_key(|usage| Reverse(view.of(usage.counters)));
    for (rank, usage) in usages.iter().take(limits.stacks).enumerate() {
        let ((size, blocks), process) =
            (view.of(usage.counters), &snapshot.processes[usage.process as usize]);
        let (share, blocks) = (
            100.0 * size as f64 / total.max(1) as f64,
            if blocks == 0 { "unseen blocks".into() } else { count(blocks, "block", "blocks") },
        );
        let name = shorten(&printable(&frames::command_line(process)), 50);
        writeln!(
            out,
            "\n{}. {} ({share:.0}%) in {blocks}, pid {} ({name})",
            rank + 1,
            bytes(size),
            process.pid
        )?;
        write_stack(snapshot, usage.stack, limits.frames, out)?;
    }
    Ok(())
}

pub fn write_stack(snapshot: &Snapshot, stack: u32, limit: usize, out: &mut dyn Write) -> io::Result<()> {
    let stack = &snapshot.stacks[stack as usize];
    // Recursion is shown once, with its depth.
    let runs: Vec<_> = stack.frames.chunk_by(|a, b| a == b).collect();
    let mut rows: Vec<Vec<String>> = Vec::new();
    // A library can have dozens of frames inside the Python line, which must stay in sight.
    let python = runs.iter().position(|run| snapshot.frames[run[0] as usize].kind() == Kind::Python);
    let skipped = python.filter(|&at| at > limit / 2).map_or(0, |at| at - 1);
    if skipped > 0 {
        rows.push(vec![format!("… {}", count(skipped as u64, "native frame", "native frames"))]);
    }
    let runs = &runs[skipped..];
    for run in runs.iter().take(limit) {
        let frame = &snapshot.frames[run[0] as usize];
        let mut function =
            shorten(&printable(&frames::function(frame)), if limit == usize::MAX { 4000 } else { 70 });
        if frame.inlined {
            function += " (inlined)";
        }
        if run.len() > 1 {
            function += &format!(" ×{}", run.len());
        }
        rows.push(
            [function]
                .into_iter()
                .chain(frames::location(frame).map(|at| printable(&at).into_owned()))
                .collect(),
        );
    }
    if let hidden @ 1.. = runs.iter().skip(limit).map(|run| run.len() as u64).sum() {
        rows.push(vec![format!("… {}", count(hidden, "more frame", "more frames"))]);
    }
    if runs.is_empty() && stack.truncation.is_empty() {
        rows.push(vec!["(no frames of this kind)".into()]);
    }
    if !stack.truncation.is_empty() {
        rows.push(vec![format!("… incomplete: {}", printable(&stack.truncation))]);
    }
    table::write(out, 5, "<<", &rows)
}
