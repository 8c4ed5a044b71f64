//! Choosing the callers into which the smallest stacks are merged.
//!
//! Read from the outermost frame, the stacks form a tree. A small stack goes up that tree until it comes to a caller
//! under which enough has gathered to be worth an account. If enough has gathered at its call site too, it keeps that
//! frame, so that the line which holds the memory is still named.

use std::cmp::Reverse;

use super::{Frame, Innermost, PythonFrame, PythonStack, Stack, StackRef, StackStore};
use crate::ledger::MergePlan;

/// No domain is merged down to fewer accounts than this.
const FEWEST_ACCOUNTS: usize = 32;

/// The highest limit on each of `counts` that leaves at most half of their sum, or else [`FEWEST_ACCOUNTS`].
pub fn limit_that_halves(mut counts: Vec<usize>) -> usize {
    counts.sort_unstable();
    let mut room = counts.iter().sum::<usize>() / 2;
    for (index, &count) in counts.iter().enumerate() {
        let share = room / (counts.len() - index);
        if count > share {
            return share.max(FEWEST_ACCOUNTS);
        }
        room -= count;
    }
    FEWEST_ACCOUNTS
}

/// Brings each domain down to about `limit` accounts: half of them for its largest stacks, and half for merged ones.
pub struct Merger<'a> {
    pub limit: usize,
    /// Takes the merged stacks.
    pub stacks: &'a mut StackStore,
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
    stack: &'a StackRef,
    size: u64,
    /// The frames that are its call site, and so no part of the tree.
    site: Innermost,
    /// The next of its native frames, outermost first, and its next Python frame. Finding either in the tree takes a walk.
    native: &'a [Frame],
    python: Option<&'a PythonFrame>,
    next: Option<Step>,
    is_settled: bool,
}

impl<'a> Small<'a> {
    fn new(index: usize, stack: &'a StackRef, size: u64) -> Self {
        let site =
            stack.merged.unwrap_or(Innermost { native: 1, python: u8::from(!stack.python.is_empty()) });
        Self {
            index,
            stack,
            size: size.max(1),
            site,
            native: &[],
            python: None,
            next: None,
            is_settled: false,
        }
    }

    /// Only stacks with the same key can be merged. The outermost frame of one that was cut is not the root.
    fn key(&self, with_site: bool) -> impl Ord + use<> {
        let stack = self.stack;
        let native = (with_site && self.site.native > 0).then(|| stack.frames().next()).flatten();
        let python = stack.python.iter().next().filter(|_| with_site && self.site.python > 0);
        (stack.cut, stack.guessed, native.map(|frame| frame.0), python.map(Step::python))
    }

    /// Goes past its next frame, if it has one. `depth` is the outermost place, or where its last step has led.
    fn step(&mut self, depth: Depth) -> Option<Step> {
        let stack = self.stack;
        if depth.native + depth.python == 0 {
            self.native = &[];
            self.python = None;
        }
        if self.python.is_none() && depth.python + usize::from(self.site.python) < stack.python.len() {
            self.python = stack.python.iter().nth(stack.python.len() - 1 - depth.python);
        }
        // The evaluator that runs it has been passed.
        if let Some(frame) = self.python.take_if(|frame| usize::from(frame.depth) <= depth.native) {
            return Some(Step::python(frame));
        }
        if depth.native + usize::from(self.site.native) >= stack.depth() {
            return None;
        }
        if self.native.is_empty() {
            let (start, run) = stack.runs().find(|&(start, _)| start <= depth.native)?;
            self.native = &run[depth.native - start..];
        }
        self.native.split_off_first().map(|frame| Step::Native(frame.0))
    }

    /// What stands for the stacks that are merged at `depth`, of which this is one.
    fn merged(&self, depth: Depth, with_site: bool, store: &mut StackStore) -> StackRef {
        let stack = self.stack;
        let site = if with_site { self.site } else { Innermost::default() };
        let mut frames = Vec::from_iter(stack.frames());
        frames.drain(site.native.into()..frames.len() - depth.native);
        frames.reverse();
        let first_dropped = stack.python.iter().find(|frame| frame.callers.len() == depth.python);
        let callers: PythonStack = first_dropped.map_or(&stack.python, |frame| &frame.callers).clone();
        let python = match stack.python.iter().next().filter(|_| site.python > 0) {
            Some(own) => store.python_frame(callers, own.function.clone(), own.line, depth.native as u16),
            None => callers,
        };
        let Stack { cut, guessed, .. } = **stack;
        store.intern(&frames, Stack { python, cut, guessed, merged: Some(site), ..Stack::default() })
    }
}

struct Search<'a> {
    /// What has to gather under a caller.
    threshold: u64,
    with_site: bool,
    store: &'a mut StackStore,
    targets: Vec<Option<StackRef>>,
}

fn unsettled_size(stacks: &[Small]) -> u64 {
    stacks.iter().filter(|it| !it.is_settled).fold(0, |sum, it| sum.saturating_add(it.size))
}

