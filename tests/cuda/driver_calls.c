/* Uses only the driver, as JAX does: its contexts, and through collective.c its handles. Then it waits. */
#include "../programs/common.h"

enum { MIB = 1 << 20, DEVICE = 1, HOST_NUMA = 3 };
int cuDevicePrimaryCtxRetain(void **, int), cuCtxCreate_v2(void **, int, int), cuCtxCreate_v4(void **, void *, int, int);
int cuCtxSetCurrent(void *), cuCtxPushCurrent_v2(void *), cuCtxPopCurrent_v2(void **), cuCtxDestroy_v2(void *);
int cuMemAlloc_v2(void **, size_t), cuMemRelease(size_t), cuMemRetainAllocationHandle(size_t *, char *);
int cuMemMap(char *, size_t, size_t, size_t, long), cuMemUnmap(char *, size_t), cuDeviceGetUuid_v2(char *, int);
char *buffer_new(int, int, size_t, size_t *);
void buffer_free(char *, size_t);

static void take(size_t size) {
    void *block;
    CHECK(!cuMemAlloc_v2(&block, size));
}

static void *in_thread(void *context) { return cuCtxSetCurrent(context), take(16), NULL; }

/* Device 0 gets 1 + 4 + 64 bytes, and device 1 gets 2 + 8 + 16 + 32. */
static void contexts(void) {
    void *first, *second, *own;
    pthread_t thread;
    CHECK(!cuDevicePrimaryCtxRetain(&first, 0) && !cuDevicePrimaryCtxRetain(&second, 1));
    cuCtxSetCurrent(first), take(1);
    cuCtxPushCurrent_v2(second), take(2);
    cuCtxPopCurrent_v2(&own), take(4);
    CHECK(!cuCtxCreate_v2(&own, 0, 1));
    take(8), cuCtxDestroy_v2(own);
    CHECK(!pthread_create(&thread, NULL, in_thread, second) && !pthread_join(thread, NULL));
    CHECK(!cuCtxCreate_v4(&own, NULL, 0, 1));
    take(32), cuCtxSetCurrent(NULL);
    CHECK(cuCtxCreate_v2(&own, 0, 9));
    take(64);
}

/* The host keeps 64 MiB, device 0 keeps 4 and device 1 keeps 32. */
static void handles(void) {
    size_t handle, again;
    buffer_new(HOST_NUMA, 0, 64 * MIB, &handle);
    buffer_new(DEVICE, 1, 32 * MIB, &handle);
    CHECK(!cuMemRelease(handle));
    /* This one gets the same number. */
    buffer_free(buffer_new(DEVICE, 1, 8 * MIB, &again), 8 * MIB);
    CHECK(again == handle);

    char *address = buffer_new(DEVICE, 0, 4 * MIB, &handle);
    CHECK(!cuMemRetainAllocationHandle(&again, address) && !cuMemUnmap(address, 4 * MIB) && !cuMemRelease(handle));
    /* A mapping that fails keeps nothing alive. */
    address = buffer_new(DEVICE, 0, 2 * MIB, &handle);
    CHECK(!cuMemUnmap(address, 2 * MIB) && cuMemMap(address, 4 * MIB, 0, handle, 0) && !cuMemRelease(handle));
}

int main(void) {
    char uuid[16];
    CHECK(!cuDeviceGetUuid_v2(uuid, 0) && !cuDeviceGetUuid_v2(uuid, 1));
    contexts();
    handles();
    puts("ready"), fflush(stdout);
    while (getchar() != EOF) {}
}
