//! The flags of mmap, mremap and madvise, as in the kernel's `mman.h`.

pub const PROT_WRITE: u64 = 2;
pub const PROT_EXEC: u64 = 4;

pub const MAP_SHARED: u64 = 1;
pub const MAP_ANONYMOUS: u64 = 0x20;
pub const MAP_LOCKED: u64 = 0x2000;
pub const MAP_POPULATE: u64 = 0x8000;
pub const MAP_HUGETLB: u64 = 0x4_0000;

pub const MREMAP_DONTUNMAP: u64 = 4;

pub const MADV_DONTNEED: u32 = 4;
pub const MADV_REMOVE: u32 = 9;
pub const MADV_POPULATE_WRITE: u32 = 23;
pub const MADV_DONTNEED_LOCKED: u32 = 24;
