/* Frees a block that has a mapping of its own, and at once gets another at the same address. */
#include "common.h"
#include <malloc.h>

enum { BLOCKS = 100, SIZE = 1 << 20 };

int main(void) {
    static char *kept[BLOCKS];
    mallopt(M_MMAP_THRESHOLD, SIZE / 8);
    /* After this many calls, a recorder knows that its thread is alone. */
    for (int n = 0; n < 1000; n++) free(keep(malloc(9)));
    for (int n = 0; n < BLOCKS; n++) {
        free(keep(malloc(SIZE)));
        kept[n] = malloc(SIZE);
    }
    for (int n = 0; n < BLOCKS; n++) keep(memset(kept[n], 1, SIZE));
    return 0;
}
