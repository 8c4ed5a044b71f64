//! The allocators that memtrace knows, as data.

use memtrace_common::{
    maps::{NO_ARGUMENT, Site, domain, role, shape},
    record::report,
};

pub struct Allocator {
    /// Symbols that only this allocator defines. One is enough.
    pub markers: &'static [&'static str],
    pub functions: &'static [Function],
}

#[derive(Clone, Copy)]
pub struct Function {
    /// A `*` stands for any part of a mangled name.
    pub name: &'static str,
    pub site: Site,
    /// It only checks its arguments, and then jumps to another function of the list.
    pub forwards: bool,
    /// It can end by jumping to memset, which returns its first argument.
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
    by_ret: 0,
    domain: domain::HEAP,
    shape: shape::PLAIN,
};

/// The site on the `ret` of a function that forwards.
pub const REFUSAL: Site = Site { role: role::REFUSE, ..NONE };

/// The site on each `ret` of a function that gets no return probe.
pub const RETURN: Site = Site { role: role::RETURN, ..NONE };

const fn function(name: &'static str, site: Site) -> Function {
    Function { name, site, forwards: false, clears: false, fallback: false }
}

const fn allocates(size: u8) -> Site {
    Site { role: role::ALLOCATE, size, ..NONE }
}

const fn frees(domain: u8) -> Site {
    Site { role: role::FREE, block: 0, domain, ..NONE }
}

/// Most of CUDA's functions take a place for the pointer, then the size.
const fn cuda(domain: u8) -> Site {
    Site { out: 0, domain, ..allocates(1) }
}

const fn pitched(domain: u8) -> Site {
    Site { count: 3, shape: shape::PITCHED, ..cuda(domain) }
}

const fn reports(what: u8) -> Site {
    Site { role: role::REPORT, shape: what, domain: domain::TENSOR, ..NONE }
}

const RESIZES: Site = Site { role: role::RESIZE, block: 0, size: 1, ..NONE };
const REGISTERS: Site = Site { shape: shape::REGISTERED, ..cuda(domain::PINNED) };

const GLIBC: Allocator = Allocator {
    markers: &["gnu_get_libc_version", "_int_malloc"],
    functions: &[
        function("free", frees(domain::HEAP)),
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
};

const CUDA_RUNTIME: Allocator = Allocator {
    markers: &["cudaMalloc"],
    functions: &[
        function("cudaFree", frees(domain::RUNTIME)),
        function("cudaFreeAsync", frees(domain::RUNTIME)),
        function("cudaFreeAsync_ptsz", frees(domain::RUNTIME)),
        function("cudaFreeHost", frees(domain::PINNED)),
        function("cudaHostUnregister", frees(domain::PINNED)),
        function(
            "cudaSetDevice",
            Site { shape: shape::SELECTS_DEVICE, domain: domain::RUNTIME, ..allocates(0) },
        ),
        function("cudaMalloc", cuda(domain::RUNTIME)),
        function("cudaMallocManaged", cuda(domain::RUNTIME)),
        function("cudaMallocAsync", cuda(domain::RUNTIME)),
        function("cudaMallocAsync_ptsz", cuda(domain::RUNTIME)),
        function("cudaMallocFromPoolAsync", cuda(domain::RUNTIME)),
        function("cudaMallocFromPoolAsync_ptsz", cuda(domain::RUNTIME)),
        function("cudaMallocPitch", pitched(domain::RUNTIME)),
        function("cudaMalloc3D", Site { size: 0, shape: shape::VOLUME, ..cuda(domain::RUNTIME) }),
        function("cudaMallocHost", cuda(domain::PINNED)),
        function("cudaHostAlloc", cuda(domain::PINNED)),
        function("cudaHostRegister", REGISTERS),
    ],
};

const CUDA_DRIVER: Allocator = Allocator {
    markers: &["cuMemAlloc_v2"],
    functions: &[
        function("cuMemFree_v2", frees(domain::DRIVER)),
        function("cuMemFreeAsync", frees(domain::DRIVER)),
        function("cuMemFreeAsync_ptsz", frees(domain::DRIVER)),
        function("cuMemRelease", frees(domain::DRIVER)),
        function("cuMemFreeHost", frees(domain::PINNED)),
        function("cuMemHostUnregister", frees(domain::PINNED)),
        function("cuMemAlloc_v2", cuda(domain::DRIVER)),
        function("cuMemAllocManaged", cuda(domain::DRIVER)),
        function("cuMemAllocAsync", cuda(domain::DRIVER)),
        function("cuMemAllocAsync_ptsz", cuda(domain::DRIVER)),
        function("cuMemAllocFromPoolAsync", cuda(domain::DRIVER)),
        function("cuMemAllocFromPoolAsync_ptsz", cuda(domain::DRIVER)),
        function("cuMemAllocPitch_v2", pitched(domain::DRIVER)),
        function("cuMemCreate", Site { count: 2, shape: shape::HANDLE, ..cuda(domain::DRIVER) }),
        function("cuMemAllocHost_v2", cuda(domain::PINNED)),
        function("cuMemHostAlloc", cuda(domain::PINNED)),
        function("cuMemHostRegister_v2", REGISTERS),
    ],
};

/// libc10. Its functions and the next one's can throw, and an exception can't pass a return probe.
const TORCH: Allocator = Allocator {
    markers: &["_ZN3c109alloc_cpuEm"],
    functions: &[
        function("_ZN3c108free_cpuEPv", frees(domain::TENSOR)),
        function("_ZN3c109alloc_cpuEm", Site { by_ret: 1, domain: domain::TENSOR, ..allocates(0) }),
        function("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", reports(report::USAGE)),
        function("_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE", reports(report::OUT_OF_MEMORY)),
    ],
};

/// libc10_cuda, whose functions are private. `record_trace` has had a device after its stream, as an int and then
/// a char, since 2.2; before that it is silent.
const TORCH_CUDA: Allocator = Allocator {
    markers: &["_ZN3c104cuda20CUDACachingAllocator9allocatorE"],
    functions: &[
        function(
            "_ZN3c104cuda20CUDACachingAllocator6Native22DeviceCachingAllocator12record_traceE*CUstream_sta*",
            reports(report::TRACE),
        ),
        function(
            "_ZN3c104cuda20CUDACachingAllocator6Native22DeviceCachingAllocator12record_traceE*CUstream_sti*",
            reports(report::TRACE),
        ),
        Function {
            fallback: true,
            ..function(
                "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator6mallocE*",
                reports(report::REQUEST),
            )
        },
    ],
};

pub const ALLOCATORS: &[Allocator] = &[GLIBC, CUDA_RUNTIME, CUDA_DRIVER, TORCH, TORCH_CUDA];

impl Allocator {
    pub fn is_heap(&self) -> bool {
        self.functions[0].site.domain == domain::HEAP
    }
}

/// A file that defines this, and is none of the above, is an allocator that we don't know.
pub const ANY_ALLOCATOR: &str = "malloc";

/// Before glibc 2.32 the dynamic linker, which defines this, exported a malloc for its own start-up.
pub const DYNAMIC_LINKER: &str = "__tls_get_addr";
