//! The part of a snapshot that findings are made from, which is small however many stacks there are.

use hashbrown::HashMap;
use memtrace_proto::{Detail, Frame, Packed, Snapshot, Stack, Usage};
use regex_lite::Regex;

use super::compact::renumber;
use crate::model::{gpu::action_name, own::OwnCode, sum::sum_usages};

/// A usage that has held this much stays apart from the others of its line.
const APART_BYTES: u64 = 64 << 10;
/// But only so many do, the largest.
const MAX_APART: usize = 20_000;
/// How many small usages of a line wait before they are summed.
const BATCH: usize = 16;

/// A snapshot's long lists, packed or not.
pub trait Lists {
    fn for_each_stack(&self, visit: impl FnMut(u32, &Stack));
    fn for_each_usage(&self, visit: impl FnMut(&Usage));
    fn details(&self) -> impl Iterator<Item = Detail>;
}

impl Lists for Snapshot {
    fn for_each_stack(&self, mut visit: impl FnMut(u32, &Stack)) {
        (0..).zip(&self.stacks).for_each(|(index, stack)| visit(index, stack));
    }

    fn for_each_usage(&self, visit: impl FnMut(&Usage)) {
        self.usages.iter().for_each(visit);
    }

    fn details(&self) -> impl Iterator<Item = Detail> {
        self.details.iter().copied()
    }
}

impl Lists for Packed {
    fn for_each_stack(&self, visit: impl FnMut(u32, &Stack)) {
        Packed::for_each_stack(self, visit);
    }

    fn for_each_usage(&self, visit: impl FnMut(&Usage)) {
        Packed::for_each_usage(self, visit);
    }

    fn details(&self) -> impl Iterator<Item = Detail> {
        Packed::details(self)
    }
}

/// A smaller snapshot with the same processes. Its large usages are as they were. The small ones of each own line are
/// summed, under the stack of the largest, and those that hold nothing now or at the peak, and never failed, are gone. It
/// has every detail but PyTorch's events, and its stacks have all their frames.
pub struct Digest {
    pub snapshot: Snapshot,
    pub own: OwnCode,
}

/// The most that the usage has held.
pub fn highest(usage: &Usage) -> u64 {
    let counters = usage.counters.unwrap_or_default();
    let maxima = usage.timeline.iter().flat_map(|it| &it.max_bytes).copied();
    maxima.chain([counters.live_bytes, counters.peak_bytes]).max().unwrap_or(0)
}

fn without_samples(usage: &Usage) -> Usage {
    Usage { timeline: usage.timeline.clone(), kind: usage.kind.clone(), samples: Vec::new(), ..*usage }
}

/// The small usages of one line.
#[derive(Default)]
struct Line {
    parts: Vec<Usage>,
    /// The most that one of them has held, and its stack.
    largest: (u64, u32),
}

impl Line {
    fn add(&mut self, usage: &Usage) {
        self.largest = self.largest.max((highest(usage), usage.stack));
        self.parts.push(without_samples(usage));
        if self.parts.len() == BATCH {
            self.parts = vec![self.sum()];
        }
    }

    fn sum(&self) -> Usage {
        Usage { stack: self.largest.1, ..sum_usages(&Vec::from_iter(&self.parts)) }
    }
}

impl Digest {
    pub fn of(snapshot: &Snapshot, patterns: &[Regex]) -> Self {
        let head = Snapshot {
            info: snapshot.info.clone(),
            processes: snapshot.processes.clone(),
            ..Snapshot::default()
        };
        Self::new(head, &snapshot.frames, snapshot, patterns)
    }

    pub fn of_packed(packed: &Packed, patterns: &[Regex]) -> Self {
        Self::new(packed.head(), &Vec::from_iter(packed.frames()), packed, patterns)
    }

