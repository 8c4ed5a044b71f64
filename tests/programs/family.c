/* Calls each function of the malloc family, in each way that it can end. */
#include "common.h"
#include <malloc.h>

static volatile size_t huge = SIZE_MAX / 2;

MARKED void *by_malloc(void) { return keep(malloc(101)); }
MARKED void *by_calloc(void) { return keep(calloc(3, 34)); }
MARKED void *by_realloc_of_null(void) { return keep(realloc(keep(NULL), 103)); }
MARKED void *by_reallocarray(void) { return keep(reallocarray(NULL, 8, 13)); }
MARKED void *by_aligned_alloc(void) { return keep(aligned_alloc(64, 128)); }
MARKED void *by_memalign(void) { return keep(memalign(64, 106)); }
MARKED void *by_valloc(void) { return keep(valloc(107)); }
MARKED void *by_pvalloc(void) { return keep(pvalloc(108)); }
MARKED void *by_small_alignment(void) { return keep(memalign(8, 109)); }
MARKED void *by_zero(void) { return keep(malloc(0)); }
MARKED void *by_mmap(void) { return keep(malloc(10 << 20)); }
MARKED void *by_posix_memalign(void) {
    void *block;
    CHECK(posix_memalign(&block, 256, 105) == 0);
    return block;
}

MARKED void *before_growing(void) { return keep(malloc(10)); }
MARKED void *grown(void *block) { return keep(realloc(block, 100000)); }
MARKED void *before_zeroing(void) { return keep(malloc(20)); }
MARKED void *zeroed(void *block) { return keep(realloc(block, 0)); }
MARKED void *survivor(void) { return keep(malloc(30)); }

MARKED void failing(void *block) {
    void *untouched = &untouched;
    CHECK(!keep(malloc(huge)));
    CHECK(!keep(calloc(huge + 1, 2))); /* The product wraps to 0. */
    CHECK(!keep(realloc(keep(block), huge)));
    CHECK(!keep(reallocarray(keep(block), huge + 1, 2)));
    CHECK(!keep(memalign(64, huge)));
    CHECK(posix_memalign(&untouched, 3, 8) != 0);
    CHECK(posix_memalign(&untouched, 64, huge) != 0);
}

MARKED void *temporary(void) { return keep(malloc(7)); }
MARKED void *lasting(void) { return keep(malloc(9)); }

int main(void) {
    void *(*const ways[])(void) = {by_malloc,  by_calloc,          by_realloc_of_null, by_reallocarray,
                                   by_valloc,  by_aligned_alloc,   by_memalign,        by_posix_memalign,
                                   by_pvalloc, by_small_alignment, by_zero,            by_mmap};
    enum { WAYS = sizeof ways / sizeof *ways };
    void *blocks[WAYS][5];
    for (int way = 0; way < WAYS; way++)
        for (int n = 0; n < 5; n++) CHECK(blocks[way][n] = ways[way]());
    for (int way = 0; way < WAYS; way++)
        for (int n = 0; n < 2; n++) free(blocks[way][n]);
    free(keep(NULL));

    CHECK(grown(before_growing()));
    CHECK(!zeroed(before_zeroing()));
    failing(survivor());
    for (int n = 0; n < 100; n++) {
        void *first = lasting(), *second = temporary(), *third = temporary();
        free(second), free(third), free(first);
    }
    return 0;
}
