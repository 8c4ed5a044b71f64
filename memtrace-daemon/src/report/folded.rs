//! Folded stacks: the input of flame graph tools.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use memtrace_proto::{Frame, Snapshot, frame::Kind};

use super::{View, frames, printable};

/// The format has no way to escape its separator.
fn name(text: &str) -> String {
    printable(text).replace(';', ":")
}

pub fn write(snapshot: &Snapshot, view: View, out: &mut dyn Write) -> io::Result<()> {
    let title = |frame: &Frame| match frames::location(frame).filter(|_| frame.kind() == Kind::Python) {
        Some(location) => format!("{} ({location})", frames::function(frame)),
        None => frames::function(frame),
    };
    let names: Vec<_> = snapshot.frames.iter().map(|frame| name(&title(frame))).collect();
    let mut lines = BTreeMap::<String, u64>::new();
    for usage in &snapshot.usages {
        let (bytes @ 1.., _) = view.of(usage.counters) else { continue };
        let (process, stack) =
            (&snapshot.processes[usage.process as usize], &snapshot.stacks[usage.stack as usize]);
        let root = format!("{} ({})", name(frames::program(process)), process.pid);
        let cut = (!stack.truncation.is_empty()).then_some("[truncated]");
        let inwards = cut.into_iter().chain(stack.frames.iter().rev().map(|&frame| &*names[frame as usize]));
        let total = lines.entry(inwards.fold(root, |line, name| line + ";" + name)).or_default();
        *total = total.saturating_add(bytes);
    }
    lines.iter().try_for_each(|(line, bytes)| writeln!(out, "{line} {bytes}"))
}
