/* A signal handler that allocates while the interrupted code is inside realloc, with its return probe pending.
   realloc faults when it copies from a protected page; the handler is served from the thread's cache. */
#include "common.h"
#include <sys/mman.h>

enum { SIZE = 64 << 10 };
static char *page;

MARKED void on_fault(int number) {
    keep(malloc(24));
    mprotect(page, PAGE, PROT_READ | PROT_WRITE);
}

MARKED void *outer(void *block) { return keep(realloc(block, SIZE + 8192)); }

int main(void) {
    signal(SIGSEGV, on_fault);
    for (volatile int round = 0; round < 2; round++) {
        char *block = keep(malloc(SIZE));
        keep(malloc(SIZE));
        free(keep(malloc(24)));
        page = (char *)(((uintptr_t)block + 2 * PAGE) & -PAGE);
        mprotect(page, PAGE, PROT_NONE);
        outer(block);
        usleep(200000);
    }
    return 0;
}
