/* A library with an allocator that memtrace doesn't know. */
#include <stddef.h>

void *malloc(size_t size) {
    static _Alignas(16) char pool[1 << 20];
    static size_t used;
    return pool + (used += (size + 15) & ~15ul) - ((size + 15) & ~15ul);
}

void free(void *block) {}
