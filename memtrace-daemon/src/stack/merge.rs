//! Choosing the callers into which the smallest stacks are merged.
//!
//! Read from the outermost frame, the stacks form a tree. A small stack goes up that tree until it comes to a caller
//! under which enough has gathered to be worth an account.

use super::{PythonFrame, Stack, StackRef};
use crate::ledger::MergePlan;

/// Brings each domain down to about `limit` accounts: half of them for its largest stacks, and half for callers.
pub struct Merger<F> {
    pub limit: usize,
    pub intern: F,
}

/// How many of a stack's outermost frames of each kind lead to a place in the tree.
#[derive(Clone, Copy, Default)]
struct Depth {
    native: usize,
    python: usize,
}

/// A frame, as a branch of the tree.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Native(u64),
    Python(u64, Option<u32>),
}

impl Depth {
    /// The stack's next frame, if it goes on.
    fn step(self, stack: &Stack) -> Option<Step> {
        let native_left = stack.frames.len() - self.native;
        match stack.python[..stack.python.len() - self.python].last() {
            // The evaluator that runs it has been passed.
            Some(frame) if usize::from(frame.inside) >= native_left => {
                Some(Step::Python(frame.function.address(), frame.line))
            }
            _ => stack.frames[..native_left].last().map(|frame| Step::Native(frame.0)),
        }
    }

    fn after(self, step: Step) -> Self {
        match step {
            Step::Native(_) => Self { native: self.native + 1, ..self },
            Step::Python(..) => Self { python: self.python + 1, ..self },
        }
    }

    /// What stands for the stacks that are merged here, of which `stack` is one.
    fn caller(self, stack: &Stack) -> Stack {
        let dropped = stack.frames.len() - self.native;
        let python = stack.python[stack.python.len() - self.python..].iter();
        let python =
            python.map(|frame| PythonFrame { inside: frame.inside - dropped as u16, ..frame.clone() });
        Stack {
            merged: true,
            ..Stack::new(stack.frames[dropped..].into(), python.collect(), stack.cut, stack.guessed)
        }
    }
}

struct Small<'a> {
    index: usize,
    stack: &'a Stack,
    size: u64,
    next: Option<Step>,
    is_settled: bool,
}

struct Search<'a, F> {
    /// What has to gather under a caller.
    threshold: u64,
    intern: &'a mut F,
    targets: Vec<Option<StackRef>>,
}

fn unsettled_size(stacks: &[Small]) -> u64 {
    stacks.iter().filter(|it| !it.is_settled).fold(0, |sum, it| sum.saturating_add(it.size))
}

impl<F: FnMut(Stack) -> StackRef> Search<'_, F> {
    /// `stacks` have the same frames down to `depth`. Those that are not settled here are left to the callers.
    fn visit(&mut self, stacks: &mut [Small], depth: Depth) {
        if unsettled_size(stacks) < self.threshold {
            return;
        }
        if let [alone] = stacks {
            alone.is_settled = true;
            return;
        }
        stacks.iter_mut().for_each(|it| it.next = depth.step(it.stack));
        stacks.sort_unstable_by_key(|it| it.next);
        for branch in stacks.chunk_by_mut(|a, b| a.next == b.next) {
            if let Some(step) = branch[0].next {
                self.visit(branch, depth.after(step));
            }
        }
        if unsettled_size(stacks) >= self.threshold {
            self.settle(stacks, depth);
        }
    }

    fn settle(&mut self, stacks: &mut [Small], depth: Depth) {
        let mut caller = None;
        for small in stacks.iter_mut().filter(|it| !it.is_settled) {
            small.is_settled = true;
            let caller = caller.get_or_insert_with(|| (self.intern)(depth.caller(small.stack)));
            self.targets[small.index] = Some(caller.clone());
        }
    }
}

impl<F: FnMut(Stack) -> StackRef> MergePlan<StackRef> for Merger<F> {
    fn applies_to(&self, accounts: usize) -> bool {
        accounts > self.limit
    }

