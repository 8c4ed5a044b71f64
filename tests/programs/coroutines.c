/* Two coroutines on stacks from the heap, which allocate in turn. */
#include "common.h"
#include <ucontext.h>

enum { ROUNDS = 500, STACK = 64 << 10 };
static ucontext_t contexts[3];

MARKED void marked(size_t size) { keep(malloc(size)); }

#define COROUTINE(name, own, other, size) \
    MARKED void name(void) { \
        for (int round = 0; round < ROUNDS; round++) marked(size), swapcontext(&contexts[own], &contexts[other]); \
    }
COROUTINE(ping, 0, 1, 10)
COROUTINE(pong, 1, 0, 20)

int main(void) {
    for (int n = 0; n < 2; n++) {
        getcontext(&contexts[n]);
        contexts[n].uc_stack = (stack_t){.ss_sp = malloc(STACK), .ss_size = STACK};
        contexts[n].uc_link = &contexts[2];
        makecontext(&contexts[n], n ? pong : ping, 0);
    }
    swapcontext(&contexts[2], &contexts[0]);
    puts("done");
    return 0;
}
