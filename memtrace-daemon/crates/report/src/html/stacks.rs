//! The page's stacks, and the merging of small ones.
//!
//! A merged stack keeps the outer frames that it shares with a whole one, and the line that allocated. So the
//! totals of every box of the flame graph down to there, and those of the table of lines, stay exact.

use hashbrown::HashMap;
use memtrace_proto::{Frame, Snapshot, Stack, frame};
use serde::Serialize;

use super::shown;
use crate::{frames, group::is_runtime};

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Native,
    Inlined,
    Python,
    /// Not code, but a word on frames that are missing.
    Remark,
}

/// A frame without its address: the function, the short location, the source's path and the module's; and
/// whether it only allocates for its caller.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct Line(Kind, String, String, String, String, bool);

impl Line {
    fn of(frame: &Frame) -> Self {
        let kind = match frame.kind() {
            frame::Kind::Python => Kind::Python,
            _ if frame.inlined => Kind::Inlined,
            _ => Kind::Native,
        };
        let or_empty = |text: Option<&str>| shown(text.unwrap_or_default());
        let function = shown(&frames::function(frame));
        let location = or_empty(frames::location(frame).as_deref());
        Self(
            kind,
            function,
            location,
            or_empty(frame.file.as_deref()),
            or_empty(frame.module.as_deref()),
            is_runtime(frame),
        )
    }

    fn remark(text: &str) -> Self {
        Self(Kind::Remark, shown(text), String::new(), String::new(), String::new(), false)
    }
}

/// The line that stands for the frames that merging took out.
const MERGED: u32 = 0;

/// How much of the stacks a page keeps.
#[derive(Clone, Copy)]
pub struct Level {
    /// This many of the largest stay whole.
    pub whole: usize,
    /// Whether the others keep the line that allocated.
    pub lines: bool,
}

impl Level {
    pub fn is_last(self) -> bool {
        self.whole == 0 && !self.lines
    }

    /// The next to try, after this one took `load` times the budget.
    pub fn reduced(self, load: f64) -> Self {
        /// With fewer whole stacks than this, the lines of the others are not worth their room.
        const FEW: usize = 1000;
        match (self.whole as f64 * 0.8 / load) as usize {
            whole if whole < FEW && self.lines => Self { whole: self.whole.min(FEW), lines: false },
            whole => Self { whole, ..self },
        }
    }
}

/// Every stack of a snapshot.
pub struct Stacks<'a> {
    stacks: &'a [Stack],
    lines: Vec<Line>,
    /// Each stack's lines, outermost first.
    paths: Vec<Vec<u32>>,
    /// The stacks, in the order of their paths.
    sorted: Vec<usize>,
    /// Each stack's place by weight.
    ranks: Vec<usize>,
}

/// The stacks of one page.
#[derive(Default, Serialize)]
pub struct Table<'a> {
    frames: Vec<&'a Line>,
    /// For each: whether it was unwound by frame pointers, how many frames it shares with the one before, how many
    /// more it has, and those.
    stacks: Vec<u32>,
    pub calls: usize,
    /// For each stack of the snapshot: which of these shows it, and whether that is all of it.
    #[serde(skip)]
    places: Vec<(u32, bool)>,
}

impl Table<'_> {
    pub fn place(&self, stack: u32) -> u32 {
        self.places[stack as usize].0
    }

    pub fn is_whole(&self, stack: u32) -> bool {
        self.places[stack as usize].1
    }
}

fn shared(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl<'a> Stacks<'a> {
    /// The stacks with the highest `weights` are the last to be merged.
    pub fn new(snapshot: &'a Snapshot, weights: &[f64]) -> Self {
        let mut lines = Vec::new();
        let mut known = HashMap::new();
        let mut intern = |line: Line| {
            *known.entry(line).or_insert_with_key(|line| {
                lines.push(line.clone());
                lines.len() as u32 - 1
            })
        };
        intern(Line::remark("smaller stacks, merged"));
        let of_frame: Vec<_> = snapshot.frames.iter().map(|frame| intern(Line::of(frame))).collect();
        let path = |stack: &Stack| {
            let remark = match &*stack.truncation {
                "" => stack.frames.is_empty().then(|| "no frames of this kind".into()),
                why => Some(format!("incomplete: {why}")),
            };
            let frames = stack.frames.iter().rev().map(|&frame| of_frame[frame as usize]);
            remark.map(|text| intern(Line::remark(&text))).into_iter().chain(frames).collect()
        };
        let paths: Vec<Vec<u32>> = snapshot.stacks.iter().map(path).collect();

        let mut sorted = Vec::from_iter(0..paths.len());
        let mut ranks = vec![0; paths.len()];
        sorted.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
        sorted.iter().enumerate().for_each(|(rank, &stack)| ranks[stack] = rank);
        sorted.sort_by_key(|&stack| &paths[stack]);
        Self { stacks: &snapshot.stacks, lines, paths, sorted, ranks }
    }

    pub fn table(&self, level: Level) -> Table<'_> {
        let is_whole = |stack: &usize| self.ranks[*stack] < level.whole;
        let mut table = Table { places: vec![(0, true); self.paths.len()], ..Table::default() };
        let mut numbers = vec![None; self.lines.len()];
        let mut known = HashMap::new();
        let mut last = Vec::new();
        // In sorted order, the whole stack that has the most in common with another is one of its two neighbours.
        let mut before = None;
        let mut ahead = self.sorted.iter().copied().filter(is_whole).peekable();
        for &stack in &self.sorted {
            let path = if is_whole(&stack) {
                before = ahead.next();
                self.paths[stack].clone()
            } else {
                let neighbours = before.iter().chain(ahead.peek());
                let common = neighbours.map(|&other| shared(&self.paths[stack], &self.paths[other])).max();
                self.merge(&self.paths[stack], common.unwrap_or(0), level.lines)
            };
            let whole = path == self.paths[stack];
            let next = known.len() as u32;
            let entry = known.entry((path, self.stacks[stack].by_frame_pointers));
            let place = entry.or_insert_with_key(|(path, by_frame_pointers)| {
                let common = shared(path, &last);
                table.stacks.extend([
                    u32::from(*by_frame_pointers),
                    common as u32,
                    (path.len() - common) as u32,
                ]);
                for &line in &path[common..] {
                    table.stacks.push(*numbers[line as usize].get_or_insert_with(|| {
                        table.frames.push(&self.lines[line as usize]);
                        table.frames.len() as u32 - 1
                    }));
                }
                table.calls += path.len();
                last.clone_from(path);
                next
            });
            table.places[stack] = (*place, whole);
        }
        table
    }

    /// The first `common` lines and, with `lines`, the innermost one, and the innermost of the program's own and of Python.
    fn merge(&self, path: &[u32], common: usize, lines: bool) -> Vec<u32> {
        let python = path.iter().rposition(|&line| self.lines[line as usize].0 == Kind::Python);
        let own = path.iter().rposition(|&line| !self.lines[line as usize].5);
        let stays =
            |at: usize| at < common || (lines && (at + 1 == path.len() || [own, python].contains(&Some(at))));
        let mut merged = Vec::new();
        for (at, &line) in path.iter().enumerate() {
            if stays(at) {
                merged.push(line);
            } else if merged.last() != Some(&MERGED) {
                merged.push(MERGED);
            }
        }
        merged
    }
}
