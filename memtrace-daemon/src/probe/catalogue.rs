//! The allocators that memtrace knows, as data.

use memtrace_common::maps::{NO_ARGUMENT, Site, role};

pub struct Allocator {
    /// Symbols that only this allocator defines. One is enough.
    pub markers: &'static [&'static str],
    pub functions: &'static [Function],
}

pub struct Function {
    pub name: &'static str,
    pub site: Site,
    /// It only checks its arguments, and then jumps to another function of the list.
    pub forwards: bool,
    /// It can end by jumping to memset, which returns its first argument.
    pub clears: bool,
}

const NONE: Site =
    Site { role: 0, size: NO_ARGUMENT, count: NO_ARGUMENT, block: NO_ARGUMENT, out: NO_ARGUMENT, by_ret: 0 };

/// The site on the `ret` of a function that forwards.
pub const REFUSAL: Site = Site { role: role::REFUSE, ..NONE };

/// The site on each `ret` of a function that gets no return probe.
pub const RETURN: Site = Site { role: role::RETURN, ..NONE };

const fn function(name: &'static str, site: Site) -> Function {
    Function { name, site, forwards: false, clears: false }
}

const fn allocates(size: u8) -> Site {
    Site { role: role::ALLOCATE, size, ..NONE }
}

const RESIZES: Site = Site { role: role::RESIZE, block: 0, size: 1, ..NONE };

pub const ALLOCATORS: &[Allocator] = &[Allocator {
    markers: &["gnu_get_libc_version", "_int_malloc"],
    functions: &[
        function("free", Site { role: role::FREE, block: 0, ..NONE }),
        function("malloc", allocates(0)),
        Function { clears: true, ..function("calloc", Site { count: 0, ..allocates(1) }) },
        function("realloc", RESIZES),
        Function { forwards: true, ..function("reallocarray", Site { count: 2, ..RESIZES }) },
        function("posix_memalign", Site { out: 0, ..allocates(2) }),
        function("aligned_alloc", allocates(1)),
        function("memalign", allocates(1)),
        function("valloc", allocates(0)),
        function("pvalloc", allocates(0)),
    ],
}];

/// A file that defines this, and is none of the above, is an allocator that we don't know.
pub const ANY_ALLOCATOR: &str = "malloc";

/// Before glibc 2.32 the dynamic linker, which defines this, exported a malloc for its own start-up.
pub const DYNAMIC_LINKER: &str = "__tls_get_addr";
