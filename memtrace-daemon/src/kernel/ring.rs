//! One CPU's ring buffer.
//!
//! aya's reader can't tell an empty ring from one whose next record is still being written, and the merge by
//! time depends on that difference.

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
use memtrace_common::{PAGE_SIZE, maps::MAX_CPUS};

/// The kernel's header of each record.
const HEADER: u64 = 8;

pub struct Ring {
    map: MapData,
    /// One page that starts with our position.
    consumer: MmapRaw,
    /// One page that starts with the kernel's position, then the data twice over, so that no record wraps.
    producer: MmapRaw,
    size: u64,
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
        let consumer = MmapOptions::new().len(PAGE_SIZE).map_raw(fd)?;
        let producer = MmapOptions::new()
            .offset(PAGE_SIZE as u64)
            .len(PAGE_SIZE + 2 * size as usize)
            .map_raw_read_only(fd)?;
        Ok(Self { map, consumer, producer, size: size.into() })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    fn position(page: &MmapRaw) -> &AtomicU64 {
        // SAFETY: the mapping starts with an aligned word that both sides access atomically.
        unsafe { &*page.as_ptr().cast() }
    }

    /// How many bytes wait to be read.
    pub fn pending(&self) -> u64 {
        Self::position(&self.producer).load(Ordering::Acquire)
            - Self::position(&self.consumer).load(Ordering::Relaxed)
    }

    /// Passes on the records that are there now. Returns false if one that is still being written hides others.
    pub fn drain(&mut self, mut record: impl FnMut(&[u8])) -> bool {
        let consumed = Self::position(&self.consumer);
        let end = Self::position(&self.producer).load(Ordering::Acquire);
        let mut position = consumed.load(Ordering::Relaxed);
        let mut complete = true;
        while position < end {
            // SAFETY: the offset is inside the data, where the kernel has written an aligned header.
            let (start, word) = unsafe {
                let start = self.producer.as_ptr().add(PAGE_SIZE + (position % self.size) as usize);
                (start, (*start.cast::<AtomicU32>()).load(Ordering::Acquire))
            };
            let len = word & !(BPF_RINGBUF_BUSY_BIT | BPF_RINGBUF_DISCARD_BIT);
            let next = position + (HEADER + u64::from(len)).next_multiple_of(8);
            if word & BPF_RINGBUF_BUSY_BIT != 0 {
                complete = next >= end;
                break;
            }
            if word & BPF_RINGBUF_DISCARD_BIT == 0 {
                // SAFETY: a committed record is no longer than the ring, and is ours until we move past it.
                record(unsafe { slice::from_raw_parts(start.add(HEADER as usize), len as usize) });
            }
            position = next;
        }
        consumed.store(position, Ordering::Release);
        complete
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.fd().as_fd()
    }
}
