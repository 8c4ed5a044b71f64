//! Going from one stack to the next in the time that their differences take.

use hashbrown::HashSet;

use super::{Frame, Interned, PythonFrame, PythonStack, StackRef};

/// How many outer frames of each kind two stacks have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shared {
    /// Of their native frames.
    pub native: usize,
    /// Of their Python frames.
    pub python: usize,
}

/// The frames of one stack as lists, outermost first.
#[derive(Default)]
pub struct Path {
    pub(super) frames: Vec<Frame>,
    /// The stacks that hold those frames.
    pub(super) branches: Vec<StackRef>,
    pub(super) python: Vec<Interned<PythonFrame>>,
}

impl Path {
    /// The native frames.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// The Python frames.
    pub fn python(&self) -> &[Interned<PythonFrame>] {
        &self.python
    }

    /// Makes it the path of `stack`, and says how much of it has stayed.
    pub fn move_to(&mut self, stack: &StackRef) -> Shared {
        Shared { native: self.reach(stack, stack.depth()), python: self.reach_python(&stack.python) }
    }

    /// Keeps only the outermost native frames.
    pub(super) fn truncate(&mut self, depth: usize) {
        self.frames.truncate(depth);
        while self.branches.pop_if(|branch| usize::from(branch.shared) >= depth).is_some() {}
    }

    /// Goes to the first `depth` native frames of `branch`. Returns how many have stayed.
    fn reach(&mut self, branch: &StackRef, depth: usize) -> usize {
        while let Some(left) = self.branches.pop_if(|it| it.shared >= branch.shared && it != branch) {
            self.frames.truncate(left.shared.into());
        }
        let start = usize::from(branch.shared);
        let stayed = if self.branches.last() == Some(branch) {
            self.frames.truncate(depth);
            self.frames.len()
        } else {
            let stayed = branch.parent.as_ref().map_or(0, |parent| self.reach(parent, start));
            self.branches.push(branch.clone());
            stayed
        };
        self.frames.extend_from_slice(&branch.own()[self.frames.len() - start..depth - start]);
        stayed
    }

    fn reach_python(&mut self, stack: &PythonStack) -> usize {
        self.python.truncate(stack.len());
        let Some(frame) = &stack.0 else { return 0 };
        if self.python.last() == Some(frame) {
            return stack.len();
        }
        let stayed = self.reach_python(&frame.callers);
        self.python.push(frame.clone());
        stayed
    }
}

/// The native frames that any of the stacks has.
pub fn distinct_frames<'a>(stacks: impl Iterator<Item = &'a StackRef>) -> HashSet<Frame> {
    let mut frames = HashSet::new();
    let mut path = Path::default();
    for stack in stacks {
        let stayed = path.reach(stack, stack.depth());
        frames.extend(&path.frames[stayed..]);
    }
    frames
}
