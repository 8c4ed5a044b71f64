/* A library with an allocator of its own, which it uses as soon as it is loaded. By default that has jemalloc's names,
   with a prefix. With -DUNKNOWN it has none that memtrace knows. With -DINLINED it has only mimalloc's slow path. */
#include "common.h"
#include <sys/mman.h>

#define OWN MARKED __attribute__((visibility("hidden")))
#define PAGES(size) mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)

#if defined UNKNOWN
#define take carve
#elif defined INLINED
#define take _mi_malloc_generic
#else
#define take own_mallocx
OWN void own_sdallocx(void *block, size_t size) { CHECK(munmap(block, size) == 0); }
#endif

OWN void *take(size_t size) { return keep(PAGES(size)); }

/* Real ones are larger, and a small file is not searched. */
const char padding[16 << 10] = {1};

__attribute__((constructor)) MARKED static void at_load(void) { keep(take(1000)); }

/* Fills 64 MiB, and gives it back. */
void enter(void) {
    void *table = take(64 << 20);
    CHECK(munmap(memset(keep(table), 1, 64 << 20), 64 << 20) == 0);
}
