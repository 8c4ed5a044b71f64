//! Keeping each Python frame, and each function's name, once, however many processes have it.

use std::{
    hash::{Hash, Hasher},
    ops::Deref,
    sync::Arc,
};

use hashbrown::HashSet;

/// An interned value. Comparing and hashing one takes constant time.
#[derive(Debug)]
pub struct Interned<T>(Arc<T>);

impl<T> Interned<T> {
    /// A number that no other value has while this one lives.
    pub fn address(&self) -> u64 {
        Arc::as_ptr(&self.0) as u64
    }
}

impl<T> Clone for Interned<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Interned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> PartialEq for Interned<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> Eq for Interned<T> {}

impl<T> Hash for Interned<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.address());
    }
}

pub struct Interner<T>(HashSet<Arc<T>>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(HashSet::new())
    }
}

impl<T: Eq + Hash> Interner<T> {
    pub fn intern(&mut self, value: T) -> Interned<T> {
        let known = self.0.get(&value).cloned();
        Interned(known.unwrap_or_else(|| self.0.get_or_insert(Arc::new(value)).clone()))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Drops the values that nothing else refers to. One may refer to another, its `parent`.
    pub fn sweep(&mut self, parent: impl Fn(&T) -> Option<&Interned<T>>) {
        let mut unused = Vec::from_iter(self.0.extract_if(|value| Arc::strong_count(value) == 1));
        while let Some(value) = unused.pop() {
            // The table has one reference to the parent, and this value the other.
            if let Some(parent) = parent(&value).filter(|parent| Arc::strong_count(&parent.0) == 2) {
                unused.extend(self.0.take(&parent.0));
            }
        }
        if self.0.len() < self.0.capacity() / 4 {
            self.0.shrink_to_fit();
        }
    }
}
