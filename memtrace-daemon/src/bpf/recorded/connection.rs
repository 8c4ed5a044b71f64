//! The memory that one process's recorder shares with the daemon.

use std::{
    fs::File,
    io,
    sync::atomic::{
        AtomicBool, AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use memmap2::MmapRaw;
use memtrace_common::{
    maps::heap,
    python::Interpreter,
    recorder::{Positions, RING_WORDS, RINGS, Shared, state},
};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::linux::clock;

static IS_CLOCK_IN_PROCESSOR: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
    std::fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource")
        .is_ok_and(|name| name == b"tsc\n")
});

pub struct Connection {
    pub image: u64,
    pub since: u64,
    /// Whether it records Python's objects.
    pub objects: bool,
    memory: MmapRaw,
    has_python: AtomicBool,
    is_closed: AtomicBool,
    /// Whether anything has been read from it.
    pub(in crate::bpf) was_used: AtomicBool,
}

impl Connection {
    /// Also returns the file that the process is to map.
    pub fn new(image: u64, objects: bool, sample_interval: u64) -> io::Result<(Self, File)> {
        let file =
            File::from(memfd_create("memtrace-rings", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(size_of::<Shared>() as u64)?;
        // If it could shrink, reading it would raise SIGBUS.
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let memory = MmapRaw::map_raw(&file)?;
        let connection = Self {
            image,
            since: clock::now(),
            objects,
            memory,
            has_python: false.into(),
            is_closed: false.into(),
            was_used: false.into(),
        };
        // SAFETY: nobody else has the memory yet.
        unsafe {
            (*connection.shared()).books = image;
            (*connection.shared()).sample_interval = sample_interval;
        }
        Ok((connection, file))
    }

    fn shared(&self) -> *mut Shared {
        self.memory.as_mut_ptr().cast()
    }

    fn state(&self) -> &AtomicU32 {
        // SAFETY: it is mapped, and any value is valid. The same goes for the next three.
        unsafe { &(*self.shared()).state }
    }

    pub fn rings_used(&self) -> usize {
        // SAFETY: see above.
        RINGS.min(unsafe { &(*self.shared()).rings_used }.load(Acquire) as usize)
    }

    pub(super) fn lost(&self) -> &AtomicU64 {
        // SAFETY: see above.
        unsafe { &(*self.shared()).lost.0 }
    }

    pub(super) fn positions(&self, ring: usize) -> &Positions {
        // SAFETY: see above.
        unsafe { &(*self.shared()).positions[ring] }
    }

    /// `len` words of a ring, which must be no more than it has.
    pub(super) fn copy(&self, ring: usize, position: u64, len: usize) -> Vec<u64> {
        assert!(len <= RING_WORDS);
        let start = position as usize % RING_WORDS;
        let before_wrap = len.min(RING_WORDS - start);
        let mut words = Vec::<u64>::with_capacity(len);
        // SAFETY: both parts lie inside the ring. If the process changes them meanwhile, the copy has some mix of words.
        unsafe {
            let first = (&raw const (*self.shared()).rings[ring]).cast::<u64>();
            first.add(start).copy_to_nonoverlapping(words.as_mut_ptr(), before_wrap);
            first.copy_to_nonoverlapping(words.as_mut_ptr().add(before_wrap), len - before_wrap);
            words.set_len(len);
        }
        words
    }

    /// Tells the recorder how the heap is traced, and has been. `python` is only asked until it has an interpreter and its anchor.
    pub fn instruct(
        &self,
        mode: u32,
        modes_so_far: u32,
        python: impl FnOnce() -> Option<(Interpreter, u64)>,
    ) {
        if !self.has_python.load(Relaxed)
            && let Some((interpreter, anchor)) = python()
        {
            // SAFETY: it is mapped, and the recorder doesn't read these until the state says so.
            unsafe {
                (&raw mut (*self.shared()).interpreter).write_volatile(interpreter);
                (&raw mut (*self.shared()).anchor).write_volatile(anchor);
            }
            self.has_python.store(true, Relaxed);
        }
        let bits = [
            (state::ALL_FREES, modes_so_far & heap::EXACT != 0),
            (state::HAS_SAMPLES, modes_so_far & heap::SAMPLED != 0),
            (state::CLOCK_BY_CALL, !*IS_CLOCK_IN_PROCESSOR),
            (state::PYTHON, self.has_python.load(Relaxed)),
        ];
        let new = bits.iter().filter(|(_, is_set)| *is_set).fold(mode, |state, (bit, _)| state | bit);
        // A store would take the cache line from every thread of the process.
        if !self.is_closed() && self.state().load(Relaxed) != new {
            self.state().store(new, Release);
        }
    }

    /// Has the recorder leave all further calls to the probes. What it has written by now is still read.
    pub fn close(&self) {
        self.state().store(0, Release);
        self.is_closed.store(true, Release);
    }

    /// Closes it with its rings unread, and frees their pages, which the daemon may have been the first to touch.
    pub(super) fn discard(&self) {
        self.close();
        self.was_used.store(true, Relaxed);
        let start = std::mem::offset_of!(Shared, rings).next_multiple_of(memtrace_common::arch::LARGEST_PAGE);
        // SAFETY: nothing refers to the rings' contents. If this fails, the pages go with the process.
        let _ = unsafe {
            self.memory.unchecked_advise_range(
                memmap2::UncheckedAdvice::Remove,
                start,
                size_of::<Shared>() - start,
            )
        };
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }
}
