/* Calls each of CUDA's allocating functions, and says whether cudaMalloc failed. It needs no headers. */
#include "../programs/common.h"

struct extent {
    size_t width, height, depth;
};
int cudaMalloc(void **, size_t), cudaMallocManaged(void **, size_t, int), cudaMallocAsync(void **, size_t, void *);
int cudaMallocPitch(void **, size_t *, size_t, size_t), cudaMalloc3D(void **, struct extent), cudaSetDevice(int);
int cudaMallocHost(void **, size_t), cudaHostRegister(void *, size_t, int), cudaFree(void *), cudaFreeHost(void *);
__attribute__((weak)) int cuMemAlloc_v2(void **, size_t);

static void *block[4];
#define CALL(name, call) \
    MARKED int name(void) { return (intptr_t)keep((void *)(intptr_t)(call)); }
CALL(by_malloc, cudaMalloc(block, 1001))
CALL(by_managed, cudaMallocManaged(block, 1002, 1))
CALL(by_async, cudaMallocAsync(block, 1003, NULL))
CALL(by_pitch, cudaMallocPitch(block, (size_t *)&block[1], 100, 3))
CALL(by_volume, cudaMalloc3D(block, (struct extent){100, 3, 5}))
CALL(by_host, cudaMallocHost(block, 1004))
CALL(by_register, cudaHostRegister(block, 1005, 0))
CALL(by_driver, cuMemAlloc_v2(block, 1006))
CALL(too_much, cudaMalloc(block, 1ul << 40))

int main(void) {
    int status = by_malloc();
    if (status != 0) return printf("%d\n", status), 0;
    CHECK(cudaSetDevice(1) == 0 && cudaSetDevice(9) != 0);
    CHECK(!by_managed() && !by_async() && !by_pitch() && !by_volume() && !by_register() && !by_driver());
    CHECK(!by_host() && !cudaFreeHost(*block) && !by_host());
    CHECK(!by_malloc() && !cudaSetDevice(0) && !cudaFree(*block) && !cudaMalloc(block, 0) && too_much() == 2);
    return 0;
}
