//! The table of processes, as a tree.

use std::io::{self, Write};

use hashbrown::HashSet;
use memtrace_proto::{Counters, Domain, Process, Resolution, Snapshot};

use super::{layout::Layout, tree::process_tree};
use crate::{
    display::{
        escape::printable,
        table::{self, shorten},
        units::{bytes, count, number},
    },
    model::{
        domain::primary_domain,
        noise::{describe_minor, is_marked, minor_processes},
        process::{command_line, is_fork_before_exec, peak_rss, pid_label, rss, size, state_label},
        sum::{add_counters, add_resolutions},
        view::View,
    },
};

/// The cells LIVE, PEAK, ALLOCATED and CALLS for the domain of this name, summed over its devices.
fn figures(domains: &[Domain], name: Option<&str>) -> [String; 4] {
    let mut sum = None::<Counters>;
    let mut estimated = false;
    let mut resolution = Resolution::default();
    for domain in domains.iter().filter(|it| Some(&*it.name) == name) {
        add_counters(sum.get_or_insert_default(), domain.counters);
        estimated |= domain.estimated;
        resolution = add_resolutions(resolution, domain.resolution.unwrap_or_default());
    }
    sum.map_or(["-"; 4].map(Into::into), |it| {
        [
            (View::Live, bytes(it.live_bytes)),
            (View::Peak, bytes(it.peak_bytes)),
            (View::Allocated, bytes(it.allocated_bytes)),
            (View::Allocated, number(it.allocated_count)),
        ]
        .map(|(view, figure)| view.mark(estimated, Some(resolution), figure))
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
    let is_listed = |process: &Process| all.len() == 1 || !is_fork_before_exec(process);
    let is_minor = if layout.folds_minor { minor_processes(all) } else { vec![false; all.len()] };
    let minor = all.iter().zip(is_minor).filter(|&(process, is_minor)| is_minor && is_listed(process));
    let minor = Vec::from_iter(minor.map(|(process, _)| process));
    let minor_ids = HashSet::<_>::from_iter(minor.iter().map(|it| it.id));
    let eligible = |process: &Process| is_listed(process) && !minor_ids.contains(&process.id);
    let shown = process_tree(all, layout.max_processes, |process| size(process, layout.view), eligible);

    let calls = if primary == Some("resident") { "PAGES" } else { "CALLS" };
    let (rss_title, rss): (_, fn(&Process) -> _) =
        if layout.view == View::Peak { ("PEAK RSS", peak_rss) } else { ("RSS", rss) };
    let mut rows =
        vec![paint.header(&["PID", "STATE", rss_title, "LIVE", "PEAK", "ALLOCATED", calls, "PROCESS"])];
    for row in &shown {
        let process = &all[row.index];
        let name = shorten(&printable(&command_line(process)), 70);
        let mark = if is_marked(process) { paint.warning(" !") } else { String::new() };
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
    if !minor.is_empty() {
        writeln!(out, "{}", paint.dim(&format!("… and {}", printable(&describe_minor(&minor)))))?;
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
