//! The allocators that memtrace knows, as data.

mod devices;
mod heap;

use memtrace_common::site::{NO_ARGUMENT, Site, domain, manner, role, shape};
use memtrace_core::file::Part;

pub use self::devices::TORCH_ALLOCATOR;
pub use self::heap::{
    ANY_ALLOCATOR, DYNAMIC_LINKER, GLIBC, GO_SECTION, JEMALLOC, JEMALLOC_BINS, JEMALLOC_SUFFIX, TRACES,
    VALGRIND,
};

pub struct Allocator {
    pub name: &'static str,
    /// Symbols that only this allocator defines. One is enough.
    pub markers: &'static [&'static str],
    /// Of aliases, the first decides how their address is probed.
    pub functions: &'static [&'static [Function]],
    pub slow_paths: Option<SlowPaths>,
}

/// The functions that an allocator's fast paths fall back on. If other code calls them, link-time optimization has put
/// the fast paths into that code, where no probe sees them.
pub struct SlowPaths {
    /// What their names end with.
    pub names: &'static [&'static str],
    /// Parts of the names of the allocator's own functions, besides those that are probed.
    pub own: &'static [&'static str],
    /// If every large block passes them: how each is read, in the order of `names`.
    pub for_large_blocks: Option<&'static [Site]>,
}

#[derive(Clone, Copy)]
pub struct Function {
    /// A `*` stands for any part of a mangled name.
    pub name: &'static str,
    pub site: Site,
    /// It only checks its arguments, and then jumps to another function of the list.
    pub forwards: bool,
    /// It can end by jumping to memset, which has no name in a static program.
    pub clears: bool,
    /// It is only probed if none of the functions before it in the list is there.
    pub fallback: bool,
}

const NONE: Site = Site {
    role: 0,
    size: NO_ARGUMENT,
    count: NO_ARGUMENT,
    block: NO_ARGUMENT,
    out: NO_ARGUMENT,
    manner: 0,
    domain: domain::HEAP,
    shape: shape::PLAIN,
};

/// An exception can't pass a return probe.
const THROWING: u8 = manner::BY_RET | manner::THROWS;

/// The site on the `ret` of a function that forwards.
pub const REFUSAL: Site = Site { role: role::REFUSE, manner: manner::STEPPED, ..NONE };

/// The site on each `ret` of a function that gets no return probe.
pub const RETURN: Site = Site { role: role::RETURN, manner: manner::STEPPED, ..NONE };

pub const fn function(name: &'static str, site: Site) -> Function {
    Function { name, site, forwards: false, clears: false, fallback: false }
}

const fn allocates(size: u8) -> Site {
    Site { role: role::ALLOCATE, size, ..NONE }
}

const fn frees(domain: u8) -> Site {
    Site { role: role::FREE, block: 0, domain, ..NONE }
}

/// Those that take the place of the C library's malloc come before it, since a static program can have both.
const HEAP: &[Allocator] = &[JEMALLOC, heap::TCMALLOC, heap::MIMALLOC, GLIBC, heap::MUSL, heap::RECORDER];

const DEVICES: &[Allocator] =
    &[devices::CUDA_RUNTIME, devices::CUDA_DRIVER, devices::TORCH, devices::TORCH_CUDA];

pub fn allocators(part: Part) -> &'static [Allocator] {
    match part {
        Part::Heap => HEAP,
        Part::Devices => DEVICES,
    }
}

/// Whether a symbol whose name begins like this can be of use. Nearly all those of a large library are mangled.
pub fn may_matter(name: &[u8]) -> bool {
    const NESTED: [&[u8]; 6] = [b"_ZN", b"_ZZ", b"_ZT", b"_ZS", b"_ZG", b"_R"];
    !NESTED.iter().any(|start| name.starts_with(start)) || name.starts_with(devices::TORCH_NAMESPACE)
}

impl Allocator {
    pub fn functions(&self) -> impl Iterator<Item = &'static Function> + Clone + use<> {
        self.functions.iter().copied().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_in_the_catalogue_is_passed_over() {
        for allocator in HEAP.iter().chain(DEVICES) {
            for name in allocator.functions().map(|it| it.name).chain(allocator.markers.iter().copied()) {
                assert!(may_matter(name.as_bytes()), "{name}");
            }
        }
    }
}
