// Uses PyTorch's CUDA allocator with no Python, and catches its out-of-memory error.
#include <c10/cuda/CUDACachingAllocator.h>

#include "../programs/common.h"

namespace allocator = c10::cuda::CUDACachingAllocator;

extern "C" MARKED void *load_model() { return keep(allocator::raw_alloc(3 << 20)); }

int main() {
    allocator::init(2);
    load_model();
    allocator::raw_delete(load_model());
    try {
        allocator::raw_alloc(1ul << 40);
    } catch (const c10::OutOfMemoryError &) {
        printf("%ld\n", allocator::getDeviceStats(0).allocated_bytes[0].current);
    }
}
