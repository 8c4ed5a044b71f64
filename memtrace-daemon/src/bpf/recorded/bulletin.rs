//! The map that every recorder reads: which blocks may be samples, and whether the daemon is running.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
};

use aya::maps::MapData;
use memmap2::MmapOptions;
use memtrace_common::{
    hash::{SEED, mix},
    recorder::{self, sample_counter},
};

use crate::{bpf::command, linux::clock};

pub struct Bulletin {
    map: MapData,
    /// It stays mapped, since the kernel writes to it when the daemon ends.
    contents: &'static recorder::Bulletin,
}

impl Bulletin {
    pub fn new(map: MapData) -> io::Result<Self> {
        let len = size_of::<recorder::Bulletin>();
        let mapping = Box::leak(Box::new(MmapOptions::new().len(len).map_raw(map.fd().as_fd().as_raw_fd())?));
        // SAFETY: it is that long, and all its fields are atomic.
        Ok(Self { map, contents: unsafe { &*mapping.as_ptr().cast() } })
    }

    /// A descriptor through which it can be mapped, and not written.
    pub fn read_only(&self) -> io::Result<OwnedFd> {
        command::open_map_read_only(self.map.info().map_err(io::Error::other)?.id())
    }

    /// Has the kernel tell the recorders when the running thread ends, however it does.
    pub fn tie_life_to_this_thread(&self) {
        let mutex = self.contents.life.as_ptr().cast_mut().cast::<libc::pthread_mutex_t>();
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: there is room for a mutex, which nobody else writes. None of these can fail with such arguments.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(mutex, attributes.as_ptr());
            libc::pthread_mutex_lock(mutex);
        }
    }

    /// Tells the recorders whose rings are full that it is worth waiting.
    pub fn beat(&self) {
        self.contents.heartbeat.store(clock::now(), Relaxed);
    }

    pub fn set_epoch(&self, epoch: u64) {
        // It is xored with ids, which are odd, and must leave none 0.
        self.contents.epoch.0.store(mix(SEED, epoch) << 1, Relaxed);
    }

    /// For a sample that the daemon has taken out of the kernel's set.
    pub fn uncount_sample(&self, books: u64, address: u64) {
        let counter = sample_counter(books, address);
        self.contents.samples[counter / 8].fetch_sub(1 << (counter % 8 * 8), Relaxed);
    }
}
