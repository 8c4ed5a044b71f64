//! The allocators of the heap.

use memtrace_common::site::{Site, domain, role, shape};

use super::{Allocator, Function, NONE, SlowPaths, THROWING, allocates, frees, function};

/// A file that defines this, and is none of those below, is an allocator that we don't know.
pub const ANY_ALLOCATOR: &str = "malloc";

/// Before glibc 2.32 the dynamic linker, which defines this, exported a malloc for its own start-up.
pub const DYNAMIC_LINKER: &str = "__tls_get_addr";

/// jemalloc can be built with any prefix, as Rust's is with `_rjem_`. What stands before this is that prefix.
pub const JEMALLOC_SUFFIX: &str = "sdallocx";

/// What the name of jemalloc's table of small sizes ends with, and its length with pages of 4 KiB, at most. With larger
/// pages, more sizes count as small.
pub const JEMALLOC_BINS: (&str, u64) = ("je_arena_bin_offsets", 39 * 4);

/// Messages by which an allocator shows in a file that has been stripped of its symbols.
pub const TRACES: [(&str, &[u8]); 3] =
    [("jemalloc", b"<jemalloc>: "), ("mimalloc", b"mimalloc: warning: "), ("tcmalloc", b"src/tcmalloc.cc")];

/// Every Go program has this section.
pub const GO_SECTION: &str = ".go.buildinfo";

/// The library that valgrind preloads with each of its tools defines this.
pub const VALGRIND: &str = "_vgnU_freeres";

const FREES: Site = frees(domain::HEAP);
const NEW: Site = Site { manner: THROWING, ..allocates(0) };
const DUPLICATES: Site = Site { role: role::ALLOCATE, shape: shape::STRING, ..NONE };

/// The count is the argument `at`, and the size the next.
const fn array(at: u8) -> Site {
    Site { count: at, ..allocates(at + 1) }
}

/// The block is the argument `at`, and the size the next.
const fn resizes(at: u8) -> Site {
    Site { role: role::RESIZE, block: at, size: at + 1, ..NONE }
}

const fn resizes_array(at: u8) -> Site {
    Site { count: at + 2, ..resizes(at) }
}

const STANDARD: &[Function] = &[
    function("free", FREES),
    function("malloc", allocates(0)),
    Function { clears: true, ..function("calloc", array(0)) },
    function("realloc", resizes(0)),
    Function { forwards: true, ..function("reallocarray", resizes_array(0)) },
    function("posix_memalign", Site { out: 0, ..allocates(2) }),
    function("aligned_alloc", allocates(1)),
    function("memalign", allocates(1)),
    function("valloc", allocates(0)),
    function("pvalloc", allocates(0)),
];

/// What the C libraries lack, or leave to libstdc++, which calls malloc. The forms that don't throw still run the
/// program's handler, which may free.
const REPLACEMENTS: &[Function] = &[
    function("_Znwm", NEW),
    function("_ZnwmRKSt9nothrow_t", NEW),
    function("_ZnwmSt11align_val_t", NEW),
    function("_ZnwmSt11align_val_tRKSt9nothrow_t", NEW),
    function("_Znam", NEW),
    function("_ZnamRKSt9nothrow_t", NEW),
    function("_ZnamSt11align_val_t", NEW),
    function("_ZnamSt11align_val_tRKSt9nothrow_t", NEW),
    function("_ZdlPv", FREES),
    function("_ZdlPvm", FREES),
    function("_ZdlPvRKSt9nothrow_t", FREES),
    function("_ZdlPvSt11align_val_t", FREES),
    function("_ZdlPvmSt11align_val_t", FREES),
    function("_ZdlPvSt11align_val_tRKSt9nothrow_t", FREES),
    function("_ZdaPv", FREES),
    function("_ZdaPvm", FREES),
    function("_ZdaPvRKSt9nothrow_t", FREES),
    function("_ZdaPvSt11align_val_t", FREES),
    function("_ZdaPvmSt11align_val_t", FREES),
    function("_ZdaPvSt11align_val_tRKSt9nothrow_t", FREES),
    function("cfree", FREES),
    function("free_sized", FREES),
    function("free_aligned_sized", FREES),
];

pub const GLIBC: Allocator = Allocator {
    name: "glibc",
    slow_paths: None,
    markers: &["gnu_get_libc_version", "_int_malloc"],
    functions: &[STANDARD],
};

pub const MUSL: Allocator = Allocator {
    name: "musl",
    slow_paths: None,
    markers: &["__dls3", "__libc_malloc_impl", "__simple_malloc"],
    functions: &[STANDARD],
};

pub const JEMALLOC: Allocator = Allocator {
    name: "jemalloc",
    markers: &["mallocx", "sdallocx"],
    slow_paths: Some(SlowPaths {
        names: &["je_malloc_default", "je_free_default", "je_sdallocx_default"],
        own: &["je_", "fallback_impl", "fallbackNewImpl", "DeleteImpl"],
        for_large_blocks: Some(&[allocates(0), FREES, FREES]),
    }),
    functions: &[
        REPLACEMENTS,
        STANDARD,
        &[
            function("mallocx", allocates(0)),
            function("rallocx", resizes(0)),
            function("xallocx", Site { shape: shape::IN_PLACE, ..resizes(0) }),
            function("dallocx", FREES),
            function("sdallocx", FREES),
        ],
    ],
};

