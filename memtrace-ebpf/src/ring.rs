//! Sending records to the daemon, through the ring of the CPU that the program runs on.

use core::ffi::c_void;

use aya_ebpf::{
    Global,
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    btf_maps::{ArrayOfMaps, RingBuf},
    helpers::{
        bpf_get_smp_processor_id, bpf_ringbuf_discard, bpf_ringbuf_output, bpf_ringbuf_query,
        bpf_ringbuf_reserve, bpf_ringbuf_submit,
    },
    macros::btf_map,
};
use memtrace_common::{
    arch::LARGEST_PAGE,
    maps::{Loss, MAX_CPUS, counter},
    record::Header,
};

use crate::{
    kernel::now,
    maps::{count_loss, shared_counter},
    preemption::has_spares,
};

/// The daemon makes the rings, at [`RING_SIZE`]; the size here is only the template's.
#[btf_map]
static RINGS: ArrayOfMaps<RingBuf<u64, LARGEST_PAGE>, MAX_CPUS> = ArrayOfMaps::new();

/// In bytes. The daemon sets it before it loads the programs.
#[unsafe(no_mangle)]
static RING_SIZE: Global<u64> = Global::new(0);

/// How many sixteenths of a ring a record may fill it to. As the daemon falls behind, copies of stacks are
/// given up first, then allocations; the process tree is the last thing to be lost.
#[derive(Clone, Copy)]
pub enum Priority {
    StackCopy = 12,
    Allocation = 15,
    Lifecycle = 16,
}

/// Waking the daemon costs the traced thread microseconds, so most records wait until it next polls the rings.
#[derive(Clone, Copy)]
pub enum Wake {
    Now,
    /// Only if this record takes the ring past a sixteenth of its size.
    WhenFilling,
}

/// Wakes the daemon from a tracepoint's program, which calls this after sending a record and doesn't use [`Wake::Now`].
///
/// The daemon's real-time thread would preempt the program, and the kernel would skip it for other tasks meanwhile.
/// On kernels where that can happen, the wake-up is left to [`deliver_wake`].
#[inline(always)]
pub fn wake_soon() {
    match shared_counter(counter::WAKE_WANTED) {
        Some(wanted) if has_spares() => *wanted = 1,
        _ => wake_now(),
    }
}

/// Wakes the daemon by reserving a record and discarding it.
#[inline(always)]
pub fn wake_now() {
    if let Some(ring) = Ring::with_room(8, Priority::Lifecycle, Wake::Now) {
        ring.build(|_: &mut u64| false);
    }
}

/// Wakes the daemon if [`wake_soon`] has asked for that. Programs that are never preempted call this last. One of
/// them runs at the end of each system call on the machine, so the wait is short.
#[inline(always)]
pub fn deliver_wake() {
    if let Some(wanted) = shared_counter(counter::WAKE_WANTED).filter(|wanted| **wanted != 0) {
        *wanted = 0;
        wake_now();
    }
}

/// A header stamped with the present time.
#[inline(always)]
pub fn header(kind: u16, flags: u16, image: u64, tid: u32) -> Header {
    Header { time: now(), image, tid, kind, flags }
}

/// This CPU's ring, known to have had room a moment ago.
#[derive(Clone, Copy)]
pub struct Ring {
    map: *mut c_void,
    wake: u64,
}

impl Ring {
    /// `None` if `len` more bytes would fill the ring beyond what `priority` allows.
    #[inline(always)]
    pub fn with_room(len: u64, priority: Priority, wake: Wake) -> Option<Self> {
        // SAFETY: the helper has no conditions.
        let map = core::ptr::from_ref(RINGS.get(unsafe { bpf_get_smp_processor_id() })?).cast_mut().cast();
        // SAFETY: `map` is a ring.
        let used = unsafe { bpf_ringbuf_query(map, BPF_RB_AVAIL_DATA.into()) };
        let sixteenth = RING_SIZE.load() / 16;
        // The kernel adds a header of eight bytes.
        let filled = used + len + 8;
        if filled > sixteenth * priority as u64 {
            return None;
        }
        let at_once = matches!(wake, Wake::Now) || (used < sixteenth && filled >= sixteenth);
        Some(Self { map, wake: if at_once { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into() })
    }

    /// Sends the first `len` bytes of `record`.
    #[inline(always)]
    pub fn send<T>(self, record: &T, len: u64) -> bool {
        // SAFETY: the verifier checks that `len` bytes can be read.
        unsafe {
            bpf_ringbuf_output(self.map, core::ptr::from_ref(record).cast_mut().cast(), len, self.wake) == 0
        }
    }

    /// Sends a record that `fill` writes in place, unless it returns false. `T` must be plain data.
    #[inline(always)]
    pub fn build<T>(self, fill: impl FnOnce(&mut T) -> bool) -> bool {
        // SAFETY: the reservation is checked, is as large as `T`, and is released on both paths.
        unsafe {
            let Some(record) = bpf_ringbuf_reserve(self.map, size_of::<T>() as u64, 0).cast::<T>().as_mut()
            else {
                return false;
            };
            let filled = fill(record);
            if filled {
                bpf_ringbuf_submit((&raw mut *record).cast(), self.wake);
            } else {
                bpf_ringbuf_discard((&raw mut *record).cast(), self.wake);
            }
            filled
        }
    }
}

/// Sends a record that `fill` writes in place, or counts it as lost by `image`. Says whether it was sent.
#[inline(always)]
pub fn emit<T>(image: u64, priority: Priority, wake: Wake, fill: impl FnOnce(&mut T)) -> bool {
    emit_or_count(Loss::RingFull, image, priority, wake, fill)
}

/// Like [`emit`], with the `cause` under which its loss is counted.
#[inline(always)]
pub fn emit_or_count<T>(
    cause: Loss,
    image: u64,
    priority: Priority,
    wake: Wake,
    fill: impl FnOnce(&mut T),
) -> bool {
    let sent = Ring::with_room(size_of::<T>() as u64, priority, wake).is_some_and(|ring| {
        ring.build(|record| {
            fill(record);
            true
        })
    });
    if !sent {
        count_loss(image, cause);
    }
    sent
}
