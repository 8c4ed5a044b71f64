//! A stack, as a branch of the tree that all stacks form.
//!
//! Read from the outermost frame, most stacks differ from an earlier one only in their last few frames. So a stack has
//! a parent, shares some of that one's outer frames, and holds only the rest. Its Python frames are in a tree of their
//! own, since one line of Python reaches malloc by many native paths, and one native path serves many lines.

use std::{
    fmt,
    hash::{Hash, Hasher},
    iter,
    ops::Deref,
};

use triomphe::ThinArc;

use super::{Cut, Frame, PythonStack};

/// What a stack takes besides its own frames: its count of references, its length, malloc's header and rounding, and
/// its entry in the store's table.
const OVERHEAD: usize = size_of::<Stack>() + 48;

/// How many of a stack's innermost frames of each kind. Each is 0 or 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Innermost {
    /// Of its native frames.
    pub native: u8,
    /// Of its Python frames.
    pub python: u8,
}

/// Where a call was made from. Its native frames are read through a [`StackRef`].
#[derive(Default)]
pub struct Stack {
    /// The stack that holds the last of the native frames that this one shares. Set by the store.
    pub(crate) parent: Option<StackRef>,
    /// How many outer native frames it shares. Set by the store.
    pub(crate) shared: u16,
    /// The Python frames.
    pub python: PythonStack,
    /// Why its outer frames are missing, if they are.
    pub cut: Option<Cut>,
    /// Whether some of it was walked by frame pointers.
    pub guessed: bool,
    /// If it stands for several stacks, which were merged to save memory: where their other frames are left out.
    pub merged: Option<Innermost>,
    /// Whether the recorder made the call for itself. Its frames are left out of every stack.
    pub in_recorder: bool,
}

impl Stack {
    /// Whether it has Python frames, and lacks none of their callers.
    pub fn has_whole_python(&self) -> bool {
        !self.python.is_empty() && self.cut.is_none_or(Cut::is_native)
    }

    /// What tells it from another stack with the same native frames.
    pub(super) fn ending(&self) -> Ending<'_> {
        (&self.python, self.cut, self.guessed, self.merged, self.in_recorder)
    }
}

pub(super) type Ending<'a> = (&'a PythonStack, Option<Cut>, bool, Option<Innermost>, bool);

/// A shared stack. Two are equal only if they are the same stack, so comparing them is cheap.
#[derive(Clone)]
pub struct StackRef(ThinArc<Stack, Frame>);

impl StackRef {
    /// `own` are the native frames after those that it shares, outermost first.
    pub(super) fn new(stack: Stack, own: &[Frame]) -> Self {
        Self(ThinArc::from_header_and_slice(stack, own))
    }

    /// A number that no other stack has while this one lives.
    pub fn address(&self) -> u64 {
        self.0.heap_ptr() as u64
    }

    /// How many native frames it has.
    pub fn depth(&self) -> usize {
        usize::from(self.shared) + self.own().len()
    }

    /// Its native frames, innermost first.
    pub fn frames(&self) -> impl Iterator<Item = Frame> {
        self.runs().flat_map(|(_, run)| run.iter().rev().copied())
    }

    /// Its native frames in the runs in which they are kept, each with the number of frames outside it. The innermost
    /// run comes first, and each has its outermost frame first.
    pub(super) fn runs(&self) -> impl Iterator<Item = (usize, &[Frame])> {
        let branches = iter::successors(Some((self, self.depth())), |(branch, _)| {
            Some((branch.parent.as_ref()?, branch.shared.into()))
        });
        branches
            .map(|(branch, end)| (branch.shared.into(), &branch.own()[..end - usize::from(branch.shared)]))
    }

    /// The native frames that it doesn't share with its parent, outermost first.
    pub(super) fn own(&self) -> &[Frame] {
        &self.0.slice
    }

    /// How many references it has. Each stack that branches off it is one.
    pub(super) fn references(&self) -> usize {
        ThinArc::strong_count(&self.0)
    }

    /// About how much memory it takes, without its parent and its Python frames.
    pub(crate) fn weight(&self) -> usize {
        size_of_val(self.own()) + OVERHEAD
    }
}

impl Deref for StackRef {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.0.header.header
    }
}

impl PartialEq for StackRef {
    fn eq(&self, other: &Self) -> bool {
        self.address() == other.address()
    }
}

impl Eq for StackRef {}

impl Hash for StackRef {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.address());
    }
}

impl fmt::Debug for StackRef {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Stack").field(&Vec::from_iter(self.frames())).field(&self.ending()).finish()
    }
}
