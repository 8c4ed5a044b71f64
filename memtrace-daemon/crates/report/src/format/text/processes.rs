//! The table of processes, as a tree.

use std::io::{self, Write};

use memtrace_proto::{Counters, Domain, Process, Snapshot};

use super::{layout::Layout, tree::process_tree};
use crate::{
    display::{
        escape::printable,
        table::{self, shorten},
        units::{bytes, count, mark_estimate, number},
    },
    model::{
        domain::primary_domain,
        process::{command_line, is_fork_before_exec, pid_label, rss, size, state_label},
        sum::add_counters,
    },
};

/// The cells LIVE, PEAK, ALLOCATED and CALLS for the domain of this name, summed over its devices.
fn figures(domains: &[Domain], name: Option<&str>) -> [String; 4] {
    let mut sum = None::<Counters>;
    let mut estimated = false;
    for domain in domains.iter().filter(|it| Some(&*it.name) == name) {
        add_counters(sum.get_or_insert_default(), domain.counters);
        estimated |= domain.estimated;
    }
    sum.map_or(["-"; 4].map(Into::into), |it| {
        [bytes(it.live_bytes), bytes(it.peak_bytes), bytes(it.allocated_bytes), number(it.allocated_count)]
            .map(|figure| mark_estimate(estimated, figure))
    })
}

/// Returns the processes that it has shown.
pub fn write<'a>(
    snapshot: &'a Snapshot,
    layout: &Layout,
    out: &mut dyn Write,
) -> io::Result<Vec<&'a Process>> {
    let all = &snapshot.processes;
    let info = snapshot.info.clone().unwrap_or_default();
    let paint = layout.paint;
    if all.is_empty() && info.folded_processes == 0 {
        writeln!(out, "No process is followed. Start with `memtracectl follow PID`.")?;
        return Ok(Vec::new());
    }
    let domains = || all.iter().flat_map(|it| &it.domains).chain(&info.folded_domains);
    let primary = primary_domain(domains());
    if let Some(name) = primary.filter(|name| *name != "heap") {
        let on_devices = domains().any(|it| it.name == name && it.device.is_some());
        let remark = if on_devices { ", summed over devices, whose peaks need not coincide" } else { "" };
        writeln!(out, "{}", paint.bold(&format!("Processes ({}{remark})", printable(name))))?;
    }
    let eligible = |process: &Process| all.len() == 1 || !is_fork_before_exec(process);
    let shown = process_tree(all, layout.max_processes, |process| size(process, layout.view), eligible);

    let calls = if primary == Some("resident") { "PAGES" } else { "CALLS" };
    let mut rows =
        vec![paint.header(&["PID", "STATE", "RSS", "LIVE", "PEAK", "ALLOCATED", calls, "PROCESS"])];
    for row in &shown {
        let process = &all[row.index];
        let name = shorten(&printable(&command_line(process)), 70);
        let mark = if process.gaps.is_empty() { String::new() } else { paint.warning(" !") };
        let state = if process.oom_killed { paint.bad(&state_label(process)) } else { state_label(process) };
        let first =
            [printable(&pid_label(process)).into_owned(), state, rss(process).map_or("-".into(), bytes)];
        let name = format!("{}{name}{mark}", paint.dim(&row.branches));
        rows.push(first.into_iter().chain(figures(&process.domains, primary)).chain([name]).collect());
    }
    if info.folded_processes > 0 {
        let name = format!(
            "{} not kept (see --keep-exited)",
            count(info.folded_processes, "small process", "small processes")
        );
        let figures = figures(&info.folded_domains, primary);
        rows.push(["", "exited", "-"].map(String::from).into_iter().chain(figures).chain([name]).collect());
    }
    table::write(out, 0, "><>>>>><", &rows)?;
    if let hidden @ 1.. = all.iter().filter(|process| eligible(process)).count() - shown.len() {
        writeln!(out, "… and {}", count(hidden as u64, "smaller process", "smaller processes"))?;
    }
    if all.iter().any(|process| process.copies > 0) {
        writeln!(
            out,
            "{}",
            paint.dim("×N marks the sum of N workers. Their RSS counts a page that they share N times.")
        )?;
    }
    Ok(shown.iter().map(|row| &all[row.index]).collect())
}
