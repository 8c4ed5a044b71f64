//! Each thread's last page fault, which is kept until a page is allocated for it.

use core::ptr::read_volatile;

use aya_ebpf::{macros::map, maps::Array};
use memtrace_common::hash::mix;

use crate::maps::current_ids;

const SLOTS: u32 = 4096;

// The bits of `Fault::error`.
pub const PRESENT: u32 = 1;
pub const WRITE: u32 = 2;
pub const USER: u32 = 4;
/// The page may have been present, or in swap. No processor sets this bit.
pub const MAYBE_PRESENT: u32 = 1 << 30;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Fault {
    pub address: u64,
    pub error: u32,
}

/// On a cache line of its own.
#[repr(C)]
struct Slot {
    fault: Fault,
    /// See [`Fault::check`]; 0 once a page has been allocated for it.
    check: u64,
    _padding: [u64; 5],
}

impl Fault {
    /// A checksum of the fault and its thread. It shows when another thread has overwritten all or part of the slot.
    #[inline(always)]
    fn check(&self, tid: u32) -> u64 {
        mix(self.address, u64::from(self.error) << 32 | u64::from(tid))
    }
}

/// By thread id. Threads that share a slot can cost each other a sample, if they fault at the same moment.
#[map]
static FAULTS: Array<Slot> = Array::with_max_entries(SLOTS, 0);

#[inline(always)]
fn slot_of(tid: u32) -> Option<&'static mut Slot> {
    // SAFETY: it points into the map.
    FAULTS.get_ptr_mut(tid % SLOTS).map(|slot| unsafe { &mut *slot })
}

/// For the running thread. Returns its program's result.
#[inline(always)]
pub fn remember(fault: Fault) -> u32 {
    let (_, tid) = current_ids();
    if let Some(slot) = slot_of(tid) {
        slot.fault.address = fault.address;
        slot.fault.error = fault.error;
        slot.check = fault.check(tid);
    }
    0
}

/// The thread's last fault, unless it has been taken before.
#[inline(always)]
pub fn take(tid: u32) -> Option<Fault> {
    let slot = slot_of(tid)?;
    // SAFETY: they are references. Each must be read exactly once.
    let fault = unsafe {
        Fault { address: read_volatile(&slot.fault.address), error: read_volatile(&slot.fault.error) }
    };
    (slot.check == fault.check(tid)).then(|| {
        slot.check = 0;
        fault
    })
}
