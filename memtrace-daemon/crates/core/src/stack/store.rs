//! The stacks of all processes.

use hashbrown::{HashMap, HashSet};

use super::{Cut, Function, Interner, Stack, StackRef};
use crate::FileId;

/// Keeps each stack, and each Python function's name, once.
#[derive(Default)]
pub struct StackStore {
    stacks: Interner<Stack>,
    pub functions: Interner<Function>,
    /// The offsets that stacks have had in each file, which have to be named before it is closed.
    offsets: HashMap<FileId, HashSet<u64>>,
    weight: usize,
}

impl StackStore {
    pub fn intern(&mut self, stack: Stack) -> StackRef {
        let before = self.stacks.len();
        let stack = self.stacks.intern(stack);
        if self.stacks.len() > before {
            self.weight += stack.weight();
            for run in stack.frames.chunk_by(|a, b| a.file() == b.file()) {
                if let Some(file) = run[0].file() {
                    self.offsets.entry(file).or_default().extend(run.iter().map(|frame| frame.offset()));
                }
            }
        }
        stack
    }

    /// What memory is charged to when there is no stack for it.
    pub fn empty(&mut self, why: Cut) -> StackRef {
        self.stacks.intern(Stack::new(Box::default(), Box::default(), Some(why), false))
    }

    /// The offsets in a file at which stacks have had a frame.
    pub fn offsets_in(&self, file: FileId) -> Vec<u64> {
        self.offsets.get(&file).into_iter().flatten().copied().collect()
    }

    pub fn has_frames_in(&self, file: FileId) -> bool {
        self.offsets.contains_key(&file)
    }

    pub fn forget_files(&mut self, is_kept: impl Fn(FileId) -> bool) {
        self.offsets.retain(|&file, _| is_kept(file));
    }

    pub fn count(&self) -> usize {
        self.stacks.len()
    }

    /// About how much memory the stacks take.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Drops what no process needs any more.
    pub fn sweep(&mut self) {
        self.stacks.sweep();
        self.weight = self.stacks.iter().map(Stack::weight).sum();
        self.functions.sweep();
    }
}
