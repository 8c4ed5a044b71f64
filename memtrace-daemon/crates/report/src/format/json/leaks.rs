//! The stacks that keep growing.

use std::io::{self, Write};

use serde::Serialize;

use super::{
    escape::write_value,
    snapshot::Report,
    stacks::{ProcessRef, Stack, stack},
};
use crate::transform::{leaks::Leaks, selection::Selection};

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    report: Report<'a>,
    not_judged: Vec<ProcessRef<'a>>,
    leaks: Vec<Leak<'a>>,
}

#[derive(Serialize)]
struct Leak<'a> {
    domain: &'a str,
    device: Option<&'a str>,
    estimated: bool,
    trend: &'static str,
    bytes_per_minute: u64,
    from_ns: u64,
    to_ns: u64,
    processes: Vec<ProcessRef<'a>>,
    #[serde(flatten)]
    stack: Stack<'a>,
}

/// Writes the processes, and the stacks that keep growing in each domain, the likeliest leak first.
pub fn write_leaks(leaks: &Leaks, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let snapshot = leaks.snapshot;
    let info = snapshot.info.clone().unwrap_or_default();
    let suspects = leaks.domains.iter().flat_map(|(key, suspects)| {
        suspects.iter().take(selection.top.unwrap_or(usize::MAX)).map(|it| Leak {
            domain: key.name,
            device: key.device,
            estimated: it.estimated,
            trend: it.trend.shape.name(),
            bytes_per_minute: it.trend.bytes_per_minute.round() as u64,
            from_ns: it.trend.span.from_ns,
            to_ns: it.trend.span.to_ns,
            processes: it.processes.iter().map(|it| ProcessRef::new(it)).collect(),
            stack: stack(snapshot, &it.usage),
        })
    });
    let document = Document {
        report: Report::new(&info, &snapshot.processes),
        not_judged: snapshot
            .processes
            .iter()
            .filter(|it| leaks.is_too_brief(it))
            .map(ProcessRef::new)
            .collect(),
        leaks: suspects.collect(),
    };
    write_value(&document, out)
}
