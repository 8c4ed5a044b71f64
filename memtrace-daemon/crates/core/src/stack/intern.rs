//! Keeping each stack, and each function's name, once, however many processes have it.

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

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|value| &**value)
    }

    /// Drops the values that nothing else refers to.
    pub fn sweep(&mut self) {
        self.0.retain(|value| Arc::strong_count(value) > 1);
    }
}
