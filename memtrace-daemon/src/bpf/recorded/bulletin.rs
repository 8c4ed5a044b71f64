//! What every recorder reads: whether the daemon is running, and which blocks may be samples.

use std::{
    fs::{self, File},
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::Ordering::Relaxed,
};

use aya::maps::MapData;
use memmap2::MmapRaw;
use memtrace_common::{
    hash::{SEED, mix},
    recorder,
};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::{bpf::command, linux::clock};

pub struct Bulletin {
    file: File,
    /// It stays mapped, since the kernel writes to it when the daemon ends.
    contents: &'static recorder::Bulletin,
    counters: MapData,
}

impl Bulletin {
    pub fn new(counters: MapData) -> io::Result<Self> {
        command::freeze(counters.fd().as_fd())?;
        let file =
            File::from(memfd_create("memtrace-bulletin", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(size_of::<recorder::Bulletin>() as u64)?;
        let mapping = Box::leak(Box::new(MmapRaw::map_raw(&file)?));
        fcntl_add_seals(
            &file,
            SealFlags::FUTURE_WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
        )?;
        // SAFETY: it is that long, and all its fields are atomic.
        Ok(Self { file, contents: unsafe { &*mapping.as_ptr().cast() }, counters })
    }

    /// Those of itself and of the counters. A user who can load an eBPF program could write the counters with that, and
    /// doesn't get them.
    pub fn descriptors(&self, is_root: bool) -> impl Iterator<Item = BorrowedFd<'_>> {
        let cannot_load =
            || fs::read("/proc/sys/kernel/unprivileged_bpf_disabled").is_ok_and(|value| value != b"0\n");
        [self.file.as_fd()].into_iter().chain((is_root || cannot_load()).then(|| self.counters.fd().as_fd()))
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
}
