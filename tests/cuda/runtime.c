/* A stand-in for CUDA's runtime, on top of driver.c as the real one is on top of the real driver. */
#define _GNU_SOURCE 1
#include <dlfcn.h>
#include <driver_types.h>
#include <string.h>

#include "standin.h"

int cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuDeviceGetUuid_v2(void *, int);
int cuMemAlloc_v2(void **, size_t), cuMemAllocManaged(void **, size_t, int), cuMemAllocAsync(void **, size_t, void *);
int cuMemAllocPitch_v2(void **, size_t *, size_t, size_t, int), cuMemHostAlloc(void **, size_t, int);
int cuMemFree_v2(void *), cuMemFreeAsync(void *, void *), cuMemFreeHost(void *), cuMemGetInfo_v2(size_t *, size_t *);

static __thread int last_error;
static int keep(int status) { return status ? last_error = status : 0; }

static int select_device(int device) {
    void *context;
    return keep(cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxSetCurrent(context));
}

/* A thread with no context gets that of device 0 when it first needs one. */
#define IN_CONTEXT(call) keep((standin_device() < 0 ? select_device(0) : 0) ?: (call))

static int new_handle(void **out) {
    static long last = 0x1000;
    return *out = (void *)__atomic_add_fetch(&last, 0x100, __ATOMIC_RELAXED), 0;
}

int cudaMalloc(void **out, size_t size) { return IN_CONTEXT(cuMemAlloc_v2(out, size)); }
int cudaMallocManaged(void **out, size_t size, int flags) { return IN_CONTEXT(cuMemAllocManaged(out, size, flags)); }
int cudaMallocAsync(void **out, size_t size, void *stream) { return IN_CONTEXT(cuMemAllocAsync(out, size, stream)); }
int cudaMallocPitch(void **out, size_t *pitch, size_t width, size_t height) {
    return IN_CONTEXT(cuMemAllocPitch_v2(out, pitch, width, height, 4));
}
int cudaMalloc3D(struct cudaPitchedPtr *out, struct cudaExtent extent) {
    return IN_CONTEXT(cuMemAllocPitch_v2(&out->ptr, &out->pitch, extent.width, extent.height * extent.depth, 4));
}
int cudaHostAlloc(void **out, size_t size, int flags) { return keep(cuMemHostAlloc(out, size, flags)); }
int cudaMallocHost(void **out, size_t size) { return cudaHostAlloc(out, size, 0); }
int cudaHostRegister(void *address, size_t size, int flags) { return keep(address == NULL); }
int cudaHostUnregister(void *address) { return keep(address == NULL); }
int cudaFree(void *address) { return IN_CONTEXT(cuMemFree_v2(address)); }
int cudaFreeAsync(void *address, void *stream) { return keep(cuMemFreeAsync(address, stream)); }
int cudaFreeHost(void *address) { return cuMemFreeHost(address); }
int cudaMemGetInfo(size_t *free, size_t *total) { return IN_CONTEXT(cuMemGetInfo_v2(free, total)); }

int cudaGetDeviceCount(int *count) { return *count = standin_count(), 0; }
int cudaGetDevice(int *device) { return *device = standin_device() > 0, 0; }
int cudaSetDevice(int device) { return select_device(device); }
int cudaDeviceGetAttribute(int *value) { return *value = 1, 0; }
int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    *out = (struct cudaDeviceProp){.name = "Stand-in", .totalGlobalMem = 1 << 30, .major = 8, .warpSize = 32,
                                   .multiProcessorCount = 4, .maxThreadsPerBlock = 1024, .sharedMemPerBlock = 49152,
                                   .maxThreadsPerMultiProcessor = 2048, .maxThreadsDim = {1024, 1024, 64},
                                   .maxGridSize = {1 << 30, 65535, 65535}};
    return keep(cuDeviceGetUuid_v2(&out->uuid, device));
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *out, int device) { return cudaGetDeviceProperties(out, device); }

int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) {
    int error = last_error;
    return last_error = 0, error;
}
const char *cudaGetErrorString(int error) { return error == 2 ? "out of memory" : "stand-in error"; }
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
int cudaDriverGetVersion(int *version) { return *version = 13020, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = 13020, 0; }

int cudaStreamCreateWithPriority(void **out) { return new_handle(out); }
int cudaStreamCreateWithFlags(void **out) { return new_handle(out); }
int cudaEventCreateWithFlags(void **out) { return new_handle(out); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -3, 0; }

/* One stream at a time can be captured, into a graph that does nothing. */
static void *captured;
static unsigned long long captures;
int cudaStreamBeginCapture(void *stream) { return captured = stream, captures++, 0; }
int cudaStreamEndCapture(void *stream, void **graph) { return captured = NULL, new_handle(graph); }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = stream && stream == captured, 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id) {
    if (id) *id = captures;
    return cudaStreamIsCapturing(stream, status);
}
int cudaStreamGetCaptureInfo_v2(void *stream, int *status, void *id) { return cudaStreamGetCaptureInfo(stream, status, id); }
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { return *count = 1, 0; }
int cudaGraphInstantiateWithFlags(void **out) { return new_handle(out); }

/* The device's memory stands in for that of its pool. */
int cudaMemPoolGetAttribute(void *pool, int attribute, size_t *value) {
    size_t free, total;
    return cudaMemGetInfo(&free, &total) ?: (*value = total - free, 0);
}

int cudaMemcpyAsync(void *to, const void *from, size_t size) { return memmove(to, from, size), 0; }
int cudaMemsetAsync(void *to, int byte, size_t size) { return memset(to, byte, size), 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address) {
    int owner = standin_owner(address);
    out->type = owner < 0 ? cudaMemoryTypeUnregistered : owner == 2 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    return out->device = owner & 1, 0;
}

static int succeed(void) { return 0; }
int cudaGetDriverEntryPoint(const char *name, void **out, long flags, int *status) {
    *out = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name) ?: (void *)succeed;
    return status ? *status = 0 : 0;
}
int cudaGetDriverEntryPointByVersion(const char *name, void **out, int version, long flags, int *status) {
    return cudaGetDriverEntryPoint(name, out, flags, status);
}
void *__cudaRegisterFatBinary(void *binary) { return binary; }
