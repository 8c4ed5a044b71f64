//! The two ways into each of the real allocator's functions: at its start, and behind its probe.

use core::{
    ffi::CStr,
    ops::Range,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use libc::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use memtrace_common::arch::LARGEST_PAGE;
use rustix::{
    fd::OwnedFd,
    fs::{CWD, Mode, OFlags, openat},
    mm::{MprotectFlags, mprotect},
};

use crate::{
    arch::{self, BREAKPOINT, PROLOGUE_LEN},
    linker::{self, Object},
};

/// The functions whose place the library takes.
#[derive(Clone, Copy)]
pub enum Function {
    Malloc,
    Free,
    Calloc,
    Realloc,
    PosixMemalign,
    AlignedAlloc,
    Memalign,
}

const NAMES: [&CStr; 7] =
    [c"malloc", c"free", c"calloc", c"realloc", c"posix_memalign", c"aligned_alloc", c"memalign"];
const _: () = assert!(NAMES.len() <= arch::STUBS);

const GLIBC_MARKER: &CStr = c"gnu_get_libc_version";

/// Symbols of the other allocators that the daemon can probe. One that it doesn't know may forward to one that it does.
const OTHER_MARKERS: [&CStr; 3] = [c"mallocx", c"tc_malloc", c"mi_malloc"];

static STARTS: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; _];
static STUBS: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; _];

/// The same as [`STARTS`] if the recorder can do nothing in this program. Calls then leave no frame of ours on the stack,
/// which would confuse a sanitizer.
pub static LEFT_ALONE: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; _];

/// Where the allocator is, unless it is part of glibc.
static OWN_CODE: [AtomicU64; 2] = [const { AtomicU64::new(0) }; _];

/// The address of one of the allocator's functions.
#[derive(Clone, Copy)]
pub struct Entry(u64);

impl Entry {
    /// The function takes up to three of these.
    #[inline(always)]
    pub fn call(self, [first, second, third]: [u64; 3]) -> u64 {
        // SAFETY: they are what our own caller has given us for this function.
        unsafe {
            core::mem::transmute::<u64, extern "C" fn(u64, u64, u64) -> u64>(self.0)(first, second, third)
        }
    }
}

impl Function {
    /// A call through this is seen by the probes.
    #[inline(always)]
    pub fn probed(self) -> Entry {
        match STARTS[self as usize].load(Relaxed) {
            0 => self.look_up(),
            start => Entry(start),
        }
    }

    #[cold]
    fn look_up(self) -> Entry {
        let Some((start, _)) = linker::next(NAMES[self as usize]) else { arch::abort() };
        STARTS[self as usize].store(start, Relaxed);
        Entry(start)
    }

    /// A call through this is not, though what it calls in turn may be.
    #[inline(always)]
    pub fn bypass(self) -> Option<Entry> {
        Some(STUBS[self as usize].load(Relaxed)).filter(|&stub| stub != 0).map(Entry)
    }
}

/// Whether a call from here may be nested in one that the probes have seen, such as that of jemalloc's `operator new`.
#[inline(always)]
pub fn is_allocators_own(return_address: u64) -> bool {
    return_address.wrapping_sub(OWN_CODE[0].load(Relaxed)) < OWN_CODE[1].load(Relaxed)
}

/// Writes the stubs, unless that has been done. `None` if the program's calls are best left to the probes.
pub fn prepare() -> Option<()> {
    static HAS_TRIED: AtomicBool = AtomicBool::new(false);
    if !HAS_TRIED.swap(true, Relaxed) {
        write_stubs();
    }
    Function::Malloc.bypass().map(drop)
}

/// Whether the program's calls come here, and go on to an allocator that the probes know.
fn known_allocator() -> Option<Object> {
    linker::objects().find(|object| object.symbol(c"malloc").is_some())?.is_ours().then_some(())?;
    let (_, allocator) = linker::next(c"malloc")?;
    allocator.addresses()?;
    OTHER_MARKERS.iter().chain([&GLIBC_MARKER]).find_map(|marker| allocator.symbol(marker)).map(|_| allocator)
}

/// If not, has all further calls go straight to the allocator. This makes no system call.
pub fn is_possible() -> bool {
    let is_possible = known_allocator().is_some();
    for (place, name) in LEFT_ALONE.iter().zip(NAMES).filter(|_| !is_possible) {
        place.store(linker::next(name).map_or(0, |(start, _)| start), Relaxed);
    }
    is_possible
}

fn write_stubs() -> Option<()> {
    let allocator = known_allocator()?;
    let Range { start: first_address, end } = allocator.addresses()?;
    if allocator.symbol(GLIBC_MARKER).is_none() {
        OWN_CODE[0].store(first_address, Relaxed);
        OWN_CODE[1].store(end - first_address, Relaxed);
    }
    let file = openat(CWD, allocator.path(), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let page = arch::stubs();
    let mut stubs = [0; NAMES.len()];
    // SAFETY: the page holds only the stubs, and nothing runs one yet.
    unsafe {
        mprotect(page.cast(), LARGEST_PAGE, MprotectFlags::READ | MprotectFlags::WRITE).ok()?;
        for (index, name) in NAMES.iter().enumerate() {
            let Some(start) = allocator.symbol(name) else { continue };
            let Some(code) = original_code(&file, allocator, first_address, start) else { continue };
            let stub = page.add(index);
            stubs[index] = arch::relocate(&code, start, &mut *stub, stub as u64).unwrap_or(0);
        }
        mprotect(page.cast(), LARGEST_PAGE, MprotectFlags::READ | MprotectFlags::EXEC).ok()?;
    }
    STUBS.iter().zip(stubs).for_each(|(place, stub)| place.store(stub, Relaxed));
    Some(())
}

/// The code at `address`, without its breakpoints. `None` if it differs from the file in any other way. The object's
/// file is mapped from `header` on.
fn original_code(file: &OwnedFd, object: Object, header: u64, address: u64) -> Option<[u8; PROLOGUE_LEN]> {
    // SAFETY: the program headers are mapped with the ELF header.
    let segments = unsafe {
        let elf = &*(header as *const Elf64_Ehdr);
        elf.e_ident.starts_with(b"\x7fELF").then_some(())?;
        core::slice::from_raw_parts((header + elf.e_phoff) as *const Elf64_Phdr, elf.e_phnum.into())
    };
    let in_file = address - object.base();
    let holds_it = |it: &&Elf64_Phdr| {
        it.p_type == PT_LOAD
            && it.p_vaddr <= in_file
            && in_file + PROLOGUE_LEN as u64 <= it.p_vaddr + it.p_filesz
    };
    let segment = segments.iter().find(holds_it)?;
    let mut code = [0; PROLOGUE_LEN];
    let read = rustix::io::pread(file, &mut code, in_file - segment.p_vaddr + segment.p_offset).ok()?;
    // SAFETY: it lies inside the segment.
    let loaded = unsafe { &*(address as *const [u8; PROLOGUE_LEN]) };
    let mut pieces = code.as_chunks().0.iter().zip(loaded.as_chunks().0);
    let is_same = pieces.all(|(original, piece)| piece == original || *piece == BREAKPOINT);
    (read == PROLOGUE_LEN && is_same).then_some(code)
}