/// That of gperftools.
pub const TCMALLOC: Allocator = Allocator {
    name: "tcmalloc",
    markers: &["tc_malloc", "tc_free"],
    slow_paths: None,
    functions: &[
        REPLACEMENTS,
        STANDARD,
        &[
            function("tc_new", NEW),
            function("tc_new_nothrow", NEW),
            function("tc_new_aligned", NEW),
            function("tc_new_aligned_nothrow", NEW),
            function("tc_free", FREES),
            function("tc_free_sized", FREES),
            function("tc_malloc", allocates(0)),
            function("tc_malloc_skip_new_handler", allocates(0)),
            function("tc_valloc", allocates(0)),
            function("tc_pvalloc", allocates(0)),
            function("tc_calloc", array(0)),
            function("tc_realloc", resizes(0)),
            function("tc_memalign", allocates(1)),
            function("tc_posix_memalign", Site { out: 0, ..allocates(2) }),
        ],
    ],
};

pub const MIMALLOC: Allocator = Allocator {
    name: "mimalloc",
    // The linker drops the functions that a program doesn't call.
    markers: &["mi_malloc", "mi_free", "_mi_malloc_generic"],
    slow_paths: Some(SlowPaths {
        names: &["_mi_malloc_generic", "_mi_free_generic", "mi_free_generic_local"],
        own: &["mi_"],
        for_large_blocks: None,
    }),
    functions: &[
        REPLACEMENTS,
        STANDARD,
        &[
            function("mi_new", NEW),
            function("mi_new_nothrow", NEW),
            function("mi_new_aligned", NEW),
            function("mi_new_aligned_nothrow", NEW),
            function("mi_new_n", Site { manner: THROWING, ..array(0) }),
            function("mi_free", FREES),
            function("mi_free_size", FREES),
            function("mi_free_aligned", FREES),
            function("mi_free_size_aligned", FREES),
            function("mi_malloc", allocates(0)),
            function("mi_zalloc", allocates(0)),
            function("mi_malloc_small", allocates(0)),
            function("mi_zalloc_small", allocates(0)),
            function("mi_malloc_aligned", allocates(0)),
            function("mi_zalloc_aligned", allocates(0)),
            function("mi_malloc_aligned_at", allocates(0)),
            function("mi_zalloc_aligned_at", allocates(0)),
            function("mi_valloc", allocates(0)),
            function("mi_pvalloc", allocates(0)),
            function("mi_memalign", allocates(1)),
            function("mi_aligned_alloc", allocates(1)),
            function("mi_heap_malloc", allocates(1)),
            function("mi_heap_zalloc", allocates(1)),
            function("mi_heap_malloc_small", allocates(1)),
            function("mi_heap_malloc_aligned", allocates(1)),
            function("mi_heap_zalloc_aligned", allocates(1)),
            function("mi_heap_malloc_aligned_at", allocates(1)),
            function("mi_heap_zalloc_aligned_at", allocates(1)),
            function("mi_posix_memalign", Site { out: 0, ..allocates(2) }),
            function("mi_calloc", array(0)),
            function("mi_mallocn", array(0)),
            function("mi_calloc_aligned", array(0)),
            function("mi_calloc_aligned_at", array(0)),
            function("mi_heap_calloc", array(1)),
            function("mi_heap_mallocn", array(1)),
            function("mi_heap_calloc_aligned", array(1)),
            function("mi_realloc", resizes(0)),
            function("mi_reallocf", resizes(0)),
            function("mi_rezalloc", resizes(0)),
            function("mi_expand", resizes(0)),
            function("mi_realloc_aligned", resizes(0)),
            function("mi_rezalloc_aligned", resizes(0)),
            function("mi_realloc_aligned_at", resizes(0)),
            function("mi_heap_realloc", resizes(1)),
            function("mi_heap_rezalloc", resizes(1)),
            function("mi_heap_realloc_aligned", resizes(1)),
            function("mi_reallocn", resizes_array(0)),
            function("mi_recalloc", resizes_array(0)),
            function("mi_reallocarray", resizes_array(0)),
            function("mi_heap_reallocn", resizes_array(1)),
            function("mi_heap_recalloc", resizes_array(1)),
            function("mi_strdup", DUPLICATES),
            function("mi_strndup", DUPLICATES),
            function("mi_heap_strdup", DUPLICATES),
            function("mi_heap_strndup", DUPLICATES),
        ],
    ],
};

/// No allocator: these are how our own library, which has a malloc too, calls on the probes.
pub const RECORDER: Allocator = Allocator {
    name: "recorder",
    markers: &["memtrace_wake_daemon"],
    slow_paths: None,
    functions: &[&[
        function("memtrace_wake_daemon", Site { role: role::WAKE, ..NONE }),
        function("memtrace_object_allocated", Site { role: role::ANNOUNCE, out: 0, size: 1, ..NONE }),
        function("memtrace_object_freed", FREES),
    ]],
};
