//! The allocator calls that one thread has entered and not yet returned from.
//!
//! A call is known by its *slot*: the stack pointer at its entry, where x86-64 has its return address. That survives what a depth counter would
//! not: `longjmp` skips returns, and a signal handler can allocate in the middle of another allocation.

use bytemuck::{Pod, Zeroable};

use crate::site::{domain, manner};

/// The most calls that a thread can have open in one layer of allocators.
const CAPACITY: usize = 4;

/// An allocator's own frames are smaller than this, and the frame that the kernel pushes for a signal is
/// larger. So a call this close below another comes from the allocator, and not from a handler.
pub const NESTING_DISTANCE: u64 = 1024;

/// CUDA's runtime goes through many frames on its way to the driver, and is never called from a handler.
const CUDA_NESTING_DISTANCE: u64 = 1 << 20;

/// What an entry probe leaves for its return probe.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Call {
    /// The stack pointer at its entry; 0 marks an empty entry.
    pub slot: u64,
    /// The size that was asked for.
    pub size: u64,
    /// The block that is being resized, or 0.
    pub resized: u64,
    /// Where the new block's address will be stored, or 0 if it is returned.
    pub out: u64,
    /// Where it returns to; 0 for a return probe's trampoline.
    pub return_address: u64,
    /// What the size is to be multiplied by, if it is only known on return.
    pub rows: u64,
    /// The block that a nested call has returned and been counted for, so that this call doesn't count it again.
    pub inner: u64,
    /// Its site's [`domain`].
    pub domain: u8,
    /// Its site's [`shape`](crate::site::shape).
    pub shape: u8,
    /// Its site's bits from [`manner`].
    pub manner: u8,
    /// Not 0 if the daemon has been told that the resize has begun.
    pub announced: u8,
    /// One of [`heap`](crate::maps::heap): how it is traced.
    pub mode: u32,
}

/// The open calls, latest first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Calls([Call; CAPACITY]);

impl Calls {
    /// The open call that a call at `slot` would be a part of, such as the realloc that calls
    /// malloc. The caller must check that a `longjmp` has not left that call.
    #[inline(always)]
    pub fn enclosing(&self, slot: u64) -> Option<&Call> {
        let outer = &self.0[0];
        let distance = match outer.domain {
            _ if outer.manner & manner::THROWS != 0 => 0,
            domain::HEAP => NESTING_DISTANCE,
            _ => CUDA_NESTING_DISTANCE,
        };
        (outer.slot.wrapping_sub(slot) < distance).then_some(outer)
    }

    /// The call that was opened last.
    #[inline(always)]
    pub fn latest(&mut self) -> &mut Call {
        &mut self.0[0]
    }

    /// Opens a call. With no room left, the oldest is forgotten: only abandoned calls pile up that high.
    #[inline(always)]
    pub fn enter(&mut self, call: &Call) {
        if self.0[0].slot != 0 && self.0[0].slot != call.slot {
            for index in (1..CAPACITY).rev() {
                self.0[index] = self.0[index - 1];
            }
        }
        self.0[0] = *call;
    }

    /// Closes the call at `slot`, if `matches` accepts it, and moves it to `closed`. False if there is none. Later
    /// calls stay open, since they may be those of another green thread.
    #[inline(always)]
    pub fn leave(&mut self, slot: u64, matches: impl Fn(&Call) -> bool, closed: &mut Call) -> bool {
        let mut found = false;
        for index in 0..CAPACITY {
            if !found && self.0[index].slot == slot && matches(&self.0[index]) {
                (*closed, found) = (self.0[index], true);
            }
            if found {
                match self.0.get(index + 1) {
                    Some(older) if older.slot != 0 => self.0[index] = *older,
                    _ => {
                        self.0[index].slot = 0;
                        break;
                    }
                }
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOT: u64 = 0x7fff_0000;

    fn call(slot: u64, size: u64) -> Call {
        Call { slot, size, ..Call::default() }
    }

    fn leave(calls: &mut Calls, slot: u64) -> Option<Call> {
        let mut closed = Call::default();
        calls.leave(slot, |call| call.return_address == 0, &mut closed).then_some(closed)
    }

    #[test]
    fn a_call_that_can_throw_hides_no_other_and_is_closed_only_by_its_own_return() {
        let mut calls = Calls::zeroed();
        calls.enter(&Call { manner: manner::THROWS, return_address: 7, ..call(SLOT, 1) });
        assert_eq!([calls.enclosing(SLOT), calls.enclosing(SLOT - 96)], [None; 2]);
        assert_eq!(leave(&mut calls, SLOT), None);
        assert!(calls.leave(SLOT, |call| call.return_address == 7, &mut Call::default()));
    }

    fn inside(slot: u64) -> Calls {
        let mut calls = Calls::zeroed();
        calls.enter(&call(slot, 1));
        calls
    }

    #[test]
    fn a_call_returns_once() {
        let mut calls = inside(SLOT);
        assert_eq!(leave(&mut calls, SLOT), Some(call(SLOT, 1)));
        assert_eq!(leave(&mut calls, SLOT), None);
        assert_eq!(calls.enclosing(SLOT), None);
    }

    #[test]
    fn inner_calls_and_tail_calls_are_part_of_the_outer_one() {
        let mut calls = inside(SLOT);
        assert_eq!(calls.enclosing(SLOT), Some(&call(SLOT, 1)));
        assert_eq!(calls.enclosing(SLOT - 96), Some(&call(SLOT, 1)));
        assert_eq!(leave(&mut calls, SLOT - 96), None);
        assert_eq!(leave(&mut calls, SLOT), Some(call(SLOT, 1)));
    }

    #[test]
    fn a_signal_handler_makes_calls_of_its_own_on_either_stack() {
        for handler in [SLOT - 3000, SLOT + 0x10_0000] {
            let mut calls = inside(SLOT);
            assert_eq!(calls.enclosing(handler), None);
            calls.enter(&call(handler, 2));
            assert_eq!(leave(&mut calls, handler), Some(call(handler, 2)));
            assert_eq!(leave(&mut calls, SLOT), Some(call(SLOT, 1)));
        }
    }

    #[test]
    fn abandoned_calls_never_crowd_out_live_ones() {
        let mut calls = Calls::zeroed();
        for abandoned in 1..20 {
            calls.enter(&call(SLOT - abandoned * 4096, 9));
        }
        calls.enter(&call(SLOT, 1));
        calls.enter(&call(SLOT - 3000, 2));
        assert_eq!(leave(&mut calls, SLOT), Some(call(SLOT, 1)));
        assert_eq!(leave(&mut calls, SLOT - 3000), Some(call(SLOT - 3000, 2)));
    }
}
