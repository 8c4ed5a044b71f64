//! Entering a snapshot's stacks, each once, with their native and Python frames in one list.

use std::{ops::Range, ptr, sync::Arc};

use hashbrown::HashMap;
use memtrace_core::{
    domain::Domain,
    process::Summary,
    stack::{Path, StackRef},
};
use memtrace_proto::{self as proto, frame::Kind};

use super::tables::Tables;

/// The stacks that have been entered. They must live as long as this does.
#[derive(Default)]
pub struct Stacks {
    /// By address, the stacks that can come up more than once, with their indexes once they have one.
    indexes: HashMap<u64, Option<u32>>,
    /// Those with generated code, whose names are the present process's own.
    with_jit: Vec<u64>,
    /// The last stack. The next has most of its outer frames, which need not be looked up again.
    path: Path,
    /// The indexes of its frames, outermost first. With inlining, one native frame has several.
    native: Vec<Range<u32>>,
    python: Vec<u32>,
    /// Only kept for its memory.
    flat: proto::Stack,
}

impl Stacks {
    /// For the stacks of these images.
    pub fn new(images: &[Arc<Summary>]) -> Self {
        let domains = || images.iter().flat_map(|image| &image.domains);
        // A heap has each stack once. So those that only the largest has need no entry, and they are most of them.
        let heaps = domains().filter(|it| it.domain == Domain::Heap);
        let largest = heaps.max_by_key(|it| it.statement.accounts.len());
        let others = domains().filter(|&it| largest.is_none_or(|largest| !ptr::eq(it, largest)));
        let mut indexes = HashMap::new();
        let pins = images.iter().flat_map(|image| image.pins());
        let repeated = others.flat_map(|it| it.stacks()).chain(pins.map(|pin| &pin.stack));
        repeated.for_each(|stack| _ = indexes.insert(stack.address(), None));
        Self { indexes, ..Self::default() }
    }

    /// Must be called before the stacks of each process.
    pub fn begin(&mut self) {
        self.with_jit.drain(..).for_each(|address| _ = self.indexes.insert(address, None));
        self.path = Path::default();
    }

    /// The index of a stack, which is entered if it is new.
    pub fn index(&mut self, stack: &StackRef, tables: &mut Tables) -> u32 {
        if let Some(&Some(index)) = self.indexes.get(&stack.address()) {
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
        if let Some(entry) = self.indexes.get_mut(&stack.address()) {
            *entry = Some(index);
            if tables.has_jit() && self.path.frames().iter().any(|frame| frame.file().is_none()) {
                self.with_jit.push(stack.address());
            }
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
