/* A stand-in for NVIDIA's driver: two devices of 1 GiB, whose memory is the host's. Kernels don't run. */
#define _GNU_SOURCE 1
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { DEVICES = 2, OUT_OF_MEMORY = 2, GRANULE = 2 << 20, HOST = DEVICES };
static const size_t CAPACITY = 1 << 30;

struct allocation {
    struct allocation *next;
    void *address;
    size_t size;
    int device;
};

static struct allocation *allocations;
static size_t used[DEVICES + 1];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int current;

int *standin_device(void) { return &current; }

static void *reserve(size_t size, int protection) {
    char *start = mmap(NULL, size + GRANULE, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start + -(uintptr_t)start % GRANULE;
}

static int take(void **out, size_t size, int device) {
    if (size == 0) return *out = NULL, 0;
    pthread_mutex_lock(&lock);
    int fits = size <= CAPACITY - used[device];
    if (fits) {
        struct allocation *new = malloc(sizeof *new);
        *new = (struct allocation){allocations, *out = reserve(size, PROT_READ | PROT_WRITE), size, device};
        allocations = new, used[device] += size;
    }
    pthread_mutex_unlock(&lock);
    return fits ? 0 : OUT_OF_MEMORY;
}

static int give_back(void *address) {
    pthread_mutex_lock(&lock);
    struct allocation **link = &allocations;
    while (*link && (*link)->address != address) link = &(*link)->next;
    struct allocation *old = *link;
    if (old) *link = old->next, used[old->device] -= old->size, munmap(address, old->size), free(old);
    pthread_mutex_unlock(&lock);
    return address && !old;
}

/* The device that holds `address`, HOST for pinned memory, or -1. */
int standin_owner(const char *address) {
    int owner = -1;
    pthread_mutex_lock(&lock);
    for (struct allocation *each = allocations; each; each = each->next)
        if ((size_t)(address - (char *)each->address) < each->size) owner = each->device;
    pthread_mutex_unlock(&lock);
    return owner;
}

int cuMemAlloc_v2(void **out, size_t size) { return take(out, size, current); }
int cuMemAllocManaged(void **out, size_t size, int flags) { return take(out, size, current); }
int cuMemAllocAsync(void **out, size_t size, void *stream) { return take(out, size, current); }
int cuMemAllocPitch_v2(void **out, size_t *pitch, size_t width, size_t height, int element) {
    return take(out, (*pitch = (width + 511) & ~511ul) * height, current);
}
int cuMemHostAlloc(void **out, size_t size, int flags) { return take(out, size, HOST); }
int cuMemFree_v2(void *address) { return give_back(address); }
int cuMemFreeAsync(void *address, void *stream) { return give_back(address); }
int cuMemFreeHost(void *address) { return give_back(address); }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = CAPACITY - used[current], *total = CAPACITY, 0; }

/* The fourth int of the properties is the device. */
int cuMemCreate(void **handle, size_t size, const int *properties, long flags) { return take(handle, size, properties[3]); }
int cuMemRelease(void *handle) { return give_back(handle); }
int cuMemAddressReserve(void **out, size_t size) { return *out = reserve(size, PROT_NONE), 0; }
int cuMemMap(void *address, size_t size) { return mprotect(address, size, PROT_READ | PROT_WRITE); }
int cuMemUnmap(void *address, size_t size) { return mprotect(address, size, PROT_NONE); }
int cuMemGetAllocationGranularity(size_t *size) { return *size = GRANULE, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }
int cuCtxGetCurrent(void **context) { return *context = &used, 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int *value) { return *value = 0, 0; }

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = DEVICES, 0; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { return *count = 0, 0; }
