//! Choosing which frames a report shows, and joining the stacks that then look the same.

use hashbrown::HashMap;
use memtrace_proto::{Counters, Frame, Snapshot, Stack, Usage, frame::Kind};

use super::frames::base_name;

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

fn is_python(frame: &Frame) -> bool {
    frame.kind() == Kind::Python
}

fn is_start_up(frame: &Frame) -> bool {
    frame.function.as_deref() == Some("_start")
        || frame.module.as_deref().is_some_and(|module| base_name(module).starts_with("libc.so"))
}

fn visible(stack: &Stack, all: &[Frame], choice: Frames) -> Vec<u32> {
    let keep = |wanted: &dyn Fn(&Frame) -> bool| -> Vec<u32> {
        stack.frames.iter().copied().filter(|&index| wanted(&all[index as usize])).collect()
    };
    let python = || keep(&is_python);
    let mut shown = match choice {
        Frames::All => return keep(&|_| true),
        Frames::Native => return keep(&|frame| !is_python(frame)),
        Frames::Merged if python().is_empty() => return keep(&|_| true),
        Frames::Merged => keep(&|frame| !frame.internal),
        Frames::Python => keep(&|frame| is_python(frame) && !frame.internal),
    };
    // What starts a process or a thread says nothing about a Python program.
    while shown.pop_if(|&mut index| is_start_up(&all[index as usize])).is_some() {}
    // The interpreter's own start-up is all importlib.
    if shown.is_empty() { python() } else { shown }
}

pub fn add(sum: &mut Counters, more: Counters) {
    for (sum, more) in [
        (&mut sum.live_bytes, more.live_bytes),
        (&mut sum.live_count, more.live_count),
        (&mut sum.peak_bytes, more.peak_bytes),
        (&mut sum.peak_count, more.peak_count),
        (&mut sum.allocated_bytes, more.allocated_bytes),
        (&mut sum.allocated_count, more.allocated_count),
        (&mut sum.temporary_bytes, more.temporary_bytes),
        (&mut sum.temporary_count, more.temporary_count),
        (&mut sum.failed_count, more.failed_count),
    ] {
        *sum = sum.saturating_add(more);
    }
}

/// One Python line reaches malloc by many paths through the interpreter, which must count as one. Usages that are
/// joined lose their timelines.
pub fn fold(snapshot: &mut Snapshot, choice: Frames) {
    let mut first_with = HashMap::new();
    let mut stand_ins = Vec::new();
    for (index, stack) in snapshot.stacks.iter_mut().enumerate() {
        stack.frames = visible(stack, &snapshot.frames, choice);
        if choice == Frames::Python && stack.python_whole {
            stack.truncation.clear();
        }
        stand_ins.push(*first_with.entry((&stack.frames, &stack.truncation)).or_insert(index as u32));
    }
    let (mut joined, mut place_of) = (Vec::<Usage>::new(), HashMap::new());
    for mut usage in snapshot.usages.drain(..) {
        usage.stack = stand_ins[usage.stack as usize];
        let place = *place_of.entry((usage.process, usage.domain, usage.stack)).or_insert(joined.len());
        match joined.get_mut(place) {
            Some(first) => {
                add(first.counters.get_or_insert_default(), usage.counters.unwrap_or_default());
                first.timeline = None;
            }
            None => joined.push(usage),
        }
    }
    snapshot.usages = joined;
}

#[cfg(test)]
mod tests {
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
