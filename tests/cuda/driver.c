/* A stand-in for NVIDIA's driver: two devices of 1 GiB, whose memory is the host's. Kernels don't run. */
#define _GNU_SOURCE 1
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_CONTEXT = 201 };
enum { GRANULE = 2 << 20, HOST = GPUS, MAX_DEPTH = 8, MAX_HANDLES = 4096 };
static const size_t CAPACITY = 1 << 30;

struct allocation {
    struct allocation *next;
    void *address;
    size_t size;
    int device;
    /* For a handle's memory: its references and its mappings. */
    int users;
};

struct mapping {
    struct mapping *next;
    char *address;
    size_t size;
    struct allocation *memory;
};

struct context {
    int device;
};

static struct allocation *allocations;
static struct mapping *mappings;
/* A handle is an index. Like a descriptor, the lowest free one is used again at once. */
static struct handle {
    struct allocation *memory;
    int references;
} handles[MAX_HANDLES];
static size_t used[GPUS + 1];
static int has_context[GPUS];
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static __thread struct context *stack[MAX_DEPTH];
static __thread int depth;

/* The GPU that a device's number stands for, or -1. CUDA_VISIBLE_DEVICES may only have digits and commas. */
static int physical(int device) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1";
    int is_listed = device >= 0 && device < GPUS && 2 * (size_t)device < strlen(list);
    return is_listed && (unsigned)(list[2 * device] - '0') < GPUS ? list[2 * device] - '0' : -1;
}

static void tell_nvml(void) {
    struct usage usage = {0};
    char pid[16], path[4096];
    for (int device = 0; device < GPUS; device++)
        if (has_context[device]) usage.bytes[physical(device)] = CONTEXT_BYTES + used[device];
    sprintf(pid, "%d", getpid());
    int file = usage_path(path, pid) ? open(path, O_WRONLY | O_CREAT, 0666) : -1;
    if (file >= 0 && write(file, &usage, sizeof usage)) close(file);
}

int standin_device(void) { return depth ? stack[depth - 1]->device : -1; }
int standin_count(void) { return physical(0) < 0 ? 0 : physical(1) < 0 ? 1 : 2; }

static int new_context(struct context **out, int device, struct context *place) {
    if (physical(device) < 0) return INVALID_DEVICE;
    (*out = place)->device = device;
    if (!has_context[device]) has_context[device] = 1, tell_nvml();
    return 0;
}

int cuDevicePrimaryCtxRetain(struct context **out, int device) {
    static struct context primary[GPUS];
    return new_context(out, device, &primary[device & 1]);
}
int cuCtxCreate_v2(struct context **out, int flags, int device) {
    return new_context(out, device, malloc(sizeof **out)) ?: (stack[depth++] = *out, 0);
}
int cuCtxCreate_v4(struct context **out, void *parameters, int flags, int device) {
    return new_context(out, device, malloc(sizeof **out)) ?: (stack[depth++] = *out, 0);
}
int cuCtxDestroy_v2(struct context *context) { return depth -= depth && stack[depth - 1] == context, 0; }
int cuCtxGetCurrent(struct context **out) { return *out = depth ? stack[depth - 1] : NULL, 0; }
int cuCtxPushCurrent_v2(struct context *context) { return stack[depth++] = context, 0; }
int cuCtxPopCurrent_v2(struct context **out) { return depth ? *out = stack[--depth], 0 : INVALID_CONTEXT; }
int cuCtxSetCurrent(struct context *context) {
    depth -= depth > 0;
    if (context) stack[depth++] = context;
    return 0;
}
int cuDeviceGetUuid_v2(char *uuid, int device) {
    return physical(device) < 0 ? INVALID_DEVICE : (memset(uuid, UUID_BYTE + physical(device), 16), 0);
}

