//! All that is taken from the C library and the dynamic linker. Each symbol is weak and has no version, so that the
//! library loads without a word where one is missing.

use core::ffi::{c_char, c_int, c_uint, c_void};

/// The public part of glibc's `struct link_map`.
#[repr(C)]
pub struct LinkMap {
    pub base: u64,
    pub name: *const c_char,
    pub dynamic: *const [u64; 2],
    pub next: *const LinkMap,
}

/// The start of `struct r_debug`.
#[repr(C)]
pub struct Rendezvous {
    _version: c_int,
    pub first: *const LinkMap,
}

/// `struct dl_find_object`.
#[repr(C)]
pub struct FoundObject {
    _flags: u64,
    pub start: u64,
    pub end: u64,
    pub link_map: *const LinkMap,
    /// The address of `.eh_frame_hdr`, or 0.
    pub unwind_index: u64,
    _reserved: [u64; 7],
}

type Destructor = unsafe extern "C" fn(*mut c_void);

unsafe extern "C" {
    #[linkage = "extern_weak"]
    pub static _r_debug: *const Rendezvous;
    #[linkage = "extern_weak"]
    pub static __libc_stack_end: *const u64;
    #[linkage = "extern_weak"]
    pub static __environ: *const *const *mut c_char;
    /// From glibc 2.35.
    #[linkage = "extern_weak"]
    pub static _dl_find_object: Option<unsafe extern "C" fn(u64, *mut FoundObject) -> c_int>;
    #[cfg(target_arch = "aarch64")]
    #[linkage = "extern_weak"]
    pub static pthread_self: Option<unsafe extern "C" fn() -> u64>;
    #[linkage = "extern_weak"]
    pub static pthread_key_create: Option<unsafe extern "C" fn(*mut c_uint, Destructor) -> c_int>;
    #[linkage = "extern_weak"]
    pub static pthread_setspecific: Option<unsafe extern "C" fn(c_uint, *const c_void) -> c_int>;
}
