//! The stacks of all processes.

use hashbrown::{HashMap, HashSet};
use memtrace_common::{
    hash::{SEED, mix},
    record::Header,
};

use super::{
    Cut, Frame, Function, Interned, Interner, Path, PythonFrame, PythonStack, Stack, StackRef, python::Codes,
    tree::Tree,
};
use crate::FileId;

/// How many threads' last stacks are remembered. Threads that share a place only slow each other down.
const RECENT: usize = 32;

/// What a Python frame takes, with malloc's header and its entry in the table.
const PYTHON_FRAME_WEIGHT: usize = size_of::<PythonFrame>() + 48;

/// A Python frame as it was sent, and its place among the native frames.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PythonCall {
    pub code: u64,
    pub instruction: i32,
    /// See [`PythonFrame::depth`].
    pub depth: u16,
}

/// The last stack of a thread. Its next one will share nearly all its outer frames.
#[derive(Default)]
struct Recent {
    path: Path,
    /// What the path's Python frames were made from.
    calls: Vec<PythonCall>,
    /// The image whose code objects those name.
    image: u64,
}

fn recent_index(thread: &Header) -> usize {
    mix(mix(SEED, thread.image), thread.tid.into()) as usize % RECENT
}

/// Keeps each stack, each Python frame and each Python function's name once.
#[derive(Default)]
pub struct StackStore {
    tree: Tree,
    python: Interner<PythonFrame>,
    pub functions: Interner<Function>,
    recent: [Recent; RECENT],
    /// The offsets that stacks have had in each file, which have to be named before it is closed.
    offsets: HashMap<FileId, HashSet<u64>>,
}

impl StackStore {
    /// The stack with these native `frames`, outermost first, that is otherwise like `stack`.
    pub fn intern(&mut self, frames: &[Frame], stack: Stack) -> StackRef {
        self.tree.intern(&mut Path::default(), frames, stack)
    }

    /// The same for a stack that a thread has sent.
    pub fn intern_sent(&mut self, thread: &Header, frames: &[Frame], stack: Stack) -> StackRef {
        self.tree.intern(&mut self.recent[recent_index(thread)].path, frames, stack)
    }

    /// Adds a frame inside `callers`.
    pub fn python_frame(
        &mut self,
        callers: PythonStack,
        function: Interned<Function>,
        line: Option<u32>,
        depth: u16,
    ) -> PythonStack {
        let index = callers.len() as u16;
        PythonStack(Some(self.python.intern(PythonFrame { callers, index, function, line, depth })))
    }

    /// The frames of the `calls` that a thread has sent, outermost first. One whose code is not known is left out, with
    /// all its callers.
    pub fn python_stack(&mut self, thread: &Header, calls: &[PythonCall], codes: &mut Codes) -> PythonStack {
        let recent = &mut self.recent[recent_index(thread)];
        if std::mem::replace(&mut recent.image, thread.image) != thread.image {
            recent.calls.clear();
        }
        let frames = &mut recent.path.python;
        let shared = recent.calls.iter().zip(calls).take_while(|(a, b)| a == b).count();
        recent.calls.truncate(shared);
        frames.truncate(shared);
        for call in &calls[shared..] {
            let Some((function, line)) = codes.locate(call.code, call.instruction) else {
                recent.calls.clear();
                frames.clear();
                continue;
            };
            let callers = PythonStack(frames.last().cloned());
            let index = frames.len() as u16;
            frames.push(self.python.intern(PythonFrame {
                callers,
                index,
                function,
                line,
                depth: call.depth,
            }));
            recent.calls.push(*call);
        }
        PythonStack(frames.last().cloned())
    }

    /// What memory is charged to when there is no stack for it.
    pub fn empty(&mut self, why: Cut) -> StackRef {
        self.intern(&[], Stack { cut: Some(why), ..Stack::default() })
    }

    /// Notes that a stack has a frame at `offset` in `file`.
    pub fn note_offset(&mut self, file: FileId, offset: u64) {
        self.offsets.entry(file).or_default().insert(offset);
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
        self.tree.len()
    }

    /// About how much memory the stacks take.
    pub fn weight(&self) -> usize {
        self.tree.weight() + self.python.len() * PYTHON_FRAME_WEIGHT
    }

    /// The part of that which belongs to stacks whose own weights add up to `own`: with their share of the Python frames.
    pub fn share_of(&self, own: usize) -> usize {
        let all = self.tree.weight().max(1);
        (self.weight() as u128 * own.min(all) as u128 / all as u128) as usize
    }

    /// Drops what no process needs any more.
    pub fn sweep(&mut self) {
        self.recent = Default::default();
        self.tree.sweep();
        self.python.sweep(|frame| frame.callers.0.as_ref());
        self.functions.sweep(|_| None);
    }
}
