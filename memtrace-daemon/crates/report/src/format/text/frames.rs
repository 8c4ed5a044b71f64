//! A stack's frames, one to a line.

use std::io::{self, Write};

use memtrace_proto::Snapshot;

use super::layout::Layout;
use crate::{
    display::{
        escape::printable,
        table::{self, shorten},
        units::count,
    },
    model::frame::{self, is_python},
    transform::selection::Selection,
};

/// The rows that show a whole stack, without colours. A frame's row has its function and, if that is known, its
/// location. A remark, such as why frames are missing, has one cell.
pub fn whole_stack_rows(snapshot: &Snapshot, stack: u32) -> Vec<Vec<String>> {
    stack_rows(snapshot, stack, &Layout { max_frames: None, ..Layout::new(&Selection::default()) })
}

/// The same within the layout's limits. There is at least one row.
pub fn stack_rows(snapshot: &Snapshot, stack: u32, layout: &Layout) -> Vec<Vec<String>> {
    let stack = &snapshot.stacks[stack as usize];
    let limit = layout.max_frames.unwrap_or(usize::MAX);
    let name_width = if layout.max_frames.is_some() { 70 } else { 4000 };
    let remark = |text: &str| vec![layout.paint.dim(&format!("… {text}"))];
    // Recursion is shown once, with its depth.
    let runs: Vec<_> = stack.frames.chunk_by(|a, b| a == b).collect();
    let mut rows = Vec::new();
    // A library can have dozens of native frames inside the innermost Python line. Skip all but the last of them, so
    // that the limit does not hide that line.
    let python = runs.iter().position(|run| is_python(&snapshot.frames[run[0] as usize]));
    let skipped = python.filter(|&at| at > limit / 2).map_or(0, |at| at - 1);
    if skipped > 0 {
        rows.push(remark(&count(skipped as u64, "native frame", "native frames")));
    }
    let runs = &runs[skipped..];
    for run in runs.iter().take(limit) {
        let frame = &snapshot.frames[run[0] as usize];
        let mut function = shorten(&printable(&frame::function(frame)), name_width);
        if frame.inlined {
            function += " (inlined)";
        }
        if run.len() > 1 {
            function += &format!(" ×{}", run.len());
        }
        let location = frame::location(frame).map(|at| layout.paint.location(&printable(&at)));
        rows.push([function].into_iter().chain(location).collect());
    }
    if let hidden @ 1.. = runs.iter().skip(limit).map(|run| run.len() as u64).sum() {
        rows.push(remark(&count(hidden, "more frame", "more frames")));
    }
    if runs.is_empty() && stack.truncation.is_empty() {
        rows.push(vec!["(no frames of this kind)".into()]);
    }
    if !stack.truncation.is_empty() {
        rows.push(remark(&format!("incomplete: {}", printable(&stack.truncation))));
    }
    if stack.by_frame_pointers {
        rows.push(remark("partly by frame pointers, which can skip a caller"));
    }
    rows
}

pub fn write_stack(snapshot: &Snapshot, stack: u32, layout: &Layout, out: &mut dyn Write) -> io::Result<()> {
    table::write(out, 5, "<<", &stack_rows(snapshot, stack, layout))
}
