//! `--frames`: hiding frames, such as the Python interpreter's own, and summing the stacks that then look the same.

use memtrace_proto::{Frame, Snapshot};

use super::compact::dedup_stacks;
use crate::model::frame::{base_name, is_python};

/// Which frames are shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Frames {
    /// Python's and those of extensions, without the interpreter's own and importlib's
    #[default]
    Merged,
    /// Only Python's, without importlib's
    Python,
    /// Only native ones, the interpreter's included
    Native,
    /// Every frame
    All,
}

fn is_start_up(frame: &Frame) -> bool {
    frame.function.as_deref() == Some("_start")
        || frame.module.as_deref().is_some_and(|module| base_name(module).starts_with("libc.so"))
}

/// What decides whether a frame is shown. Most frames are in many stacks, so it is worked out once.
#[derive(Clone, Copy)]
pub struct FrameClass {
    is_python: bool,
    is_internal: bool,
    is_start_up: bool,
}

impl FrameClass {
    pub fn of(frame: &Frame) -> Self {
        Self { is_python: is_python(frame), is_internal: frame.internal, is_start_up: is_start_up(frame) }
    }
}

/// Drops those of a stack's frames that are not shown.
pub fn keep_visible(frames: &mut Vec<u32>, classes: &[FrameClass], choice: Frames) {
    let class = |index: &u32| classes[*index as usize];
    let is_shown = |it: FrameClass| !it.is_internal && (it.is_python || choice == Frames::Merged);
    match choice {
        Frames::All => {}
        Frames::Native => frames.retain(|index| !class(index).is_python),
        Frames::Merged if !frames.iter().any(|index| class(index).is_python) => {}
        // The outermost frames are libc's start of a process or a thread, which say nothing about a Python program.
        _ => match frames.iter().map(class).rposition(|it| is_shown(it) && !it.is_start_up) {
            Some(outermost) => {
                frames.truncate(outermost + 1);
                frames.retain(|index| is_shown(class(index)));
            }
            // While the interpreter starts, its only Python frames are importlib's. Those are better than an empty stack.
            None => frames.retain(|index| class(index).is_python),
        },
    }
}

/// Keeps the frames of the `choice`. One Python line reaches malloc by many paths through the interpreter, and without
/// the interpreter's frames those become one stack.
pub fn fold(snapshot: &mut Snapshot, choice: Frames) {
    let classes = Vec::from_iter(snapshot.frames.iter().map(FrameClass::of));
    for stack in &mut snapshot.stacks {
        keep_visible(&mut stack.frames, &classes, choice);
        if choice == Frames::Python && stack.python_whole {
            // Only native frames were missing or doubtful, and none of those is shown.
            stack.truncation.clear();
            stack.by_frame_pointers = false;
        }
    }
    dedup_stacks(snapshot);
}

#[cfg(test)]
mod tests {
    use memtrace_proto::{Counters, Stack, Usage, frame::Kind};

    use super::*;

    const NAMES: [&str; 7] = ["numpy", "alloc", "eval", "train.py", "importlib", "libc", "realloc"];

    fn folded(choice: Frames) -> Vec<(String, u64)> {
        let frame = |name: &str| Frame {
            kind: if matches!(name, "train.py" | "importlib") { Kind::Python } else { Kind::Native }.into(),
            module: Some(format!("/lib/{name}.so")),
            internal: matches!(name, "alloc" | "realloc" | "eval" | "importlib"),
            ..Frame::default()
        };
        let stacks = [&[1, 0, 3, 2, 4, 2, 5][..], &[6, 0, 3, 2, 4, 2, 5], &[1, 4, 2, 5], &[1, 5]];
        let usage = |stack| Usage {
            stack,
            counters: Some(Counters { live_bytes: 1 << stack, ..Counters::default() }),
            ..Usage::default()
        };
        let mut snapshot = Snapshot {
            frames: NAMES.map(frame).into(),
            stacks: stacks.map(|frames| Stack { frames: frames.into(), ..Stack::default() }).into(),
            usages: (0..4).map(usage).collect(),
            ..Snapshot::default()
        };
        fold(&mut snapshot, choice);
        let names = |usage: &Usage| {
            snapshot.stacks[usage.stack as usize]
                .frames
                .iter()
                .map(|&at| NAMES[at as usize])
                .collect::<Vec<_>>()
                .join(" ")
        };
        snapshot.usages.iter().map(|usage| (names(usage), usage.counters.unwrap().live_bytes)).collect()
    }

    #[test]
    fn each_choice_shows_its_frames_and_keeps_the_total() {
        let owned = |rows: &[(&str, u64)]| {
            rows.iter().map(|&(names, bytes)| (names.to_owned(), bytes)).collect::<Vec<_>>()
        };
        assert_eq!(
            folded(Frames::Merged),
            owned(&[("numpy train.py", 3), ("importlib", 4), ("alloc libc", 8)])
        );
        assert_eq!(folded(Frames::Python), owned(&[("train.py", 3), ("importlib", 4), ("", 8)]));
        assert_eq!(folded(Frames::Native)[0], ("alloc numpy eval eval libc".into(), 1));
        assert_eq!(folded(Frames::All)[1], ("realloc numpy train.py eval importlib eval libc".into(), 2));
    }
}
