//! Naming and describing processes. The names are untrusted text.

use std::collections::BTreeSet;

use hashbrown::HashMap;
use memtrace_proto::{Info, Process, Snapshot, process::State};

pub use super::gap::is_marked;
use super::{frame::base_name, timeline::TimeSpan, view::View};

/// The process's label or, if it has none, the name of its program.
pub fn program(process: &Process) -> &str {
    match process.command.first() {
        _ if !process.label.is_empty() => &process.label,
        // A server that was running before the attach may have replaced its arguments with a title, as in
        // "nginx: worker process". That is not a path.
        Some(first) if first.contains(": ") => first,
        Some(first) => base_name(first),
        None => "?",
    }
}

/// The process's label or, if it has none, the name of its program and the arguments.
pub fn command_line(process: &Process) -> String {
    let arguments = process.command.iter().skip(1).filter(|_| process.label.is_empty());
    arguments.fold(program(process).to_owned(), |line, argument| line + " " + argument)
}

/// The pid as reports show it: `12`, `host:12` in merged snapshots, and `12 ×4` for the sum of four workers.
pub fn pid_label(process: &Process) -> String {
    let pid = if process.host.is_empty() {
        process.pid.to_string()
    } else {
        format!("{}:{}", process.host, process.pid)
    };
    if process.copies > 0 { format!("{pid} ×{}", process.copies) } else { pid }
}

/// Such as `pid 10, 11` or `pid 1, 2, 3, 4, 5 and 2 more`.
pub(crate) fn pid_list(processes: &[&Process]) -> String {
    const MAX_PIDS: usize = 5;
    let mut processes = processes.to_vec();
    processes.sort_by_key(|it| (&it.host, it.pid));
    processes.dedup_by_key(|it| (it.host.clone(), it.pid));
    let listed = processes.iter().take(MAX_PIDS).map(|it| pid_label(it)).collect::<Vec<_>>().join(", ");
    match processes.len().saturating_sub(MAX_PIDS) {
        0 => format!("pid {listed}"),
        more => format!("pid {listed} and {more} more"),
    }
}

/// The machine that it ran on. A process has a `host` of its own only in a merged snapshot.
pub(crate) fn host<'a>(snapshot: &'a Snapshot, process: &'a Process) -> &'a str {
    snapshot.info.as_ref().filter(|_| process.host.is_empty()).map_or(&process.host, |info| &info.host)
}

/// Its state for programs, as the JSON report and the HTML page have it.
pub(crate) fn state_name(process: &Process) -> &'static str {
    match process.state() {
        State::Running | State::Unspecified => "running",
        State::Exited => "exited",
        State::Execed => "execed",
        State::Unfollowed => "unfollowed",
    }
}

/// Its state for people, such as `running`, `exited 3` or `OOM-killed`.
pub fn state_label(process: &Process) -> String {
    match (process.state(), process.exit_code, process.exit_signal) {
        _ if process.oom_killed => "OOM-killed".into(),
        (State::Exited, Some(code), _) => format!("exited {code}"),
        (State::Exited, _, Some(signal)) => format!("signal {signal}"),
        (State::Exited, ..) => "exited".into(),
        (State::Execed, ..) => "exec'd".into(),
        (State::Unfollowed, ..) => "unfollowed".into(),
        (State::Running | State::Unspecified, ..) => "running".into(),
    }
}

/// Its resident set in bytes: now, or when it was last seen.
pub fn rss(process: &Process) -> Option<u64> {
    process.footprint.map(|it| it.rss_bytes).or_else(|| process.rss.as_ref()?.end_bytes.last().copied())
}

/// The most that has been resident, in bytes. For a sum of workers, the most at one time.
pub fn peak_rss(process: &Process) -> Option<u64> {
    let of_timeline = || process.rss.as_ref()?.max_bytes.iter().max().copied();
    process.peak_rss_bytes.or_else(of_timeline).max(rss(process))
}

/// Whether its program has ended, by an exit or by an exec.
pub(crate) fn has_exited(process: &Process) -> bool {
    matches!(process.state(), State::Exited | State::Execed)
}

/// The bytes of its largest domain. `mapped` is mostly unused address space, so it counts only if it is alone.
pub(crate) fn size(process: &Process, view: View) -> u64 {
    let counted = process.domains.iter().filter(|it| it.name != "mapped" || process.domains.len() == 1);
    counted.map(|it| view.of(it.counters).bytes).max().unwrap_or(0)
}

/// Whether the entry covers only the moment between a fork and an exec. Lists of processes hide such entries.
pub fn is_fork_before_exec(process: &Process) -> bool {
    let is_small = size(process, View::Peak) < 1 << 20;
    process.state() == State::Execed && process.parent_id != 0 && is_small && !is_marked(process)
}

/// The time for which it was traced, within the window if there is one.
pub fn traced_span(snapshot: &Snapshot, process: &Process) -> TimeSpan {
    let end = process.ended_ns.or(snapshot.info.as_ref().map(|info| info.taken_ns)).unwrap_or(0);
    let window = snapshot.info.as_ref().and_then(|info| info.window).unwrap_or_default();
    let from_ns = process.started_ns.max(window.from_ns());
    TimeSpan { from_ns, to_ns: end.max(from_ns) }
}

/// For each process, the index of its parent if that is in the list.
pub(crate) fn parent_indexes(processes: &[Process]) -> Vec<Option<usize>> {
    // A snapshot lists parents before their children. Looking only backwards keeps a damaged file from making a cycle.
    let mut index_of = HashMap::new();
    let mut parents = Vec::new();
    for (index, process) in processes.iter().enumerate() {
        parents.push(index_of.get(&process.parent_id).copied());
        index_of.insert(process.id, index);
    }
    parents
}

/// Whether any of the processes has a gap of this kind.
pub(crate) fn any_has_gap(processes: &[Process], kind: &str) -> bool {
    processes.iter().flat_map(|it| &it.gaps).any(|gap| gap.kind == kind)
}

/// Each kind of gap that the processes or the snapshots' headers have, once and in alphabetical order.
pub fn gap_kinds<'a>(infos: &'a [Info], processes: &'a [Process]) -> Vec<&'a str> {
    let gaps = processes.iter().flat_map(|it| &it.gaps).chain(infos.iter().flat_map(|it| &it.folded_gaps));
    let lost = infos.iter().any(|info| info.lost_events > 0).then_some("lost_events");
    Vec::from_iter(gaps.map(|gap| &*gap.kind).chain(lost).collect::<BTreeSet<_>>())
}

/// Its Kubernetes pod as `NAMESPACE/NAME`, or else nothing.
pub fn pod(process: &Process) -> String {
    if process.pod.is_empty() { String::new() } else { format!("{}/{}", process.namespace, process.pod) }
}

/// Whether it is in the pod `[NAMESPACE/]NAME`. kubectl also writes `pod/NAME`.
pub fn is_in_pod(process: &Process, asked: &str) -> bool {
    let (namespace, name) = asked.split_once('/').unwrap_or((&process.namespace, asked));
    !name.is_empty() && name == process.pod && (namespace == process.namespace || namespace == "pod")
}
