//! Deciding who counts a call: the recorder, the probes, or, if the heap is sampled, nobody.

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use memtrace_common::{
    PAGE_SIZE,
    maps::heap,
    recorder::{OWNER_DIED, sample_counter, state},
};

use crate::{
    arch::Caller,
    bypass,
    connection::Link,
    thread::{self, Thread},
};

/// A call that the recorder can take.
#[derive(Clone, Copy)]
pub struct Lane {
    pub link: Link,
    pub thread: &'static Thread,
    /// Bits from [`state`].
    pub state: u32,
}

impl Lane {
    /// `None` leaves the call to the probes.
    #[inline(always)]
    pub fn of(link: Link, caller: Caller) -> Option<Self> {
        Self::unless_busy(link, caller, |thread| thread.is_busy(caller))
    }

    /// The same if the heap is sampled, and `None` too where it would take a call to tell. So it needs no stack frame.
    #[inline(always)]
    pub fn sampled(caller: Caller) -> Option<Self> {
        let lane = Self::unless_busy(Link::current()?, caller, Thread::has_mark)?;
        (lane.is_sampled() && lane.thread.has_seed()).then_some(lane)
    }

    #[inline(always)]
    fn unless_busy(link: Link, caller: Caller, is_busy: impl FnOnce(&Thread) -> bool) -> Option<Self> {
        let thread = thread::current();
        let state = link.shared().state.load(Acquire);
        let return_address = caller.return_address();
        // A probed function that ends with a jump to us has a return probe's trampoline, which starts a page, for its caller.
        let may_be_nested =
            bypass::is_allocators_own(return_address) || return_address.is_multiple_of(PAGE_SIZE as u64);
        // Once the daemon has gone, another may attach.
        let is_over =
            state & state::MODE == heap::OFF || link.bulletin().life[0].load(Relaxed) & OWNER_DIED != 0;
        (!may_be_nested && !is_over && !is_busy(thread)).then_some(Self { link, thread, state })
    }

    #[inline(always)]
    pub fn is_sampled(self) -> bool {
        self.state & state::MODE == heap::SAMPLED
    }

    /// Whether the daemon needs the frees of blocks that are no samples.
    #[inline(always)]
    pub fn records_frees(self) -> bool {
        self.state & state::ALL_FREES != 0
    }

    /// Decides at random, with the chance that the probes would give a block of this size.
    #[inline(always)]
    pub fn chooses(self, size: u64) -> bool {
        let scaled = u128::from(self.thread.random(self.link.shared().books))
            * u128::from(self.link.shared().sample_interval);
        ((scaled >> 64) as u64) < size.max(1)
    }

    /// Whether the probes may have the block among their samples, so that they must see it freed.
    #[inline(always)]
    pub fn may_be_sample(self, block: u64) -> bool {
        if self.state & state::HAS_SAMPLES == 0 {
            return false;
        }
        let counter = sample_counter(self.link.shared().books, block);
        self.link
            .counters()
            .is_none_or(|all| (all[counter / 8].load(Relaxed) >> (counter % 8 * 8)) as u8 != 0)
    }
}
