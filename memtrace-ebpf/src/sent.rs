//! Which stacks and code objects the daemon has been sent, for each image.
//!
//! This is a direct-mapped cache: an id that another has evicted is simply sent again.

use core::ptr::{read_volatile, write_volatile};

use aya_ebpf::{macros::map, maps::Array};
use memtrace_common::hash::mix;

use crate::maps::sent_epoch;

const SLOTS: u32 = 262_144;

#[map]
static SENT: Array<u64> = Array::with_max_entries(SLOTS, 0);

/// The slot of the cache that one id belongs in.
pub struct SentSlot {
    slot: *mut u64,
    tag: u64,
}

impl SentSlot {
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

    /// Marks the id as sent. Its records must be in the ring already, since other threads now refer to it at once.
    #[inline(always)]
    pub fn mark(&self) {
        // SAFETY: it points into the map.
        unsafe { write_volatile(self.slot, self.tag) }
    }
}
