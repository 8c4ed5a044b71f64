//! Parts of lines that several reports share. They are safe to print.

use std::time::{Duration, UNIX_EPOCH};

use memtrace_proto::{Info, Process};

use crate::{
    display::{
        escape::printable,
        table::shorten,
        units::{count, duration},
    },
    model::{
        domain::DomainKey,
        process::{command_line, pid_list, program},
    },
};

/// Where and when a snapshot was taken.
pub fn headline(info: &Info) -> String {
    let taken = UNIX_EPOCH + Duration::from_nanos(info.started_unix_ns.saturating_add(info.taken_ns));
    let host = shorten(&printable(&info.host), 60);
    let taken = humantime::format_rfc3339_seconds(taken);
    format!("{host}, {taken}, after {} of tracing", duration(info.taken_ns))
}

/// So many of what the domain counts, such as `3 blocks` or `1 page`.
pub fn count_in(domain: DomainKey, number: u64) -> String {
    count(number, domain.unit(), &format!("{}s", domain.unit()))
}

/// A usage's kind as it follows a size, with a space before it. Empty if the usage has none.
pub fn kind_suffix(kind: &str) -> String {
    if kind.is_empty() { String::new() } else { format!(" {}", printable(kind)) }
}

/// Such as `pid 10, 11` or `pid 1, 2, 3, 4, 5 and 2 more`.
pub fn list_pids(processes: &[&Process]) -> String {
    printable(&pid_list(processes)).into_owned()
}

/// The processes' pids and the first one's command line, such as `pid 10, 11 (server --port 80)`.
pub fn list_processes(processes: &[&Process]) -> String {
    list_named(processes, command_line)
}

/// The same with no arguments, such as `pid 10, 11 (server)`.
pub fn list_programs(processes: &[&Process]) -> String {
    list_named(processes, |process| program(process).into())
}

fn list_named(processes: &[&Process], name_of: fn(&Process) -> String) -> String {
    let name = processes.first().map(|it| name_of(it)).unwrap_or_default();
    let others = if processes.iter().any(|it| name_of(it) != name) { ", …" } else { "" };
    format!("{} ({}{others})", list_pids(processes), shorten(&printable(&name), 50))
}
