//! Entering a snapshot's stacks, each once, with their native and Python frames in one list.

use std::ops::Range;

use hashbrown::HashMap;
use memtrace_core::stack::{Path, StackRef};
use memtrace_proto::{self as proto, frame::Kind};

use super::tables::Tables;

/// A stack's address. Two halves make an entry of the table a quarter smaller than one word does.
type Key = [u32; 2];

fn key(stack: &StackRef) -> Key {
    [stack.address() as u32, (stack.address() >> 32) as u32]
}

/// The stacks that have been entered. They must live as long as this does.
#[derive(Default)]
pub struct Stacks {
    indexes: HashMap<Key, u32>,
    /// Those with generated code, whose names are the present process's own.
    with_jit: Vec<Key>,
    /// The last stack. The next has most of its outer frames, which need not be looked up again.
    path: Path,
    /// The indexes of its frames, outermost first. With inlining, one native frame has several.
    native: Vec<Range<u32>>,
    python: Vec<u32>,
    /// Only kept for its memory.
    flat: proto::Stack,
}

impl Stacks {
    /// With room for about so many.
    pub fn with_capacity(stacks: usize) -> Self {
        Self { indexes: HashMap::with_capacity(stacks), ..Self::default() }
    }

    /// Must be called before the stacks of each process.
    pub fn begin(&mut self) {
        self.with_jit.drain(..).for_each(|key| _ = self.indexes.remove(&key));
        self.path = Path::default();
    }

    /// The index of a stack, which is entered if it is new.
    pub fn index(&mut self, stack: &StackRef, tables: &mut Tables) -> u32 {
        if let Some(&index) = self.indexes.get(&key(stack)) {
            return index;
        }
        let shared = self.path.move_to(stack);
        self.native.truncate(shared.native);
        self.native.extend(self.path.frames()[shared.native..].iter().map(|&frame| tables.frame(frame)));
        self.python.truncate(shared.python);
        self.python
            .extend(self.path.python()[shared.python..].iter().map(|frame| tables.python_frame(frame)));
        self.flatten(stack, tables);
        let index = tables.packer.add_stack(&self.flat);
        self.indexes.insert(key(stack), index);
        if tables.has_jit() && self.path.frames().iter().any(|frame| frame.file().is_none()) {
            self.with_jit.push(key(stack));
        }
        index
    }

    /// Makes `flat` of the path, which is that of `stack`.
    fn flatten(&mut self, stack: &StackRef, tables: &mut Tables) {
        let frames = &mut self.flat.frames;
        frames.clear();
        let mut native = self.native.iter().cloned();
        let depths = self.path.python().iter().map(|frame| usize::from(frame.depth));
        let mut python = self.python.iter().copied().zip(depths).rev().peekable();
        if let Some(site) = stack.merged {
            frames.extend(native.by_ref().rev().take(site.native.into()).flatten());
            frames.extend(python.by_ref().take(site.python.into()).map(|(frame, _)| frame));
            frames.push(tables.merged_frame(if stack.python.is_empty() {
                Kind::Native
            } else {
                Kind::Python
            }));
        }
        for (outside, mut inlined) in native.enumerate().rev() {
            // What is inlined into the evaluator works for the Python frames, so it is further in.
            let outermost = inlined.next_back();
            frames.extend(inlined);
            while let Some((frame, _)) = python.next_if(|&(_, depth)| depth > outside) {
                frames.push(frame);
            }
            frames.extend(outermost);
        }
        frames.extend(python.map(|(frame, _)| frame));
        stack.cut.map_or("", |cut| cut.reason()).clone_into(&mut self.flat.truncation);
        self.flat.python_whole = stack.has_whole_python();
        self.flat.by_frame_pointers = stack.guessed;
    }
}