    fn targets(&mut self, stacks: &[(&StackRef, u64)]) -> Vec<Option<StackRef>> {
        let half = (self.limit / 2).max(1);
        let all = stacks.iter().enumerate();
        let all = all.map(|(index, &(stack, size))| Small {
            index,
            stack,
            size: size.max(1),
            next: None,
            is_settled: false,
        });
        // One with no frames stands for something else, such as the blocks that we never saw.
        let mut small: Vec<_> = all.filter(|it| it.stack.merged || !it.stack.frames.is_empty()).collect();
        small.sort_unstable_by_key(|it| (it.stack.merged, std::cmp::Reverse(it.size), it.index));
        small.drain(..half.min(small.partition_point(|it| !it.stack.merged)));

        let threshold = unsettled_size(&small).div_ceil(half as u64);
        let mut search = Search { threshold, intern: &mut self.intern, targets: vec![None; stacks.len()] };
        // The outermost frame of a stack that was cut is not the root.
        small.sort_unstable_by_key(|it| (it.stack.cut, it.stack.guessed));
        for tree in
            small.chunk_by_mut(|a, b| (a.stack.cut, a.stack.guessed) == (b.stack.cut, b.stack.guessed))
        {
            search.visit(tree, Depth::default());
            search.settle(tree, Depth::default());
        }
        search.targets
    }
}

#[cfg(test)]
mod tests {
    use memtrace_common::hash::mix;

    use super::*;
    use crate::stack::{Frame, Function, intern::Interner};

    /// From the outermost frame.
    fn native(frames: &[u64]) -> Stack {
        Stack::new(frames.iter().rev().map(|&frame| Frame(frame)).collect(), Box::default(), None, false)
    }

    fn targets(limit: usize, stacks: Vec<(Stack, u64)>) -> Vec<(StackRef, Option<StackRef>)> {
        let mut interner = Interner::default();
        let stacks: Vec<_> = stacks.into_iter().map(|(stack, size)| (interner.intern(stack), size)).collect();
        let sizes: Vec<_> = stacks.iter().map(|(stack, size)| (stack, *size)).collect();
        let targets = Merger { limit, intern: |stack| interner.intern(stack) }.targets(&sizes);
        stacks.into_iter().map(|(stack, _)| stack).zip(targets).collect()
    }

    #[test]
    fn the_largest_stay_whole_and_the_rest_go_to_a_few_of_their_own_callers() {
        let path =
            |seed| Vec::from_iter([1, 2].into_iter().chain((0..12).map(|depth| 10 + mix(seed, depth) % 3)));
        let found = targets(100, (0..5000).map(|seed| (native(&path(seed + 1)), 1 + seed)).collect());
        assert!(found[4950..].iter().all(|(_, target)| target.is_none()));
        let callers: hashbrown::HashSet<_> =
            found[..4950].iter().map(|(_, target)| target.clone().unwrap()).collect();
        assert!((15..=51).contains(&callers.len()), "{}", callers.len());
        for (stack, target) in &found[..4950] {
            assert!(target.as_ref().is_some_and(|it| it.merged && stack.frames.ends_with(&it.frames)));
        }
        assert!(callers.iter().filter(|it| it.frames.len() < 2).count() <= 1);
    }

    #[test]
    fn python_frames_in_one_evaluator_are_callers_too() {
        let mut functions = Interner::default();
        let mut stack = |innermost: u64, names: [&str; 3]| {
            let function =
                |name: &str| functions.intern(Function { name: name.into(), file: "job.py".into() });
            let python =
                names.map(function).map(|function| PythonFrame { function, line: Some(1), inside: 1 });
            Stack::new(native(&[1, 2, innermost]).frames, python.into(), None, false)
        };
        let stacks = vec![
            (stack(3, ["huge", "other", "main"]), 1000),
            (stack(4, ["a", "load", "main"]), 1),
            (stack(5, ["b", "load", "main"]), 1),
        ];
        let found = targets(2, stacks);
        let caller = found[1].1.as_ref().unwrap();
        let python: Vec<_> = caller.python.iter().map(|it| (&*it.function.name, it.inside)).collect();
        assert_eq!((&*caller.frames, python), (&[Frame(2), Frame(1)][..], vec![("load", 0), ("main", 0)]));
        assert!(found[0].1.is_none() && found[2].1.as_ref() == Some(caller));
    }
}
