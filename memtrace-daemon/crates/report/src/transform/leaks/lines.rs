//! Which stacks are of one line, in any process and however often a JIT has compiled it.

use hashbrown::HashMap;
use memtrace_proto::{Frame, Snapshot};

use crate::{
    model::{
        frame::is_python,
        own::{OwnCode, Rank},
        symbol::without_tier,
    },
    transform::{
        fold::{FrameClass, Frames, keep_visible},
        group::Group,
    },
};

/// Is the same for the frames of one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LineId(usize);

/// The lines of a snapshot whose frames have not been folded.
pub struct Lines<'a> {
    pub(super) snapshot: &'a Snapshot,
    own: &'a OwnCode,
    /// Never [`Group::Stack`].
    group: Group,
    /// For each frame.
    ids: Vec<LineId>,
    /// For each stack, the frame that it is charged to.
    sites: Vec<Option<u32>>,
}

fn is_generated(frame: &Frame) -> bool {
    !is_python(frame) && frame.module.is_none()
}

impl<'a> Lines<'a> {
    /// Charges each stack to its own line.
    pub fn own(snapshot: &'a Snapshot, own: &'a OwnCode) -> Self {
        Self::new(snapshot, own, Group::Own, Frames::All)
    }

    /// Charges each stack as `--group-by` does, with the frames that are `shown`.
    pub fn new(snapshot: &'a Snapshot, own: &'a OwnCode, group: Group, shown: Frames) -> Self {
        let mut known = HashMap::new();
        let mut id = |frame: &Frame| {
            let mut key = group.key(frame);
            if is_generated(frame) {
                key.function = key.function.map(|name| without_tier(&name).unwrap_or(&name).into());
            }
            let next = LineId(known.len());
            *known.entry(key).or_insert(next)
        };
        let ids = snapshot.frames.iter().map(&mut id).collect();
        let classes = Vec::from_iter(snapshot.frames.iter().map(FrameClass::of));
        let sites = snapshot.stacks.iter().map(|stack| {
            let mut stack = stack.clone();
            keep_visible(&mut stack.frames, &classes, shown);
            group.site(&stack, &snapshot.frames, own)
        });
        Self { snapshot, own, group, ids, sites: sites.collect() }
    }

    /// Whether lines with a common cause may be joined. They are not if the user has asked for another grouping.
    pub(super) fn are_own(&self) -> bool {
        self.group == Group::Own
    }

    /// The frame that a stack is charged to.
    pub fn site(&self, stack: u32) -> Option<u32> {
        self.sites[stack as usize]
    }

    pub(super) fn id(&self, stack: u32) -> Option<LineId> {
        self.site(stack).map(|frame| self.ids[frame as usize])
    }

    pub(super) fn rank(&self, stack: u32) -> Option<Rank> {
        self.site(stack).map(|frame| self.own.rank(frame))
    }

    fn frames(&self, stack: u32) -> &'a [u32] {
        &self.snapshot.stacks[stack as usize].frames
    }

    fn frame(&self, index: u32) -> &'a Frame {
        &self.snapshot.frames[index as usize]
    }

    /// If generated code is on the stack, the innermost frames that it has called. They stay the same when a JIT compiles their
    /// callers again, or inlines one in another.
    pub(super) fn under_generated_code(&self, stack: u32) -> Option<&'a [u32]> {
        let frames = self.frames(stack);
        let generated = frames.iter().position(|&it| is_generated(self.frame(it)))?;
        Some(&frames[..generated.min(3)])
    }

    /// Whether the stack is Python's import of a library.
    pub fn is_import(&self, stack: u32) -> bool {
        let inner = self.frames(stack).iter().take_while(|&&it| self.own.rank(it) != Rank::Own);
        inner.map(|&it| self.frame(it)).any(|frame| frame.internal && is_python(frame))
    }

    /// The frame of the line that has called the outermost PyTorch module on the stack, as in `model(batch)`.
    pub(super) fn model_call(&self, stack: u32) -> Option<u32> {
        let frames = self.frames(stack);
        let is_module = |frame: &Frame| {
            frame.file.as_deref().is_some_and(|file| file.ends_with("torch/nn/modules/module.py"))
                && frame.function.as_deref().is_some_and(|name| name.ends_with("_call_impl"))
        };
        self.own.line(&frames[frames.iter().rposition(|&it| is_module(self.frame(it)))? + 1..])
    }
}
