//! Folded stacks: the input of flame graph tools.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use memtrace_proto::{Frame, Snapshot};

use crate::{
    display::escape::printable,
    model::{
        domain::domain_of,
        frame,
        process::{pid_label, program},
        view::View,
    },
    transform::diff::Diff,
};

/// The format has no way to escape its separator, so that becomes a colon.
fn escape(text: &str) -> String {
    printable(text).replace(';', ":")
}

fn frame_name(frame: &Frame) -> String {
    let name = escape(&match frame::location(frame).filter(|_| frame::is_python(frame)) {
        Some(location) => format!("{} ({location})", frame::function(frame)),
        None => frame::function(frame),
    });
    // Tools would take a number at the end of a stack for the first of two figures.
    let ends_in_number = name.rsplit_once(' ').is_some_and(|(_, last)| last.parse::<f64>().is_ok());
    if ends_in_number { format!("[{name}]") } else { name }
}

/// The outermost frame of a line, which names a process or a domain.
fn root(name: &str, estimated: bool) -> String {
    // A line that starts with # is a comment.
    escape(name.trim_start_matches(['#', ' '])) + if estimated { " [estimated]" } else { "" }
}

/// Spells out a snapshot's stacks, and names each frame only once.
struct StackNames<'a> {
    snapshot: &'a Snapshot,
    frame_names: Vec<String>,
}

impl<'a> StackNames<'a> {
    fn new(snapshot: &'a Snapshot) -> Self {
        Self { snapshot, frame_names: snapshot.frames.iter().map(frame_name).collect() }
    }

    /// A line without its figure.
    fn line(&self, root: String, stack: u32, kind: &str) -> String {
        let stack = &self.snapshot.stacks[stack as usize];
        let truncated = (!stack.truncation.is_empty()).then_some("[truncated]");
        let outermost_first = stack.frames.iter().rev().map(|&frame| &*self.frame_names[frame as usize]);
        let line = truncated.into_iter().chain(outermost_first).fold(root, |line, name| line + ";" + name);
        if kind.is_empty() { line } else { format!("{line};[{}]", escape(kind)) }
    }
}

pub fn write(snapshot: &Snapshot, view: View, out: &mut dyn Write) -> io::Result<()> {
    let names = StackNames::new(snapshot);
    let mut lines = BTreeMap::<String, u64>::new();
    for usage in &snapshot.usages {
        let bytes @ 1.. = view.of(usage.counters).bytes else { continue };
        let process = &snapshot.processes[usage.process as usize];
        let name = format!("{} ({})", program(process), pid_label(process));
        let line = names.line(root(&name, domain_of(snapshot, usage).estimated), usage.stack, &usage.kind);
        let total = lines.entry(line).or_default();
        *total = total.saturating_add(bytes);
    }
    lines.iter().try_for_each(|(line, bytes)| writeln!(out, "{line} {bytes}"))
}

/// Each line ends with two figures, as a differential flame graph needs: before and after.
pub fn write_diff(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    let names = StackNames::new(&diff.snapshot);
    let mut lines = BTreeMap::<String, [u64; 2]>::new();
    for domain in &diff.domains {
        for change in &domain.changes {
            let before = diff.view.of(change.figures.before).bytes;
            let after = diff.view.of(change.figures.after).bytes;
            if before > 0 || after > 0 {
                let line = names.line(root(&domain.name, domain.estimated), change.stack, &change.kind);
                let [total_before, total_after] = lines.entry(line).or_default();
                *total_before = total_before.saturating_add(before);
                *total_after = total_after.saturating_add(after);
            }
        }
    }
    lines.iter().try_for_each(|(line, [before, after])| writeln!(out, "{line} {before} {after}"))
}
