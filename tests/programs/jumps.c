/* Leaves realloc by longjmp, more often than the kernel keeps pending returns, and allocates after each jump from
   above, beside and below the abandoned call. realloc faults when it copies from a protected page. */
#include "common.h"
#include <setjmp.h>
#include <sys/mman.h>

enum { ROUNDS = 100 };
#define SIZE (4 * PAGE)
static sigjmp_buf escape;

static void on_fault(int number) { siglongjmp(escape, 1); }

MARKED void abandoned(void *block) { keep(realloc(block, 2 * SIZE)); }
MARKED void after_jump(void *unused) { keep(malloc(100)); }

MARKED void descend(int depth, void (*leaf)(void *), void *block) {
    depth > 0 ? descend(depth - 1, leaf, block) : leaf(block);
    STAY();
}

int main(void) {
    signal(SIGSEGV, on_fault);
    static int jumped;
    for (volatile int round = 0; round < ROUNDS; round++) {
        char *block = keep(malloc(SIZE));
        keep(malloc(SIZE));
        char *volatile page = (char *)(((uintptr_t)block + 2 * PAGE) & -PAGE);
        mprotect(page, PAGE, PROT_NONE);
        if (sigsetjmp(escape, 1) == 0) descend(3, abandoned, block);
        else jumped++;
        mprotect(page, PAGE, PROT_READ | PROT_WRITE);
        descend(round % 7, after_jump, NULL);
    }
    printf("%d jumps\n", jumped);
    return 0;
}
