//! Choosing the callers into which the smallest stacks are merged.
//!
//! Read from the outermost frame, the stacks form a tree. A small stack goes up that tree until it comes to a caller
//! under which enough has gathered to be worth an account. If enough has gathered at its call site too, it keeps that
//! frame, so that the line which holds the memory is still named.

use std::cmp::Reverse;

use super::{Innermost, PythonFrame, Stack, StackRef};
use crate::ledger::MergePlan;

/// Brings each domain down to about `limit` accounts: half of them for its largest stacks, and half for merged ones.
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

impl Step {
    fn python(frame: &PythonFrame) -> Self {
        Self::Python(frame.function.address(), frame.line)
    }
}

impl Depth {
    fn after(self, step: Step) -> Self {
        match step {
            Step::Native(_) => Self { native: self.native + 1, ..self },
            Step::Python(..) => Self { python: self.python + 1, ..self },
        }
    }
}

struct Small<'a> {
    index: usize,
    stack: &'a Stack,
    size: u64,
    /// The frames that are its call site, and so no part of the tree.
    site: Innermost,
    next: Option<Step>,
    is_settled: bool,
}

impl<'a> Small<'a> {
    fn new(index: usize, stack: &'a Stack, size: u64) -> Self {
        let site =
            stack.merged.unwrap_or(Innermost { native: 1, python: u8::from(!stack.python.is_empty()) });
        Self { index, stack, size: size.max(1), site, next: None, is_settled: false }
    }

    /// Only stacks with the same key can be merged. The outermost frame of one that was cut is not the root.
    fn key(&self, with_site: bool) -> impl Ord + use<> {
        let stack = self.stack;
        let native = (with_site && self.site.native > 0).then(|| stack.frames[0].0);
        let python = (with_site && self.site.python > 0).then(|| Step::python(&stack.python[0]));
        (stack.cut, stack.guessed, native, python)
    }

    /// Its next frame, if it goes on.
    fn step(&self, depth: Depth) -> Option<Step> {
        let Stack { frames, python, .. } = self.stack;
        let native_left = frames.len() - depth.native;
        match python[self.site.python.into()..python.len() - depth.python].last() {
            // The evaluator that runs it has been passed.
            Some(frame) if usize::from(frame.inside) >= native_left => Some(Step::python(frame)),
            _ => frames[self.site.native.into()..native_left].last().map(|frame| Step::Native(frame.0)),
        }
    }

    /// What stands for the stacks that are merged at `depth`, of which this is one.
    fn merged(&self, depth: Depth, with_site: bool) -> Stack {
        let stack = self.stack;
        let site = if with_site { self.site } else { Innermost::default() };
        let first_caller = stack.frames.len() - depth.native;
        let frames = [&stack.frames[..site.native.into()], &stack.frames[first_caller..]].concat();
        let dropped = (first_caller - usize::from(site.native)) as u16;
        let own = stack.python[..site.python.into()]
            .iter()
            .map(|it| PythonFrame { inside: site.native.into(), ..it.clone() });
        let callers = stack.python[stack.python.len() - depth.python..].iter();
        let python = own.chain(callers.map(|it| PythonFrame { inside: it.inside - dropped, ..it.clone() }));
        Stack { merged: Some(site), ..Stack::new(frames.into(), python.collect(), stack.cut, stack.guessed) }
    }
}

struct Search<'a, F> {
    /// What has to gather under a caller.
    threshold: u64,
    with_site: bool,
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
        stacks.iter_mut().for_each(|it| it.next = it.step(depth));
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
            let caller = caller.get_or_insert_with(|| (self.intern)(small.merged(depth, self.with_site)));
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
        // One with no frames stands for something else, such as the blocks that we never saw.
        let real = stacks
            .iter()
            .enumerate()
            .filter(|(_, (stack, _))| stack.merged.is_some() || !stack.frames.is_empty());
        let mut small: Vec<_> = real.map(|(index, &(stack, size))| Small::new(index, stack, size)).collect();
        small.sort_unstable_by_key(|it| (it.stack.merged.is_some(), Reverse(it.size), it.index));
        small.drain(..half.min(small.partition_point(|it| it.stack.merged.is_none())));

        let threshold = unsettled_size(&small).div_ceil(half as u64);
        let mut search = Search {
            threshold,
            with_site: true,
            intern: &mut self.intern,
            targets: vec![None; stacks.len()],
        };
        for with_site in [true, false] {
            search.with_site = with_site;
            small.sort_by_cached_key(|it| it.key(with_site));
            for tree in small.chunk_by_mut(|a, b| a.key(with_site) == b.key(with_site)) {
                if !with_site || unsettled_size(tree) >= threshold {
                    search.visit(tree, Depth::default());
                    search.settle(tree, Depth::default());
                }
            }
            small.retain(|it| !it.is_settled);
        }
        search.targets
    }
}

#[cfg(test)]
mod tests {
    use memtrace_common::hash::mix;

    use super::*;
    use crate::stack::{Frame, Function, Interner};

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
        assert!((15..=53).contains(&callers.len()), "{}", callers.len());
        for (stack, target) in &found[..4950] {
            let target = target.as_ref().unwrap();
            assert_eq!(
                (target.merged, target.frames[0]),
                (Some(Innermost { native: 1, python: 0 }), stack.frames[0])
            );
            assert!(stack.frames.ends_with(&target.frames[1..]));
        }
        // What is left over at each of the three call sites.
        assert!(callers.iter().filter(|it| it.frames.len() < 3).count() <= 3);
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

        let same_line = ["a", "b"].map(|between| (stack(4, ["leaf", between, "main"]), 1));
        let found =
            targets(2, [(stack(3, ["huge", "other", "main"]), 1000)].into_iter().chain(same_line).collect());
        let merged = found[1].1.as_ref().unwrap();
        let python: Vec<_> = merged.python.iter().map(|it| (&*it.function.name, it.inside)).collect();
        assert_eq!((&*merged.frames, python), (&[4, 2, 1].map(Frame)[..], vec![("leaf", 1), ("main", 1)]));
    }
}
