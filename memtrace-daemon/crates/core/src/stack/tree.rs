//! Finding a stack in the tree of native frames, adding it there, and dropping it.

use std::hash::BuildHasher;

use hashbrown::DefaultHashBuilder;

use super::{Frame, Path, Stack, StackRef, frames::Ending};
use crate::index::Index;

/// Where a stack leaves its parent, and how it goes on.
#[derive(PartialEq, Eq, Hash)]
struct Fork<'a> {
    parent: Option<&'a StackRef>,
    shared: usize,
    next: Next<'a>,
}

#[derive(PartialEq, Eq, Hash)]
enum Next<'a> {
    Frame(Frame),
    /// It has no more native frames.
    End(Ending<'a>),
}

impl<'a> Fork<'a> {
    fn of(stack: &'a StackRef) -> Self {
        let next = stack.own().first().map_or_else(|| Next::End(stack.ending()), |&it| Next::Frame(it));
        Self { parent: stack.parent.as_ref(), shared: stack.shared.into(), next }
    }
}

/// Every stack, by its fork. No two have the same one, so each sequence of frames has one place in the tree.
#[derive(Default)]
pub struct Tree {
    /// Each comes after its parent.
    stacks: Vec<StackRef>,
    index: Index,
    hasher: DefaultHashBuilder,
    weight: usize,
}

impl Tree {
    /// The stack with these native `frames`, outermost first, that is otherwise like `stack`. The search starts where
    /// they leave `path`, which is moved to them.
    pub fn intern(&mut self, path: &mut Path, frames: &[Frame], stack: Stack) -> StackRef {
        let mut depth = common_length(&path.frames, frames);
        path.truncate(depth);
        loop {
            let branch = path.branches.last();
            if let Some(branch) = branch {
                depth += common_length(&branch.own()[depth - usize::from(branch.shared)..], &frames[depth..]);
                if depth == frames.len() && depth == branch.depth() && branch.ending() == stack.ending() {
                    path.frames.extend_from_slice(&frames[path.frames.len()..]);
                    return branch.clone();
                }
            }
            let next = frames.get(depth).map_or_else(|| Next::End(stack.ending()), |&it| Next::Frame(it));
            let fork = Fork { parent: branch, shared: depth, next };
            let hash = self.hasher.hash_one(&fork);
            let place = self.index.find(hash, |place| Fork::of(&self.stacks[place as usize]) == fork);
            let found = match place.map(|place| &self.stacks[place as usize]) {
                Some(found) if depth < frames.len() => {
                    path.branches.push(found.clone());
                    continue;
                }
                Some(found) => found.clone(),
                None => {
                    let stack = Stack { parent: branch.cloned(), shared: depth as u16, ..stack };
                    self.add(hash, StackRef::new(stack, &frames[depth..]))
                }
            };
            path.branches.push(found.clone());
            path.frames.extend_from_slice(&frames[path.frames.len()..]);
            return found;
        }
    }

    fn add(&mut self, hash: u64, stack: StackRef) -> StackRef {
        self.weight += stack.weight();
        let place = self.stacks.len() as u32;
        self.stacks.push(stack.clone());
        if self.index.has_room_for(place) {
            self.index.insert(hash, place);
        } else {
            self.rebuild_index();
        }
        stack
    }

    #[cold]
    fn rebuild_index(&mut self) {
        let hashes = self.stacks.iter().map(|stack| self.hasher.hash_one(Fork::of(stack)));
        self.index = Index::new(self.stacks.len(), hashes.zip(0..));
    }

    pub fn len(&self) -> usize {
        self.stacks.len()
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Drops the stacks that nothing refers to, and that no other branches off.
    pub fn sweep(&mut self) {
        let before = self.stacks.len();
        // Newest first, so that a stack's branches have gone when it has its turn.
        self.stacks.reverse();
        for unused in self.stacks.extract_if(.., |stack| stack.references() == 1) {
            self.weight -= unused.weight();
        }
        self.stacks.reverse();
        if self.stacks.len() < before {
            self.stacks.shrink_to(2 * self.stacks.len());
            self.rebuild_index();
        }
    }
}

fn common_length(a: &[Frame], b: &[Frame]) -> usize {
    // Eight frames at a time, with no branch between them.
    let differ =
        |(a, b): (&[Frame; 8], &[Frame; 8])| a.iter().zip(b).fold(0, |bits, (a, b)| bits | (a.0 ^ b.0)) != 0;
    let whole = 8 * a.as_chunks().0.iter().zip(b.as_chunks().0).take_while(|&pair| !differ(pair)).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::stack::distinct_frames;

    #[test]
    fn a_stack_holds_only_the_frames_that_it_does_not_share() {
        let mut tree = Tree::default();
        let mut intern = |frames: &[u64]| {
            tree.intern(
                &mut Path::default(),
                &Vec::from_iter(frames.iter().map(|&it| Frame(it))),
                Stack::default(),
            )
        };
        let stacks = [&[1, 2, 3, 4][..], &[1, 2, 5, 6], &[1, 2, 5, 7], &[1, 2]].map(&mut intern);
        assert_eq!(stacks.map(|stack| stack.own().len()), [4, 2, 1, 0]);
    }

    #[test]
    fn the_common_length_is_found_wherever_two_lists_differ_or_end() {
        let whole = Vec::from_iter((0..20).map(Frame));
        for at in 0..20 {
            let mut other = whole.clone();
            other[at] = Frame(99);
            assert_eq!([common_length(&whole, &other), common_length(&whole[..at], &whole)], [at; 2]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn equal_frames_give_one_stack_from_any_path_and_across_sweeps(
            steps in vec((vec(0..3u64, 0..7), any::<bool>(), 0..3usize, 0..10u8), 1..120),
        ) {
            let mut tree = Tree::default();
            let mut paths: [Path; 3] = Default::default();
            let mut reader = Path::default();
            let mut held = HashMap::new();
            for (frames, guessed, path, fate) in steps {
                let frames = Vec::from_iter(frames.into_iter().map(Frame));
                let stack = tree.intern(&mut paths[path], &frames, Stack { guessed, ..Stack::default() });
                prop_assert!(stack.frames().eq(frames.iter().rev().copied()) && stack.guessed == guessed);
                let common = common_length(reader.frames(), &frames);
                prop_assert_eq!(reader.move_to(&stack).native, common);
                prop_assert_eq!(reader.frames(), &frames[..]);
                let key = (frames, guessed);
                prop_assert_eq!(&*held.entry(key.clone()).or_insert(stack.clone()), &stack);
                drop(stack);
                match fate {
                    0 => tree.sweep(),
                    1..5 => drop(held.remove(&key)),
                    _ => {}
                }
            }
            let expected = held.keys().flat_map(|(frames, _)| frames).copied().collect();
            prop_assert_eq!(distinct_frames(held.values()), expected);
            drop((paths, reader, held));
            tree.sweep();
            prop_assert_eq!((tree.len(), tree.weight()), (0, 0));
        }
    }
}
