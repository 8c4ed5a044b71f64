/* A library that uses the driver's handles as NCCL does. */
#include "../programs/common.h"

int cuMemCreate(size_t *, size_t, const int *, long), cuMemRelease(size_t), cuMemAddressReserve(char **, size_t);
int cuMemMap(char *, size_t, size_t, size_t, long), cuMemUnmap(char *, size_t);
int cuMemRetainAllocationHandle(size_t *, char *);

/* `place` is a CUmemLocationType. It leaves one reference and one mapping. */
char *buffer_new(int place, int index, size_t size, size_t *handle) {
    char *address;
    CHECK(!cuMemCreate(handle, size, (int[8]){1, 0, place, index}, 0));
    CHECK(!cuMemAddressReserve(&address, size) && !cuMemMap(address, size, 0, *handle, 0));
    return address;
}

/* It has not kept the handle, so it gets a second reference, and drops both. */
void buffer_free(char *address, size_t size) {
    size_t handle;
    CHECK(!cuMemRetainAllocationHandle(&handle, address + 1) && !cuMemRelease(handle));
    CHECK(!cuMemUnmap(address, size) && !cuMemRelease(handle));
}
