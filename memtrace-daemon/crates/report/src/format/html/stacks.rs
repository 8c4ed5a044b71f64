//! The page's stacks, and the merging of small ones.
//!
//! A merged stack keeps the outer frames that it shares with a whole one, its own line and the line that allocated.
//! So the totals of every box of the flame graph down to there, and those of the table of lines, stay exact.

use hashbrown::HashMap;
use memtrace_proto::{Snapshot, Stack};
use serde::Serialize;

use super::frames::{Kind, Line};
use crate::model::own::OwnCode;

/// The index of the line that replaces the frames that merging took out.
const MERGED: u32 = 0;

/// How much of the stacks a page keeps.
#[derive(Clone, Copy)]
pub struct MergeLevel {
    /// This many of the largest stay whole.
    pub whole_stacks: usize,
    /// Whether the others keep the line that allocated.
    pub keeps_call_sites: bool,
}

impl MergeLevel {
    pub fn is_last(self) -> bool {
        self.whole_stacks == 0 && !self.keeps_call_sites
    }

    /// The next to try, after this one took `load` times the budget.
    pub fn reduced(self, load: f64) -> Self {
        /// With fewer whole stacks than this, the lines of the others are not worth their room.
        const FEW: usize = 1000;
        match (self.whole_stacks as f64 * 0.8 / load) as usize {
            whole if whole < FEW && self.keeps_call_sites => {
                Self { whole_stacks: self.whole_stacks.min(FEW), keeps_call_sites: false }
            }
            whole => Self { whole_stacks: whole, ..self },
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
    /// Each stack's rank by weight, from 0 for the heaviest.
    ranks: Vec<usize>,
}

/// The stacks of one page.
#[derive(Default, Serialize)]
pub struct Table<'a> {
    frames: Vec<&'a Line>,
    /// A run of numbers for each stack: 1 if it was unwound by frame pointers, how many outer frames it shares with
    /// the stack before it, how many more it has, and the indexes of those.
    stacks: Vec<u32>,
    /// The sum of the stacks' depths.
    pub calls: usize,
    /// One for each stack of the snapshot.
    #[serde(skip)]
    entries: Vec<Entry>,
}

/// What became of one of the snapshot's stacks.
#[derive(Clone, Copy, Default)]
struct Entry {
    /// Which of the page's stacks shows it.
    index: u32,
    /// Whether that has all its frames.
    is_whole: bool,
}

impl Table<'_> {
    /// The page's index for one of the snapshot's stacks.
    pub fn index_of(&self, stack: u32) -> u32 {
        self.entries[stack as usize].index
    }

    pub fn is_whole(&self, stack: u32) -> bool {
        self.entries[stack as usize].is_whole
    }
}

fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl<'a> Stacks<'a> {
    /// The stacks with the highest `weights` are the last to be merged.
    pub fn new(snapshot: &'a Snapshot, own: &OwnCode, weights: &[f64]) -> Self {
        let mut lines = Vec::new();
        let mut known = HashMap::new();
        let mut intern = |line: Line| {
            *known.entry(line).or_insert_with_key(|line| {
                lines.push(line.clone());
                lines.len() as u32 - 1
            })
        };
        intern(Line::remark("smaller stacks, merged"));
        let of_frame: Vec<_> =
            (0..).zip(&snapshot.frames).map(|(at, frame)| intern(Line::of(frame, own.rank(at)))).collect();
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

    pub fn table(&self, level: MergeLevel) -> Table<'_> {
        let is_whole = |stack: &usize| self.ranks[*stack] < level.whole_stacks;
        let mut table = Table { entries: vec![Entry::default(); self.paths.len()], ..Table::default() };
        let mut frame_indexes = vec![None; self.lines.len()];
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
                let common =
                    neighbours.map(|&other| common_prefix(&self.paths[stack], &self.paths[other])).max();
                self.merge(&self.paths[stack], common.unwrap_or(0), level)
            };
            let whole = path == self.paths[stack];
            let next = known.len() as u32;
            let entry = known.entry((path, self.stacks[stack].by_frame_pointers));
            let index = entry.or_insert_with_key(|(path, by_frame_pointers)| {
                let common = common_prefix(path, &last);
                table.stacks.extend([
                    u32::from(*by_frame_pointers),
                    common as u32,
                    (path.len() - common) as u32,
                ]);
                for &line in &path[common..] {
                    table.stacks.push(*frame_indexes[line as usize].get_or_insert_with(|| {
                        table.frames.push(&self.lines[line as usize]);
                        table.frames.len() as u32 - 1
                    }));
                }
                table.calls += path.len();
                last.clone_from(path);
                next
            });
            table.entries[stack] = Entry { index: *index, is_whole: whole };
        }
        table
    }

    /// Keeps the outermost `common` lines of a path. If the level keeps call sites, also the innermost line, the
    /// innermost outside the runtime libraries, the innermost of Python, and the own line.
    fn merge(&self, path: &[u32], common: usize, level: MergeLevel) -> Vec<u32> {
        let python = path.iter().rposition(|&line| self.lines[line as usize].kind == Kind::Python);
        let allocating = path.iter().rposition(|&line| !self.lines[line as usize].is_runtime);
        let own = (0..path.len()).max_by_key(|&at| self.lines[path[at] as usize].rank);
        let stays = |at: usize| {
            at < common
                || (level.keeps_call_sites
                    && (at + 1 == path.len() || [allocating, python, own].contains(&Some(at))))
        };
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
