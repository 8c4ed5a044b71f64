//! The lines that keep growing.

use std::io::{self, Write};

use memtrace_proto::Snapshot;

use super::{
    findings,
    frames::write_stack,
    layout::Layout,
    phrases::{count_in, headline, list_processes},
    remarks::{write_gaps, write_notes},
    window,
};
use crate::{
    display::{
        escape::printable,
        table::sparkline,
        units::{bytes, count, duration, mark_estimate, number},
    },
    model::{
        domain::domain_keys,
        frame,
        process::{any_has_gap, is_fork_before_exec},
        steps::{Reading, Steps},
        timeline::TimeSpan,
        timeline::resample,
        view::View,
    },
    transform::{
        group::Group,
        leaks::{Leaks, MIN_TRACED_NS, Shape, Suspect},
        selection::Selection,
    },
};

const CHART_WIDTH: usize = 24;
/// A suspect with less than this part of the first one's stake is only counted.
const LEAST_STAKE: f64 = 0.01;
const MAX_FRAMES: usize = 10;
const MAX_STEPS: usize = 3;

/// Writes the lines that keep growing, with the most at stake first, and then the lasting steps.
pub fn write_leaks(leaks: &Leaks, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let snapshot = leaks.snapshot;
    let mut layout = Layout::new(selection, snapshot);
    layout.max_frames = layout.max_frames.map(|_| MAX_FRAMES);
    let info = snapshot.info.clone().unwrap_or_default();
    writeln!(out, "{}", headline(&info))?;
    window::write(&info, &snapshot.processes, out)?;
    findings::write(&info, layout.paint, out)?;
    write_gaps("Gaps", &info, &snapshot.processes, &layout, out)?;
    write_notes(&snapshot.processes, out)?;
    if snapshot.processes.is_empty() {
        return writeln!(out, "\nNo process is followed.");
    }
    let brief: Vec<_> = snapshot.processes.iter().filter(|it| leaks.is_too_brief(it)).collect();
    if let listed @ 1.. = brief.iter().filter(|it| !is_fork_before_exec(it)).count() {
        let processes = count(listed as u64, "process", "processes");
        let least = duration(MIN_TRACED_NS);
        writeln!(
            out,
            "\nNot judged: {processes} traced for under {least}. `memtracectl report` shows what was not freed."
        )?;
    }
    if brief.len() == snapshot.processes.len() {
        return Ok(());
    }
    let shown = shown(&leaks.growing, selection, &layout);
    if leaks.growing.is_empty() {
        write_nothing_grows(snapshot, out)?;
    } else {
        let group = if layout.group == Group::Stack { Group::Own } else { layout.group };
        let entries = match leaks.growing.len() {
            all if leaks.growing.iter().all(|it| it.has_holder() && it.lines == 1) => group.count(all),
            all => count(all as u64, "cause", "causes"),
        };
        writeln!(out, "\n{} ({entries})", layout.paint.bold("Growing"))?;
        (1..).zip(shown).try_for_each(|(rank, it)| write_suspect(snapshot, rank, it, &layout, out))?;
    }
    if let rest @ [_, ..] = &leaks.growing[shown.len()..] {
        let grown = bytes(rest.iter().map(|it| it.trend.grown_bytes).fold(0, u64::saturating_add));
        writeln!(out, "\n… and {} more, with {grown} of growth in all, which --top shows", rest.len())?;
    }
    if !leaks.steps.is_empty() {
        writeln!(out, "\n{} (rose once, and stayed)", layout.paint.bold("Steps"))?;
        let steps = leaks.steps.iter().take(selection.top.unwrap_or(MAX_STEPS));
        (1..).zip(steps).try_for_each(|(rank, it)| write_suspect(snapshot, rank, it, &layout, out))?;
    }
    Ok(())
}

/// The first suspects: as many as `--top` says, or else those that matter beside the first.
fn shown<'a>(all: &'a [Suspect], selection: &Selection, layout: &Layout) -> &'a [Suspect] {
    let matter = all.partition_point(|it| selection.top.is_some() || it.stake >= all[0].stake * LEAST_STAKE);
    &all[..matter.min(layout.max_stacks)]
}

fn write_nothing_grows(snapshot: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    let mut titles = Vec::from_iter(domain_keys(&snapshot.processes).into_iter().map(|it| it.title()));
    let last = titles.pop().unwrap_or("any domain".into());
    let domains = if titles.is_empty() { last } else { format!("{} or {last}", titles.join(", ")) };
    let lacks_stacks = any_has_gap(&snapshot.processes, "filtered");
    let among = if lacks_stacks { ", among the stacks that were saved" } else { "" };
    let mut findings = snapshot.info.iter().flat_map(|it| &it.findings).flat_map(|it| &it.findings);
    let other = if findings.any(|it| it.kind == "python_objects") { " else" } else { "" };
    writeln!(out, "\nNothing{other} keeps growing in {}{among}.", printable(&domains))
}

