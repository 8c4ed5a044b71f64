//! The figures that are kept for a domain and for each of its stacks.

/// Some blocks, and their size together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub bytes: u64,
    pub count: u64,
}

// The sizes come from the traced process, so the arithmetic must not be able to panic.
impl Amount {
    pub fn remove(&mut self, other: Self) {
        (self.bytes, self.count) =
            (self.bytes.saturating_sub(other.bytes), self.count.saturating_sub(other.count));
    }

    pub fn add(&mut self, other: Self) {
        (self.bytes, self.count) =
            (self.bytes.saturating_add(other.bytes), self.count.saturating_add(other.count));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub live: Amount,
    /// Live at the last moment at which the domain was at its highest.
    pub peak: Amount,
    pub allocated: Amount,
    /// Freed by the thread that allocated it, with at most one other allocation of that thread's in between.
    pub temporary: Amount,
    pub failed: u64,
}

impl Counters {
    /// Adds the figures of another stack of the same domain.
    pub fn add(&mut self, other: &Self) {
        let mut peak = self.peak;
        peak.add(other.peak);
        self.fold(other);
        self.peak = peak;
    }

    /// Adds another process's figures. Their peaks were at different times, so the higher one stands.
    pub fn fold(&mut self, other: &Self) {
        self.live.add(other.live);
        self.allocated.add(other.allocated);
        self.temporary.add(other.temporary);
        self.failed += other.failed;
        if other.peak.bytes > self.peak.bytes {
            self.peak = other.peak;
        }
    }
}
