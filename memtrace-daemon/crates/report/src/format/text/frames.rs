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
    model::{frame, own::Rank},
    transform::selection::Selection,
};

/// The rows that show a whole stack, without colours. A frame's row has its function and, if that is known, its
/// location. A remark, such as why frames are missing, has one cell.
pub fn whole_stack_rows(snapshot: &Snapshot, stack: u32) -> Vec<Vec<String>> {
    let whole = Selection { whole_stacks: true, ..Selection::default() };
    // Nothing is left out, so no frame needs a rank.
    stack_rows(snapshot, stack, &Layout::new(&whole, &Snapshot::default()))
}

/// Which of a stack's frames, innermost first, are shown if there is room for `limit`: the one that allocated, the
/// user's innermost ones, what those called, and then the rest from the inside.
fn choose(ranks: &[Rank], limit: usize) -> Vec<bool> {
    let highest = ranks.iter().max().copied();
    let own = (0..ranks.len()).filter(|&at| Some(ranks[at]) == highest);
    let called = own.clone().next().and_then(|at| at.checked_sub(1));
    let wanted = [0].into_iter().chain(own.take(limit * 2 / 3)).chain(called).chain(1..ranks.len());
    let mut shown = vec![false; ranks.len()];
    wanted.filter(|&at| !std::mem::replace(&mut shown[at], true)).take(limit).for_each(drop);
    // The remark that stands for a single frame would take its row anyway.
    let lone = |run: &[bool]| vec![run[0] || run.len() == 1; run.len()];
    shown.chunk_by(|a, b| a == b).flat_map(lone).collect()
}

/// The same within the layout's limits. There is at least one row.
pub fn stack_rows(snapshot: &Snapshot, stack: u32, layout: &Layout) -> Vec<Vec<String>> {
    let stack = &snapshot.stacks[stack as usize];
    let name_width = if layout.max_frames.is_some() { 70 } else { 4000 };
    let remark = |text: &str| vec![layout.paint.dim(&format!("… {text}"))];
    // Recursion is shown once, with its depth.
    let runs: Vec<_> = stack.frames.chunk_by(|a, b| a == b).collect();
    let shown = match layout.max_frames.filter(|&limit| runs.len() > limit) {
        Some(limit) => choose(&Vec::from_iter(runs.iter().map(|run| layout.own.rank(run[0]))), limit),
        None => vec![true; runs.len()],
    };
    let row = |&(run, _): &(&[u32], bool)| {
        let frame = &snapshot.frames[run[0] as usize];
        let mut function = shorten(&printable(&frame::function(frame)), name_width);
        if frame.inlined {
            function += " (inlined)";
        }
        if run.len() > 1 {
            function += &format!(" ×{}", run.len());
        }
        let location = frame::location(frame).map(|at| layout.paint.location(&printable(&at)));
        [function].into_iter().chain(location).collect()
    };
    let mut rows = Vec::new();
    let runs = Vec::from_iter(runs.into_iter().zip(shown));
    let mut parts = runs.chunk_by(|a, b| a.1 == b.1).peekable();
    while let Some(part) = parts.next() {
        if part[0].1 {
            rows.extend(part.iter().map(row));
            continue;
        }
        let hidden = part.iter().map(|(run, _)| run.len() as u64).sum();
        let is_of_libraries = part.iter().all(|(run, _)| layout.own.rank(run[0]) < Rank::Program);
        let what = if is_of_libraries && parts.peek().is_some() { "library frame" } else { "more frame" };
        rows.push(remark(&count(hidden, what, &format!("{what}s"))));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::made_up::{add_stack, job, native, python};

    /// Each letter is a frame: `n` of a native library, `p` of a Python package, and `o` of the user's.
    fn shortened(letters: &str, limit: usize) -> String {
        let frame = |(at, letter)| match letter {
            'n' => native(&format!("n{at}"), "/usr/lib/libtorch.so"),
            'p' => python(&format!("p{at}"), "/venv/lib/python3.12/site-packages/torch/nn.py"),
            _ => python(&format!("o{at}"), "/job/train.py"),
        };
        let mut snapshot = job("python train.py", 1);
        let stack = add_stack(&mut snapshot, &Vec::from_iter(letters.chars().enumerate().map(frame)));
        let layout = Layout { max_frames: Some(limit), ..Layout::new(&Selection::default(), &snapshot) };
        Vec::from_iter(stack_rows(&snapshot, stack, &layout).into_iter().map(|row| row[0].clone())).join(", ")
    }

    #[test]
    fn a_short_stack_keeps_the_allocating_frame_and_the_users_innermost() {
        assert_eq!(
            shortened("nnnnnnppppoppoppoppo", 5),
            "n0, … 8 library frames, p9, o10, … 2 library frames, o13, … 2 library frames, o16, … 3 more frames"
        );
        assert_eq!(shortened("oooooooo", 5), "o0, o1, o2, o3, o4, … 3 more frames");
        assert_eq!(shortened("nnnnnnnnpo", 5), "n0, n1, n2, … 5 library frames, p8, o9");
    }

    #[test]
    fn with_no_code_of_the_users_it_keeps_the_innermost_python_lines() {
        assert_eq!(shortened("nnnnnnnppppp", 5), "n0, … 5 library frames, n6, p7, p8, p9, … 2 more frames");
    }

    #[test]
    fn a_single_frame_is_not_folded() {
        assert_eq!(shortened("nnpooo", 5), "n0, n1, p2, o3, o4, o5");
    }
}
