/* A library that allocates while a word of memory has another value. */
#include "common.h"

void allocate_with(volatile uint64_t *place, uint64_t value) {
    uint64_t old = *place;
    *place = value;
    void *block = keep(malloc(7777));
    *place = old;
    free(block);
}