static void *reserve(size_t size, int protection) {
    char *start = mmap(NULL, size + GRANULE, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start + -(uintptr_t)start % GRANULE;
}

static int take(void **out, size_t size, int device) {
    if (device < 0) return INVALID_CONTEXT;
    if (size == 0) return *out = NULL, 0;
    pthread_mutex_lock(&lock);
    int fits = size <= CAPACITY - used[device];
    if (fits) {
        struct allocation *new = malloc(sizeof *new);
        *new = (struct allocation){allocations, *out = reserve(size, PROT_READ | PROT_WRITE), size, device, 1};
        allocations = new, used[device] += size;
        tell_nvml();
    }
    pthread_mutex_unlock(&lock);
    return fits ? 0 : OUT_OF_MEMORY;
}

static int give_back(void *address) {
    pthread_mutex_lock(&lock);
    struct allocation **link = &allocations;
    while (*link && (*link)->address != address) link = &(*link)->next;
    struct allocation *old = *link;
    if (old && --old->users == 0) {
        *link = old->next, used[old->device] -= old->size;
        munmap(address, old->size), free(old), tell_nvml();
    }
    pthread_mutex_unlock(&lock);
    return address && !old;
}

int standin_owner(const void *address) {
    int owner = -1;
    pthread_mutex_lock(&lock);
    for (struct allocation *each = allocations; each; each = each->next)
        if ((size_t)((char *)address - (char *)each->address) < each->size) owner = each->device;
    pthread_mutex_unlock(&lock);
    return owner;
}

int cuMemAlloc_v2(void **out, size_t size) { return take(out, size, standin_device()); }
int cuMemAllocManaged(void **out, size_t size, int flags) { return take(out, size, standin_device()); }
int cuMemAllocAsync(void **out, size_t size, void *stream) { return take(out, size, standin_device()); }
int cuMemAllocPitch_v2(void **out, size_t *pitch, size_t width, size_t height, int element) {
    return take(out, (*pitch = (width + 511) & ~511ul) * height, standin_device());
}
int cuMemHostAlloc(void **out, size_t size, int flags) { return take(out, size, HOST); }
int cuMemFree_v2(void *address) { return give_back(address); }
int cuMemFreeAsync(void *address, void *stream) { return give_back(address); }
int cuMemFreeHost(void *address) { return give_back(address); }
int cuMemGetInfo_v2(size_t *free, size_t *total) {
    return depth ? *free = CAPACITY - used[standin_device()], *total = CAPACITY, 0 : INVALID_CONTEXT;
}

/* Returns a handle to the memory, with one more reference. The lock must be held. */
static size_t refer_to(struct allocation *memory) {
    size_t handle = 1;
    while (handle < MAX_HANDLES && !(handles[handle].references && handles[handle].memory == memory)) handle++;
    if (handle == MAX_HANDLES)
        for (handle = 1; handles[handle].references;) handle++;
    handles[handle].memory = memory, handles[handle].references++;
    return handle;
}

/* The third and fourth ints of the properties are the kind of place, of which 1 is a device, and its index. */
int cuMemCreate(size_t *handle, size_t size, const int *properties, long flags) {
    void *address;
    pthread_mutex_lock(&lock);
    int status = size ? take(&address, size, properties[2] == 1 ? properties[3] : HOST) : INVALID_VALUE;
    if (!status) *handle = refer_to(allocations);
    pthread_mutex_unlock(&lock);
    return status;
}

int cuMemRetainAllocationHandle(size_t *handle, char *address) {
    pthread_mutex_lock(&lock);
    struct mapping *found = mappings;
    while (found && (size_t)(address - found->address) >= found->size) found = found->next;
    if (found) found->memory->users++, *handle = refer_to(found->memory);
    pthread_mutex_unlock(&lock);
    return found ? 0 : INVALID_VALUE;
}

int cuMemRelease(size_t handle) {
    pthread_mutex_lock(&lock);
    int is_open = handle < MAX_HANDLES && handles[handle].references > 0;
    if (is_open) handles[handle].references--, give_back(handles[handle].memory->address);
    pthread_mutex_unlock(&lock);
    return is_open ? 0 : INVALID_VALUE;
}

int cuMemMap(void *address, size_t size, size_t offset, size_t handle, long flags) {
    pthread_mutex_lock(&lock);
    int fits = handle < MAX_HANDLES && handles[handle].references && size <= handles[handle].memory->size;
    if (fits) {
        struct mapping *new = malloc(sizeof *new);
        *new = (struct mapping){mappings, address, size, handles[handle].memory};
        mappings = new, new->memory->users++;
    }
    pthread_mutex_unlock(&lock);
    return fits ? mprotect(address, size, PROT_READ | PROT_WRITE) : INVALID_VALUE;
}

int cuMemUnmap(char *address, size_t size) {
    pthread_mutex_lock(&lock);
    for (struct mapping **link = &mappings, *each; (each = *link);)
        if ((size_t)(each->address - address) < size)
            *link = each->next, give_back(each->memory->address), free(each);
        else
            link = &each->next;
    pthread_mutex_unlock(&lock);
    return mprotect(address, size, PROT_NONE);
}

int cuMemAddressReserve(void **out, size_t size) { return *out = reserve(size, PROT_NONE), 0; }
int cuMemGetAllocationGranularity(size_t *size) { return *size = GRANULE, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int *value) { return *value = 0, 0; }
