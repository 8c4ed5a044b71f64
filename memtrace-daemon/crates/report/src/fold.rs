//! Choosing which frames a report shows, and joining the stacks that then look the same.

use hashbrown::HashMap;
use memtrace_proto::{Counters, Frame, Snapshot, Stack, Usage, frame::Kind};

use super::{frames::base_name, timeline};

/// Twice as many as the daemon keeps for a stack.
const POINTS: usize = 64;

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

/// One Python line reaches malloc by many paths through the interpreter, which must count as one.
pub fn fold(snapshot: &mut Snapshot, choice: Frames) {
    for stack in &mut snapshot.stacks {
        stack.frames = visible(stack, &snapshot.frames, choice);
        if choice == Frames::Python && stack.python_whole {
            (stack.truncation, stack.by_frame_pointers) = (String::new(), false);
        }
    }
    join_stacks(snapshot);
}

/// Lets the last of the frames with one `identity` stand for all.
pub fn share_frames(snapshot: &mut Snapshot, identity: impl Fn(&Frame) -> Frame) {
    let mut last_with = HashMap::new();
    let backwards = snapshot.frames.iter().enumerate().rev();
    let mut stand_ins: Vec<_> =
        backwards.map(|(index, frame)| *last_with.entry(identity(frame)).or_insert(index as u32)).collect();
    stand_ins.reverse();
    snapshot.stacks.iter_mut().flat_map(|it| &mut it.frames).for_each(|it| *it = stand_ins[*it as usize]);
    join_stacks(snapshot);
}

fn join_stacks(snapshot: &mut Snapshot) {
    let mut first_with = HashMap::new();
    let stand_ins: Vec<_> = (snapshot.stacks.iter().enumerate())
        .map(|(index, it)| *first_with.entry((&it.frames, &it.truncation)).or_insert(index))
        .collect();
    drop(first_with);
    for (index, &stand_in) in stand_ins.iter().enumerate() {
        snapshot.stacks[stand_in].by_frame_pointers |= snapshot.stacks[index].by_frame_pointers;
    }
    snapshot.usages.iter_mut().for_each(|usage| usage.stack = stand_ins[usage.stack as usize] as u32);
    join_usages(snapshot);
}

/// The mean age of all their live bytes, if that of each is known.
pub fn mean_age(usages: &[&Usage]) -> Option<u64> {
    let mut bytes = 0.0;
    let mut weighted = 0.0;
    for usage in usages {
        if let live @ 1.. = usage.counters.unwrap_or_default().live_bytes {
            bytes += live as f64;
            weighted += live as f64 * usage.live_age_ns? as f64;
        }
    }
    (bytes > 0.0).then(|| (weighted / bytes) as u64)
}

/// The first usage, with the figures of all.
pub fn sum(usages: &[&Usage]) -> Usage {
    let mut counters = Counters::default();
    usages.iter().for_each(|usage| add(&mut counters, usage.counters.unwrap_or_default()));
    let timelines: Option<Vec<_>> = usages.iter().map(|usage| usage.timeline.as_ref()).collect();
    Usage {
        counters: Some(counters),
        timeline: timelines.and_then(|all| timeline::sum(&all, POINTS)),
        live_age_ns: mean_age(usages),
        ..usages.first().map(|&first| first.clone()).unwrap_or_default()
    }
}

/// Leaves one usage for each process, domain, stack and kind.
pub fn join_usages(snapshot: &mut Snapshot) {
    fn key(usage: &Usage) -> (u32, u32, u32, &str) {
        (usage.process, usage.domain, usage.stack, &usage.kind)
    }
    let mut usages = std::mem::take(&mut snapshot.usages);
    usages.sort_by(|a, b| key(a).cmp(&key(b)));
    let join = |same: &mut [Usage]| match same {
        [only] => std::mem::take(only),
        _ => sum(&Vec::from_iter(&*same)),
    };
    snapshot.usages = usages.chunk_by_mut(|a, b| key(a) == key(b)).map(join).collect();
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

    #[test]
    fn joining_sums_timelines_weighs_ages_and_keeps_kinds_apart() {
        let usage = |kind: &str, live_bytes, age, start| Usage {
            kind: kind.into(),
            counters: Some(Counters { live_bytes, ..Counters::default() }),
            live_age_ns: Some(age),
            timeline: Some(memtrace_proto::Timeline {
                interval_ns: 1,
                start_ns: vec![start],
                max_bytes: vec![live_bytes],
                end_bytes: vec![live_bytes],
            }),
            ..Usage::default()
        };
        let usages = vec![usage("file", 30, 10, 1), usage("shared", 7, 7, 7), usage("file", 10, 50, 4)];
        let mut snapshot = Snapshot { usages, ..Snapshot::default() };
        join_usages(&mut snapshot);
        let [file, shared] = &snapshot.usages[..] else { panic!() };
        assert_eq!((file.live_age_ns, &file.timeline.as_ref().unwrap().end_bytes), (Some(20), &vec![30, 40]));
        assert_eq!(*shared, usage("shared", 7, 7, 7));
    }
}
