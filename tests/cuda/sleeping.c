/* A pluggable allocator like that of vLLM's sleep mode, which can take the memory from under its segment and put it back. */
#include <stddef.h>

int cuMemCreate(size_t *, size_t, const int *, long), cuMemRelease(size_t), cuMemAddressReserve(void **, size_t);
int cuMemMap(void *, size_t, size_t, size_t, long), cuMemUnmap(void *, size_t), cudaMalloc(void **, size_t);

static void *address;
static size_t size, handle;

int wake(void) { return cuMemCreate(&handle, size, (int[8]){1, 0, 1, 0}, 0) ?: cuMemMap(address, size, 0, handle, 0); }
int fall_asleep(void) { return cuMemUnmap(address, size) ?: cuMemRelease(handle); }

/* It serves one segment. */
void *allocate(size_t wanted, int device, void *stream) {
    cuMemAddressReserve(&address, size = wanted);
    return wake() ? NULL : address;
}
void release(void *segment, size_t wanted, int device, void *stream) { fall_asleep(); }

/* Memory of its own, which is none of PyTorch's. */
int scratch(void) {
    void *block;
    return cudaMalloc(&block, 6 << 20) == 0 && block;
}
