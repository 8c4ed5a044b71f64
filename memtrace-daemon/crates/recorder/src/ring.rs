//! Writing one thread's entries into its ring.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memtrace_common::recorder::{OWNER_DIED, Positions, RING_WORDS, entry};

use crate::{arch::probe_point, clock, connection::Link};

/// The daemon is woken each time that this much has been written.
const WAKE_WORDS: u64 = RING_WORDS as u64 / 2;

/// A thread whose ring is full waits for as long as the daemon's last sign of life is no older than this, in nanoseconds.
const PATIENCE: u64 = 500_000_000;

probe_point! {
    /// Its probe wakes the daemon.
    memtrace_wake_daemon()
}

#[repr(C)]
pub struct Ring {
    link: Link,
    words: *mut u64,
    positions: &'static Positions,
    /// As [`Positions::written`], with what has not been committed yet.
    next: u64,
    /// Up to here, there is room and no need to wake the daemon.
    limit: u64,
    /// Where the daemon was last woken.
    woken: u64,
}

impl Ring {
    /// Goes on from the ring's last commit.
    pub fn new(link: Link, index: usize) -> Self {
        let positions = &link.shared().positions[index];
        let next = positions.written.0.load(Relaxed);
        // SAFETY: the index has been checked.
        let words = unsafe { &raw mut (*link.shared).rings[index] }.cast();
        Self { link, words, positions, next, limit: next, woken: positions.read.0.load(Relaxed) }
    }

    /// Makes room for this many words. If the daemon is not running, there may be none.
    #[inline(always)]
    pub fn reserve(&mut self, words: u64) -> bool {
        self.next + words <= self.limit || self.wait_for(words)
    }

    #[cold]
    fn wait_for(&mut self, words: u64) -> bool {
        if self.next.wrapping_sub(self.woken) >= WAKE_WORDS {
            self.woken = self.next;
            memtrace_wake_daemon();
        }
        let bulletin = self.link.bulletin();
        loop {
            let unread = self.next.wrapping_sub(self.positions.read.0.load(Acquire));
            let room = (RING_WORDS as u64).saturating_sub(unread);
            if room >= words {
                self.limit = self.next + room.min(words.max(self.woken + WAKE_WORDS - self.next));
                return true;
            }
            let has_gone = bulletin.life[0].load(Relaxed) & OWNER_DIED != 0;
            if has_gone
                || self.link.shared().state.load(Relaxed) == 0
                || clock::now() > bulletin.heartbeat.load(Relaxed) + PATIENCE
            {
                return false;
            }
            // Sleeping would be a system call. The daemon's threads have a higher priority than this one.
            (0..64).for_each(|_| core::hint::spin_loop());
        }
    }

    /// Counts an event that has found no room.
    #[cold]
    pub fn count_loss(&self) {
        self.link.shared().lost.0.fetch_add(1, Relaxed);
    }

    /// There must be room.
    #[inline(always)]
    pub fn put<const N: usize>(&mut self, words: [u64; N]) {
        self.put_all(words.into_iter());
    }

    #[inline(always)]
    pub fn put_all(&mut self, words: impl Iterator<Item = u64>) {
        let ring = self.words;
        self.next = words.fold(self.next, |next, word| {
            // SAFETY: it lies inside the ring.
            unsafe { ring.add(next as usize % RING_WORDS).write(word) };
            next + 1
        });
    }

    /// Puts bytes, and fills up the last word.
    pub fn put_bytes(&mut self, bytes: &[u8]) {
        let (whole, rest) = bytes.as_chunks();
        self.put_all(whole.iter().map(|word| u64::from_ne_bytes(*word)));
        if !rest.is_empty() {
            self.put([rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))]);
        }
    }

    /// Lets the daemon have what has been put.
    #[inline(always)]
    pub fn commit(&mut self) {
        self.positions.written.0.store(self.next, Release);
    }
}

#[inline(always)]
pub fn first_word(kind: u64, time: u64) -> u64 {
    kind << entry::KIND_SHIFT | time
}
