//! A stack's Python frames, as a path in the tree of all Python calls.

use std::iter;

use super::Function;
use crate::stack::intern::Interned;

/// A call of a Python function.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct PythonFrame {
    /// The frames outside it.
    pub callers: PythonStack,
    /// How many those are.
    pub(in crate::stack) index: u16,
    /// The function that it runs.
    pub function: Interned<Function>,
    /// `None` if its instruction belongs to no line.
    pub line: Option<u32>,
    /// How many native frames are outside it. The last of them is the evaluator that runs it, unless that is missing.
    /// It is never less than its caller's.
    pub depth: u16,
}

/// Some Python frames, named by the innermost. Comparing two takes constant time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PythonStack(pub(in crate::stack) Option<Interned<PythonFrame>>);

impl PythonStack {
    /// Whether it has no frames.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// How many frames it has.
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |innermost| usize::from(innermost.index) + 1)
    }

    /// Its frames, innermost first.
    pub fn iter(&self) -> impl Iterator<Item = &PythonFrame> + Clone {
        iter::successors(self.0.as_deref(), |frame| frame.callers.0.as_deref())
    }

    /// Whether both run the same lines, by whichever native frames.
    pub(crate) fn has_lines_of(&self, other: &Self) -> bool {
        self.iter().map(|it| (&it.function, it.line)).eq(other.iter().map(|it| (&it.function, it.line)))
    }
}
