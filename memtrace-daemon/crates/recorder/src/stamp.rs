//! Giving each entry a time by which the daemon can put it in order.
//!
//! Reading the exact clock takes longer than most mallocs. While one thread is the only one to record, and no probe fires
//! in its process, its ring alone has the order. That thread then uses its last time again, until the kernel's next tick.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memtrace_common::recorder::trap_counter;

use crate::{arch, clock, connection::Link};

/// After this many readings of the exact clock, a thread tries whether it is alone.
const READINGS_PER_CLAIM: u32 = 256;

/// In [`Stamper::alone`]: every thread reads the clock.
const NOBODY: u64 = 0;

pub struct Stamper {
    /// The process's thread that may use its time again. Any other that records takes that right away.
    alone: &'static AtomicU64,
    own_id: u64,
    /// Changes when a probe has fired. Without it, no time can be used again.
    traps: Option<&'static AtomicU64>,
    time: u64,
    /// The sum of the coarse clock and of `traps` just before `time`. Neither goes down.
    signs: u64,
    readings: u32,
}

impl Stamper {
    pub fn new(link: Link, alone: &'static AtomicU64, ring: usize) -> Self {
        let traps = link.counters().map(|all| &all[trap_counter(link.shared().books)]);
        Self { alone, own_id: ring as u64 + 1, traps, time: 0, signs: 0, readings: 0 }
    }

    #[inline(always)]
    fn signs(&self) -> Option<u64> {
        let traps = self.traps.filter(|_| self.alone.load(Relaxed) == self.own_id)?;
        Some(clock::coarse().wrapping_add(traps.load(Relaxed)))
    }

    /// No earlier than that of any event in the process which this one can depend on.
    #[inline(always)]
    pub fn next(&mut self) -> u64 {
        match self.signs() {
            Some(signs) if signs == self.signs => self.time,
            signs => self.read_clock(signs),
        }
    }

    /// Later than all that has happened, such as the mapping of a stack's code.
    pub fn exact(&mut self) -> u64 {
        self.read_clock(None)
    }

    #[inline(never)]
    fn read_clock(&mut self, signs: Option<u64>) -> u64 {
        if let Some(signs) = signs {
            self.signs = signs;
        }
        self.readings += 1;
        if self.readings >= READINGS_PER_CLAIM {
            self.readings = 0;
            arch::store_before_clock(self.alone, self.own_id);
        }
        self.time = clock::now();
        // A thread that claims after this load takes a later time than ours.
        let alone = arch::load_after(self.time, self.alone);
        if alone != self.own_id && alone != NOBODY {
            self.alone.store(NOBODY, Relaxed);
        }
        self.time
    }
}
