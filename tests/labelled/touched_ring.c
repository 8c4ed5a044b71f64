// A ring of fixed size is mapped once, and its pages are touched as the first lap goes round.
// Label: healthy
// Part: held out
// Trace: --heap=off
#include <sys/mman.h>

#include "service.h"

int main(void) {
    char *ring = mmap(0, 64 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int request = 0; serving(10); request++) {
        background(request);
        memset(ring + (request % 2048 << 15), 1, 1 << 15);
    }
}
