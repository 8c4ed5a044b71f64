//! Folded stacks: the input of flame graph tools.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use memtrace_proto::{Frame, Snapshot, frame::Kind};

use super::{View, frames, printable, select::domain_of};

/// The format has no way to escape its separator.
fn name(text: &str) -> String {
    printable(text).replace(';', ":")
}

/// What each frame of a snapshot is called.
pub struct Names<'a>(&'a Snapshot, Vec<String>);

impl<'a> Names<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let title = |frame: &Frame| match frames::location(frame).filter(|_| frame.kind() == Kind::Python) {
            Some(location) => format!("{} ({location})", frames::function(frame)),
            None => frames::function(frame),
        };
        // Tools would take a number at the end of a line for a figure.
        let close =
            |name: String| match name.rsplit(' ').next().is_some_and(|last| last.parse::<f64>().is_ok())
                && name.contains(' ')
            {
                true => format!("[{name}]"),
                false => name,
            };
        Self(snapshot, snapshot.frames.iter().map(|frame| close(name(&title(frame)))).collect())
    }

    /// A line without its figure.
    pub fn line(&self, root: &str, estimated: bool, stack: u32, kind: &str) -> String {
        let stack = &self.0.stacks[stack as usize];
        // A line that starts with # is a comment.
        let root = name(root.trim_start_matches(['#', ' '])) + if estimated { " [estimated]" } else { "" };
        let cut = (!stack.truncation.is_empty()).then_some("[truncated]");
        let inwards = cut.into_iter().chain(stack.frames.iter().rev().map(|&frame| &*self.1[frame as usize]));
        let line = inwards.fold(root, |line, name| line + ";" + name);
        if kind.is_empty() { line } else { format!("{line};[{}]", name(kind)) }
    }
}

pub fn write(snapshot: &Snapshot, view: View, out: &mut dyn Write) -> io::Result<()> {
    let names = Names::new(snapshot);
    let mut lines = BTreeMap::<String, u64>::new();
    for usage in &snapshot.usages {
        let (bytes @ 1.., _) = view.of(usage.counters) else { continue };
        let process = &snapshot.processes[usage.process as usize];
        let root = format!("{} ({})", frames::program(process), frames::pid(process));
        let line = names.line(&root, domain_of(snapshot, usage).estimated, usage.stack, &usage.kind);
        let total = lines.entry(line).or_default();
        *total = total.saturating_add(bytes);
    }
    lines.iter().try_for_each(|(line, bytes)| writeln!(out, "{line} {bytes}"))
}
