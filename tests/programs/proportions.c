/* Blocks far below, near and far above a sampling interval of 16 KiB. Each site allocates 32 MB, and frees half. */
#include "common.h"

enum { TOTAL = 32000000 };

#define SITE(name, size, call) \
    MARKED void name(void) { \
        static void *blocks[TOTAL / size]; \
        for (int n = 0; n < TOTAL / size; n++) blocks[n] = keep(call); \
        for (int n = 0; n < TOTAL / size; n += 2) free(blocks[n]); \
    }
SITE(small, 200, malloc(200))
SITE(medium, 16000, calloc(16, 1000))
SITE(large, 1000000, aligned_alloc(64, 1000000))
SITE(resized, 4000, realloc(keep(malloc(8)), 4000))

int main(void) {
    small(), medium(), large(), resized();
    return 0;
}
