//! CUDA's and PyTorch's allocators.

use memtrace_common::{
    record::report,
    site::{Site, domain, role, shape},
};

use super::{Allocator, Function, NONE, THROWING, allocates, frees, function};

/// How the mangled names of PyTorch's functions begin.
pub const TORCH_NAMESPACE: &[u8] = b"_ZN3c10";

/// The variable that points to PyTorch's allocator for CUDA.
pub const TORCH_ALLOCATOR: &str = "_ZN3c104cuda20CUDACachingAllocator9allocatorE";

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

/// A call that is reported once it has succeeded. `argument` is sent as its size.
const fn tells(what: u8, argument: u8) -> Site {
    Site { shape: shape::TELLS | what, domain: domain::DRIVER, ..allocates(argument) }
}

/// The same for one that stores its result through its first argument.
const fn stores(what: u8, argument: u8) -> Site {
    Site { out: 0, ..tells(what, argument) }
}

const REGISTERS: Site = Site { shape: shape::REGISTERED, ..cuda(domain::PINNED) };

pub const CUDA_RUNTIME: Allocator = Allocator {
    name: "CUDA's runtime",
    slow_paths: None,
    markers: &["cudaMalloc"],
    functions: &[&[
        function("cudaFree", frees(domain::RUNTIME)),
        function("cudaFreeAsync", frees(domain::RUNTIME)),
        function("cudaFreeAsync_ptsz", frees(domain::RUNTIME)),
        function("cudaFreeHost", frees(domain::PINNED)),
        function("cudaHostUnregister", frees(domain::PINNED)),
        function("cudaSetDevice", tells(report::DEVICE_SELECTED, 0)),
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
    ]],
};

pub const CUDA_DRIVER: Allocator = Allocator {
    name: "CUDA's driver",
    slow_paths: None,
    markers: &["cuMemAlloc_v2"],
    functions: &[&[
        function("cuMemFree_v2", frees(domain::DRIVER)),
        function("cuMemFreeAsync", frees(domain::DRIVER)),
        function("cuMemFreeAsync_ptsz", frees(domain::DRIVER)),
        function("cuMemRelease", frees(domain::HANDLE)),
        function("cuMemFreeHost", frees(domain::PINNED)),
        function("cuMemHostUnregister", frees(domain::PINNED)),
        function("cuMemAlloc_v2", cuda(domain::DRIVER)),
        function("cuMemAllocManaged", cuda(domain::DRIVER)),
        function("cuMemAllocAsync", cuda(domain::DRIVER)),
        function("cuMemAllocAsync_ptsz", cuda(domain::DRIVER)),
        function("cuMemAllocFromPoolAsync", cuda(domain::DRIVER)),
        function("cuMemAllocFromPoolAsync_ptsz", cuda(domain::DRIVER)),
        function("cuMemAllocPitch_v2", pitched(domain::DRIVER)),
        function("cuMemCreate", Site { count: 2, shape: shape::HANDLE, ..cuda(domain::HANDLE) }),
        function("cuMemAllocHost_v2", cuda(domain::PINNED)),
        function("cuMemHostAlloc", cuda(domain::PINNED)),
        function("cuMemHostRegister_v2", REGISTERS),
        function("cuMemMap", Site { count: 3, out: 0, ..tells(report::HANDLE_MAPPED, 1) }),
        function("cuMemUnmap", reports(report::UNMAPPED)),
        function("cuMemRetainAllocationHandle", stores(report::HANDLE_RETAINED, 1)),
        function("cuDeviceGetUuid", stores(report::DEVICE_UUID, 1)),
        function("cuDeviceGetUuid_v2", stores(report::DEVICE_UUID, 1)),
        function("cuDevicePrimaryCtxRetain", stores(report::CONTEXT_OF_DEVICE, 1)),
        function("cuGreenCtxCreate", stores(report::CONTEXT_OF_DEVICE, 2)),
        function("cuCtxFromGreenCtx", stores(report::CONTEXT_OF_GREEN, 1)),
        function("cuCtxCreate_v2", stores(report::CONTEXT_CREATED, 2)),
        function("cuCtxCreate_v3", stores(report::CONTEXT_CREATED, 4)),
        function("cuCtxCreate_v4", stores(report::CONTEXT_CREATED, 3)),
        // Some libraries call these around each launch of a kernel, so they get no return probe.
        function("cuCtxSetCurrent", reports(report::CONTEXT_SET)),
        function("cuCtxPushCurrent_v2", reports(report::CONTEXT_PUSHED)),
        function("cuCtxPopCurrent_v2", reports(report::CONTEXT_POPPED)),
        function("cuCtxDestroy_v2", reports(report::CONTEXT_DESTROYED)),
    ]],
};

/// libc10. Its functions and the next one's can throw, and an exception can't pass a return probe.
pub const TORCH: Allocator = Allocator {
    name: "PyTorch",
    slow_paths: None,
    markers: &["_ZN3c109alloc_cpuEm"],
    functions: &[&[
        function("_ZN3c108free_cpuEPv", frees(domain::TENSOR)),
        function("_ZN3c109alloc_cpuEm", Site { manner: THROWING, domain: domain::TENSOR, ..allocates(0) }),
        function("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", reports(report::USAGE)),
        function("_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE", reports(report::OUT_OF_MEMORY)),
    ]],
};

/// libc10_cuda, whose functions are private. `record_trace` has had a device after its stream, as an int and then
/// a char, since 2.2; before that it is silent. Later versions have the id of a private pool after the device.
pub const TORCH_CUDA: Allocator = Allocator {
    name: "PyTorch for CUDA",
    slow_paths: None,
    markers: &[TORCH_ALLOCATOR],
    functions: &[&[
        function(
            "_ZN3c104cuda20CUDACachingAllocator6Native22DeviceCachingAllocator12record_traceE*CUstream_staSt4pairIyyE*",
            reports(report::TRACE_WITH_POOL),
        ),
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
    ]],
};