/// Such as `+2.00 MiB a minute in heap, steadily for 30.0s`.
fn growth(suspect: &Suspect, layout: &Layout) -> String {
    let Suspect { usage, trend, estimated, .. } = suspect;
    let paint = layout.paint;
    let kind = if usage.kind.is_empty() { String::new() } else { format!(" ({})", usage.kind) };
    let place = printable(&format!("in {}{kind}", suspect.title())).into_owned();
    let rate =
        mark_estimate(*estimated, format!("+{} a minute", bytes(trend.bytes_per_minute.round() as u64)));
    let span = duration(trend.span.duration_ns());
    let doubling = if trend.doubles { ", doubling" } else { "," };
    match trend.shape {
        Shape::Steady if trend.doubles => format!("{} {place}, doubling for {span}", paint.bad(&rate)),
        Shape::Steady => format!("{} {place}, steadily for {span}", paint.bad(&rate)),
        Shape::Recent => format!("{} {place}{doubling} only for the last {span}", paint.warning(&rate)),
        Shape::Slowing if trend.doubles => {
            format!("{} {place}, doubling ever more rarely", paint.bold(&rate))
        }
        Shape::Slowing => format!("{} {place}, and slowing", paint.bold(&rate)),
        Shape::Idle => {
            format!("{} {place}{doubling} for {span}, until the process fell idle", paint.bold(&rate))
        }
        Shape::Step => {
            let size = mark_estimate(*estimated, format!("+{}", bytes(trend.grown_bytes)));
            format!("{} {place} at {}, held for {span}", paint.bold(&size), duration(trend.span.from_ns))
        }
    }
}

/// What there is to say about the stack that follows.
fn remarks(snapshot: &Snapshot, suspect: &Suspect, layout: &Layout) -> Vec<String> {
    let mut remarks = Vec::new();
    if !suspect.also_in.is_empty() {
        remarks.push(format!("It also shows in {}.", suspect.also_in.join(", ")));
    }
    if !suspect.has_holder() {
        remarks.push("These are an allocator's, and their holder is not known.".into());
    } else if let Some(call) = suspect.model_call {
        let call = &snapshot.frames[call as usize];
        let call = frame::location(call).unwrap_or_else(|| frame::function(call));
        remarks
            .push(format!("{} lines grow with the call of a model at {call}. The largest:", suspect.lines));
    } else if suspect.stacks() > 1 && layout.group == Group::Stack {
        remarks.push(format!("The largest of its {} stacks:", number(suspect.stacks() as u64)));
    }
    remarks
}

fn write_suspect(
    snapshot: &Snapshot,
    rank: u32,
    suspect: &Suspect,
    layout: &Layout,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Suspect { usage, traced, estimated, .. } = suspect;
    let domain = suspect.key();
    let processes = Vec::from_iter(suspect.processes.iter().map(|&it| &snapshot.processes[it as usize]));
    writeln!(out, "\n{rank}. {}, {}", growth(suspect, layout), list_processes(&processes))?;

    let chart = usage.timeline.as_ref().map(|it| sparkline(&resample(it, *traced, CHART_WIDTH)));
    let live = View::Live.of(usage.counters);
    // An earlier spike on the same line was not held.
    let since_growth = TimeSpan { from_ns: suspect.trend.span.from_ns, to_ns: traced.to_ns };
    let (_, most) = Steps::of([usage.timeline.as_ref()], Reading::AtMost).highest(since_growth);
    let was_freed_at_exit = live.bytes < most / 2 && processes.iter().all(|it| it.ended_ns.is_some());
    let size = if was_freed_at_exit {
        format!(
            "reached {}, and was held until the process began to exit",
            mark_estimate(*estimated, bytes(most))
        )
    } else {
        let age = usage.live_age_ns.map(|age| format!(", mean age {}", duration(age))).unwrap_or_default();
        format!(
            "{} live in {}{age}",
            mark_estimate(*estimated, bytes(live.bytes)),
            count_in(domain, live.count)
        )
    };
    writeln!(out, "   {}  {size}", layout.paint.dim(&chart.unwrap_or_default()))?;
    if let remarks @ [_, ..] = &remarks(snapshot, suspect, layout)[..] {
        writeln!(out, "   {}", printable(&remarks.join(" ")))?;
    }
    if suspect.has_holder() { write_stack(snapshot, usage.stack, layout, out) } else { Ok(()) }
}
