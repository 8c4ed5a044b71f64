//! Keeping each stack once, however many processes have it.

use std::{
    hash::{Hash, Hasher},
    ops::Deref,
    sync::Arc,
};

use hashbrown::HashSet;

use super::Stack;

/// An interned stack. Comparing and hashing one takes constant time.
#[derive(Clone, Debug)]
pub struct StackRef(Arc<Stack>);

impl Deref for StackRef {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.0
    }
}

impl PartialEq for StackRef {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for StackRef {}

impl Hash for StackRef {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_usize(Arc::as_ptr(&self.0) as usize);
    }
}

#[derive(Default)]
pub struct Interner(HashSet<Arc<Stack>>);

impl Interner {
    pub fn intern(&mut self, stack: Stack) -> StackRef {
        let known = self.0.get(&stack).cloned();
        StackRef(known.unwrap_or_else(|| self.0.get_or_insert(Arc::new(stack)).clone()))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Drops the stacks that nothing else refers to.
    pub fn sweep(&mut self) {
        self.0.retain(|stack| Arc::strong_count(stack) > 1);
    }
}