    fn new(mut snapshot: Snapshot, frames: &[Frame], lists: &impl Lists, patterns: &[Regex]) -> Self {
        let own = OwnCode::new(frames, &snapshot.processes, patterns);
        let mut line_of_stack = Vec::new();
        lists.for_each_stack(|_, stack| line_of_stack.push(own.line(&stack.frames)));
        let least_apart = least_apart(lists);
        let mut places = HashMap::new();
        let mut lines = Vec::<Line>::new();
        lists.for_each_usage(|usage| {
            let counters = usage.counters.unwrap_or_default();
            if highest(usage) >= least_apart {
                snapshot.usages.push(without_samples(usage));
            } else if counters.live_bytes > 0 || counters.peak_bytes > 0 || counters.failed_count > 0 {
                let key =
                    (usage.process, usage.domain, usage.kind.clone(), line_of_stack[usage.stack as usize]);
                let place = *places.entry(key).or_insert(lines.len());
                lines.resize_with(lines.len().max(place + 1), Line::default);
                lines[place].add(usage);
            }
        });
        snapshot.usages.extend(lines.into_iter().map(|line| line.sum()));
        snapshot.details = lists.details().filter(|detail| action_name(detail).is_none()).collect();
        let kept = add_stacks(&mut snapshot, lists);
        snapshot.frames = kept.iter().map(|&index| frames[index as usize].clone()).collect();
        Self { snapshot, own: own.of_frames(&kept) }
    }
}

/// From what size a usage stays apart.
fn least_apart(lists: &impl Lists) -> u64 {
    let mut sizes = Vec::new();
    lists.for_each_usage(|usage| sizes.extend(Some(highest(usage)).filter(|&size| size >= APART_BYTES)));
    match sizes.len().checked_sub(MAX_APART + 1) {
        Some(last_small) => sizes.select_nth_unstable(last_small).1.saturating_add(1),
        None => APART_BYTES,
    }
}

/// Gives a snapshot the stacks of `lists` that it refers to, and renumbers them and their frames. Returns the indexes
/// that those frames had.
pub fn add_stacks(snapshot: &mut Snapshot, lists: &impl Lists) -> Vec<u32> {
    let of_details = snapshot.details.iter_mut().filter_map(|detail| detail.stack.as_mut());
    let usages = snapshot.usages.iter_mut().map(|usage| &mut usage.stack);
    let mut wanted = renumber(usages.chain(of_details).collect()).into_iter().peekable();
    lists.for_each_stack(|index, stack| {
        snapshot.stacks.extend(wanted.next_if_eq(&index).map(|_| stack.clone()))
    });
    renumber(snapshot.stacks.iter_mut().flat_map(|stack| &mut stack.frames).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        made_up::{MIB, add_usage, job, native, python, timeline},
        view::View,
    };

    /// One large usage and a hundred small ones under one line, and one under another that holds nothing.
    fn snapshot() -> Snapshot {
        let mut snapshot = job("python app.py", 2);
        let under = |path: u64, line| {
            [native(&format!("path{path}"), "/usr/lib/libx.so"), python(line, "/job/app.py")]
        };
        add_usage(&mut snapshot, "heap", &under(0, "keep"), timeline([(MIB, MIB); 2]));
        for path in 1..=100 {
            add_usage(&mut snapshot, "heap", &under(path, "keep"), timeline([(0, 0), (path, path)]));
        }
        add_usage(&mut snapshot, "heap", &under(0, "scratch"), timeline([(500, 0), (0, 0)]));
        snapshot
    }

    #[test]
    fn small_usages_are_summed_by_line_under_the_stack_of_the_largest() {
        let Digest { snapshot, .. } = Digest::of(&snapshot(), &[]);
        snapshot.validate().unwrap();
        let describe = |usage: &Usage| {
            let innermost = &snapshot.frames[snapshot.stacks[usage.stack as usize].frames[0] as usize];
            (innermost.function(), View::Live.of(usage.counters).bytes)
        };
        assert_eq!(Vec::from_iter(snapshot.usages.iter().map(describe)), [("path0", MIB), ("path100", 5050)]);
        assert_eq!(snapshot.usages[1].timeline.as_ref().unwrap().end_bytes, [0, 5050]);
    }

    #[test]
    fn a_packed_snapshot_has_the_same_digest() {
        let packed = Packed::from(snapshot());
        assert_eq!(Digest::of_packed(&packed, &[]).snapshot, Digest::of(&packed.unpack(), &[]).snapshot);
    }
}
