//! Which part of the trace a report is about, and how accurate its figures are.

use std::io::{self, Write};

use memtrace_proto::{Info, Process, resolution::Accuracy};

use crate::{
    display::{
        escape::printable,
        units::{bytes, precise_duration},
        when,
    },
    model::{domain::primary_domain, process::pid_label, view::View},
};

/// One or two sentences. `None` for a whole trace.
pub fn describe_window(info: &Info, processes: &[Process]) -> Option<String> {
    let window = info.window?;
    let time = |time: u64| {
        format!("{} ({})", precise_duration(time), when::describe(info.started_unix_ns.saturating_add(time)))
    };
    let mut text = match window.only_running {
        true => format!("At {}", time(window.to_ns())),
        false => format!("From {} to {}", time(window.from_ns()), precise_duration(window.to_ns())),
    };
    let name = primary_domain(processes.iter().flat_map(|it| &it.domains));
    let domains = processes.iter().flat_map(|process| process.domains.iter().map(move |it| (process, it)));
    let domains = domains.filter(|(_, it)| Some(&*it.name) == name);
    let distance =
        domains.clone().filter_map(|(_, it)| it.resolution).map(|it| it.time_ns).max().unwrap_or(0);
    text += &format!(", to within {}.", precise_duration(distance.max(1_000_000)));
    let largest = domains.max_by_key(|(_, it)| View::Peak.of(it.counters)).filter(|_| !window.only_running);
    if let Some((process, domain)) = largest {
        let name = printable(&domain.name);
        text += &format!(
            " The {name} of pid {} was highest at {}",
            printable(&pid_label(process)),
            precise_duration(domain.peak_ns)
        );
        if View::Peak.accuracy(domain.resolution) == Accuracy::AtLeast {
            let at_most = domain.resolution.unwrap_or_default().peak_at_most_bytes;
            text += &format!(", of the moments that were kept. It may have reached {}", bytes(at_most));
        }
        text += ".";
    }
    if info.folded_processes > 0 && info.folded_domains.is_empty() {
        text += " The ended processes that were not kept are left out.";
    }
    Some(text)
}

pub fn write(info: &Info, processes: &[Process], out: &mut dyn Write) -> io::Result<()> {
    let Some(text) = describe_window(info, processes) else { return Ok(()) };
    writeln!(out, "{text}")?;
    let resolutions =
        processes.iter().flat_map(|it| &it.domains).filter(|it| !it.estimated).map(|it| it.resolution);
    let mut accuracies = resolutions.flat_map(|it| View::ALL.map(|view| view.accuracy(it)));
    if accuracies.any(|it| it != Accuracy::Unspecified) {
        writeln!(out, "≤ marks an upper bound, ≥ a lower bound and ~ an estimate.")?;
    }
    Ok(())
}
