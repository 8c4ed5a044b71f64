/* Prints how much room a block has, and leaks it. */
#include "common.h"
#include <malloc.h>

MARKED void known_leak(void) {
    for (int n = 0; n < 10; n++) printf("%zu\n", malloc_usable_size(malloc(100)));
}

int main(void) {
    known_leak();
    return 0;
}
