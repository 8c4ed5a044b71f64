//! The figures that are kept for a domain and for each of its stacks.

/// Some blocks, and their size together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    /// Their size together.
    pub bytes: u64,
    /// How many they are.
    pub count: u64,
}

// The sizes come from the traced process, so the arithmetic must not be able to panic.
impl Amount {
    pub(crate) fn remove(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_sub(other.bytes);
        self.count = self.count.saturating_sub(other.count);
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.count = self.count.saturating_add(other.count);
    }
}

/// The figures of a domain, or of one stack in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Allocated and not freed.
    pub live: Amount,
    /// Live at the last moment at which the domain was at its highest.
    pub peak: Amount,
    /// All that has been allocated, whether or not it was freed.
    pub allocated: Amount,
    /// Freed by the thread that allocated it, with at most one other allocation of that thread's in between.
    pub temporary: Amount,
    /// How many calls returned no memory.
    pub failed: u64,
}

impl Counters {
    /// Adds the figures of another stack of the same domain.
    pub(crate) fn add(&mut self, other: &Self) {
        let mut peak = self.peak;
        peak.add(other.peak);
        self.fold(other);
        self.peak = peak;
    }

    /// Adds another process's figures. Their peaks were at different times, so the higher one stands.
    pub(crate) fn fold(&mut self, other: &Self) {
        self.live.add(other.live);
        self.allocated.add(other.allocated);
        self.temporary.add(other.temporary);
        self.failed += other.failed;
        if other.peak.bytes > self.peak.bytes {
            self.peak = other.peak;
        }
    }
}
