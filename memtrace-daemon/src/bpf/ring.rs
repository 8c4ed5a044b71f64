//! One CPU's ring buffer.
//!
//! aya's reader stops at a record that is still being written. Its writer may have been preempted, for any length of
//! time, and the merge needs the records behind it.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    slice,
    sync::atomic::{AtomicU32, AtomicU64, Ordering},
};

use anyhow::Context;
use aya::{
    Ebpf,
    maps::{ArrayOfMaps, MapData},
};
use aya_obj::generated::{BPF_RINGBUF_BUSY_BIT, BPF_RINGBUF_DISCARD_BIT, bpf_map_type::BPF_MAP_TYPE_RINGBUF};
use memmap2::{MmapOptions, MmapRaw};
use memtrace_common::maps::MAX_CPUS;

/// The kernel's header of each record.
const HEADER: u64 = 8;

/// While a ring is drained, room is given back after this many bytes.
const RELEASE_STEP: u64 = 64 << 10;

pub struct Ring {
    map: MapData,
    /// One page that starts with our position.
    consumer: MmapRaw,
    /// One page that starts with the kernel's position, then the data twice over, so that no record wraps.
    producer: MmapRaw,
    size: u64,
    /// How far we have read.
    read_until: u64,
    /// The positions before that of the records that were still being written. The first keeps the ring from being reused.
    unfinished: Vec<u64>,
}

/// Makes a ring for each CPU that is online. A CPU that comes online later shares one.
pub fn create(ebpf: &mut Ebpf, size: u32) -> anyhow::Result<Vec<Ring>> {
    let online = aya::util::online_cpus().map_err(|(_, error)| error)?;
    let possible = aya::util::nr_cpus().map_err(|(_, error)| error)?.min(MAX_CPUS);
    let rings = online.iter().map(|_| Ring::new(size)).collect::<anyhow::Result<Vec<_>>>()?;
    let mut outer: ArrayOfMaps<_, MapData> = ebpf.map_mut("RINGS").context("no map RINGS")?.try_into()?;
    for cpu in 0..possible as u32 {
        let index = online.binary_search(&cpu).unwrap_or(cpu as usize % rings.len());
        outer.set(cpu, &rings[index].map, 0)?;
    }
    Ok(rings)
}

impl Ring {
    fn new(size: u32) -> anyhow::Result<Self> {
        let map = MapData::create(
            aya_obj::Map::new_from_params(BPF_MAP_TYPE_RINGBUF as u32, 0, 0, size, 0),
            "ring",
            None,
        )?;
        let fd = map.fd().as_fd().as_raw_fd();
        let page = procfs::page_size() as usize;
        let consumer = MmapOptions::new().len(page).map_raw(fd)?;
        let producer =
            MmapOptions::new().offset(page as u64).len(page + 2 * size as usize).map_raw_read_only(fd)?;
        Ok(Self { map, consumer, producer, size: size.into(), read_until: 0, unfinished: Vec::new() })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    fn position(page: &MmapRaw) -> &AtomicU64 {
        // SAFETY: the mapping starts with an aligned word that both sides access atomically.
        unsafe { &*page.as_ptr().cast() }
    }

    /// How many bytes have been added since the last [`Self::drain`].
    pub fn pending(&self) -> u64 {
        Self::position(&self.producer).load(Ordering::Acquire) - self.read_until
    }

    /// Whether a record was still being written at the last [`Self::drain`].
    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Passes on every record that has been committed, each thread's in their order.
    pub fn drain(&mut self, mut record: impl FnMut(&[u8])) {
        // First, so that a thread's next record is not passed on without the one that it was writing.
        let end = Self::position(&self.producer).load(Ordering::Acquire);
        let mut unfinished = std::mem::take(&mut self.unfinished);
        unfinished.retain(|&position| !self.pass_on(position, &mut record).1);
        while self.read_until < end {
            let (next, is_finished) = self.pass_on(self.read_until, &mut record);
            if !is_finished {
                unfinished.push(self.read_until);
            }
            // Copying a full ring takes milliseconds, in which the programs need the room.
            if unfinished.is_empty() && next / RELEASE_STEP != self.read_until / RELEASE_STEP {
                Self::position(&self.consumer).store(next, Ordering::Release);
            }
            self.read_until = next;
        }
        let consumed = unfinished.first().copied().unwrap_or(self.read_until);
        Self::position(&self.consumer).store(consumed, Ordering::Release);
        self.unfinished = unfinished;
    }

    /// Returns the position of the next record, and whether this one was finished.
    fn pass_on(&self, position: u64, record: &mut impl FnMut(&[u8])) -> (u64, bool) {
        // SAFETY: the offset is inside the data, where the kernel has written an aligned header.
        let (start, word) = unsafe {
            let start = self.producer.as_ptr().add(self.consumer.len() + (position % self.size) as usize);
            (start, (*start.cast::<AtomicU32>()).load(Ordering::Acquire))
        };
        let len = word & !(BPF_RINGBUF_BUSY_BIT | BPF_RINGBUF_DISCARD_BIT);
        if word == len {
            // SAFETY: a committed record is no longer than the ring, and is ours until we move past it.
            record(unsafe { slice::from_raw_parts(start.add(HEADER as usize), len as usize) });
        }
        (position + (HEADER + u64::from(len)).next_multiple_of(8), word & BPF_RINGBUF_BUSY_BIT == 0)
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.fd().as_fd()
    }
}