impl Search<'_> {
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
            let caller = caller.get_or_insert_with(|| small.merged(depth, self.with_site, self.store));
            self.targets[small.index] = Some(caller.clone());
        }
    }
}

impl MergePlan<StackRef> for Merger<'_> {
    fn applies_to(&self, accounts: usize) -> bool {
        accounts > self.limit
    }

    fn targets(&mut self, stacks: &[(&StackRef, u64)]) -> Vec<Option<StackRef>> {
        let half = (self.limit / 2).max(1);
        // One with no frames stands for something else, such as the blocks that we never saw.
        let real =
            stacks.iter().enumerate().filter(|(_, (stack, _))| stack.merged.is_some() || stack.depth() > 0);
        let mut small: Vec<_> = real.map(|(index, &(stack, size))| Small::new(index, stack, size)).collect();
        small.sort_unstable_by_key(|it| (it.stack.merged.is_some(), Reverse(it.size), it.index));
        small.drain(..half.min(small.partition_point(|it| it.stack.merged.is_none())));

        let threshold = unsettled_size(&small).div_ceil(half as u64);
        let mut search =
            Search { threshold, with_site: true, store: self.stacks, targets: vec![None; stacks.len()] };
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
    use crate::stack::Function;

    /// From the outermost frame.
    fn native(store: &mut StackStore, frames: &[u64], python: PythonStack) -> StackRef {
        let frames = Vec::from_iter(frames.iter().map(|&frame| Frame(frame)));
        store.intern(&frames, Stack { python, ..Stack::default() })
    }

    fn targets(store: &mut StackStore, limit: usize, stacks: &[(StackRef, u64)]) -> Vec<Option<StackRef>> {
        let sizes: Vec<_> = stacks.iter().map(|(stack, size)| (stack, *size)).collect();
        Merger { limit, stacks: store }.targets(&sizes)
    }

    /// From the innermost frame.
    fn frames(stack: &StackRef) -> Vec<u64> {
        stack.frames().map(|frame| frame.0).collect()
    }

    #[test]
    fn the_domains_with_the_most_accounts_give_up_the_most() {
        assert_eq!(limit_that_halves(vec![100, 9000, 900]), 4000);
        assert_eq!(limit_that_halves(vec![1000; 4]), 500);
        assert_eq!([limit_that_halves(vec![3; 1000]), limit_that_halves(Vec::new())], [FEWEST_ACCOUNTS; 2]);
    }

    #[test]
    fn the_largest_stay_whole_and_the_rest_go_to_a_few_of_their_own_callers() {
        let store = &mut StackStore::default();
        let path =
            |seed| Vec::from_iter([1, 2].into_iter().chain((0..12).map(|depth| 10 + mix(seed, depth) % 3)));
        let stacks =
            Vec::from_iter((1..=5000).map(|seed| (native(store, &path(seed), PythonStack::default()), seed)));
        let found = targets(store, 100, &stacks);
        assert!(found[4950..].iter().all(Option::is_none));
        let callers: hashbrown::HashSet<_> = found[..4950].iter().map(|it| it.clone().unwrap()).collect();
        assert!((15..=53).contains(&callers.len()), "{}", callers.len());
        for ((stack, _), target) in stacks.iter().zip(&found[..4950]) {
            let target = target.as_ref().unwrap();
            assert_eq!(target.merged, Some(Innermost { native: 1, python: 0 }));
            assert_eq!(frames(target)[0], frames(stack)[0]);
            assert!(frames(stack).ends_with(&frames(target)[1..]));
        }
        // What is left over at each of the three call sites.
        assert!(callers.iter().filter(|it| it.depth() < 3).count() <= 3);
    }

    #[test]
    fn python_frames_in_one_evaluator_are_callers_too() {
        let store = &mut StackStore::default();
        let mut stack = |innermost: u64, names: [&str; 3], size| {
            let python = names.iter().rev().fold(PythonStack::default(), |callers, &name| {
                let function = store.functions.intern(Function { name: name.into(), file: "job.py".into() });
                store.python_frame(callers, function, Some(1), 2)
            });
            (native(store, &[1, 2, innermost], python), size)
        };
        let huge = stack(3, ["huge", "other", "main"], 1000);
        let two_lines =
            [huge.clone(), stack(4, ["a", "load", "main"], 1), stack(5, ["b", "load", "main"], 1)];
        let one_line = [huge, stack(4, ["leaf", "a", "main"], 1), stack(4, ["leaf", "b", "main"], 1)];
        let python = |stack: &StackRef| {
            Vec::from_iter(stack.python.iter().map(|it| format!("{} {}", it.function.name, it.depth)))
        };

        let found = targets(store, 2, &two_lines);
        let caller = found[1].as_ref().unwrap();
        assert_eq!(frames(caller), [2, 1]);
        assert_eq!(python(caller), ["load 2", "main 2"]);
        assert!(found[0].is_none() && found[2].as_ref() == Some(caller));

        let merged = targets(store, 2, &one_line).swap_remove(1).unwrap();
        assert_eq!(frames(&merged), [4, 2, 1]);
        assert_eq!(python(&merged), ["leaf 2", "main 2"]);
    }
}
