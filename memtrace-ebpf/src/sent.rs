//! Which stacks and code objects the daemon has been sent, for each image. What is pushed out is sent again.

use core::ptr::{read_volatile, write_volatile};

use aya_ebpf::{macros::map, maps::Array};
use memtrace_common::hash::mix;

use crate::maps::sent_epoch;

const SLOTS: u32 = 262_144;

#[map]
static SENT: Array<u64> = Array::with_max_entries(SLOTS, 0);

/// The place for one id.
pub struct Sent {
    slot: *mut u64,
    tag: u64,
}

impl Sent {
    #[inline(always)]
    pub fn find(id: u64, image: u64) -> Option<Self> {
        let tag = mix(id, image ^ sent_epoch().rotate_left(40));
        Some(Self { slot: SENT.get_ptr_mut(tag as u32 % SLOTS)?, tag })
    }

    #[inline(always)]
    pub fn is_marked(&self) -> bool {
        // SAFETY: it points into the map.
        unsafe { read_volatile(self.slot) == self.tag }
    }

    /// Only once its records are committed, since other threads rely on it from then on.
    #[inline(always)]
    pub fn mark(&self) {
        // SAFETY: it points into the map.
        unsafe { write_volatile(self.slot, self.tag) }
    }
}
