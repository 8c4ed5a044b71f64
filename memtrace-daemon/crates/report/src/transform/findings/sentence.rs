//! The phrases that findings share. They have untrusted names, which each format makes safe.

use memtrace_proto::{Frame, Process, Snapshot};

use super::holders::Holder;
use crate::{
    display::{table::shorten, units::duration},
    model::{
        frame,
        noise::is_marked,
        process::{command_line, pid_list, size, traced_span},
        symbol::{without_return_type, without_tier},
        view::View,
    },
    transform::{digest::Digest, leaks::MIN_GROWTH_NS},
};

/// Such as `pid 10, 11 (python3 train.py)`.
pub fn who(snapshot: &Snapshot, processes: &[u32]) -> String {
    let processes = Vec::from_iter(processes.iter().map(|&it| &snapshot.processes[it as usize]));
    let name = processes.first().map(|it| command_line(it)).unwrap_or_default();
    format!("{} ({})", pid_list(&processes), shorten(&name, 40))
}

/// A stack's own line, such as `remember (server.py:5)`.
pub fn own_line(digest: &Digest, stack: u32) -> String {
    let Some(line) = digest.own.line(&digest.snapshot.stacks[stack as usize].frames) else {
        return "code with no stack".into();
    };
    name(&digest.snapshot.frames[line as usize])
}

/// The same with its caller, as in `hold (etl.py:4) under enrich (etl.py:7)`.
pub fn line_and_caller(digest: &Digest, holder: Holder) -> String {
    let line = own_line(digest, holder.stack);
    match holder.caller.map(|it| &digest.snapshot.frames[it as usize]) {
        // That a script or `main` has called it is no news.
        Some(caller) if caller.function.as_deref().is_some_and(|it| !is_entry(it)) => {
            format!("{line} under {}", name(caller))
        }
        _ => line,
    }
}

fn is_entry(function: &str) -> bool {
    matches!(function, "<module>" | "main") || function.ends_with("::main")
}

/// Such as `remember (server.py:5)`.
pub fn name(line: &Frame) -> String {
    let function = frame::function(line);
    if let Some((function, script)) = without_tier(&function).and_then(|name| name.rsplit_once(' ')) {
        return format!("{} ({})", shorten(function, 60), shorten(frame::base_name(script), 60));
    }
    let function = without_return_type(&function);
    let parameters = function.find('(').filter(|&at| at > 0 && !function[..at].ends_with([':', '.']));
    let function = shorten(&function[..parameters.unwrap_or(function.len())], 60);
    match frame::location(line) {
        Some(location) => format!("{function} ({})", shorten(&location, 60)),
        None => function,
    }
}

/// What a report says in place of findings. It claims no more than the trace could show.
pub fn all_clear(snapshot: &Snapshot) -> String {
    let Some(largest): Option<&Process> = snapshot.processes.iter().max_by_key(|it| size(it, View::Peak))
    else {
        return "Nothing stands out: no process is traced.".into();
    };
    let traced = traced_span(snapshot, largest).duration_ns();
    let mut text = if traced < MIN_GROWTH_NS {
        format!("Nothing stands out, but {} is too short a trace to show a leak.", duration(traced))
    } else {
        format!("Nothing stands out in {} of tracing.", duration(traced))
    };
    if is_marked(largest) {
        text += " The gaps say what the trace has missed.";
    }
    text
}
