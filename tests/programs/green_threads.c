/* Two green threads that a timer switches between at any instruction, inside malloc too. Each allocates from a
   size class of its own in the thread's cache, so that malloc's own state stays sound. */
#include "common.h"
#include <sys/time.h>
#include <ucontext.h>

enum { ROUNDS = 5000 };
static ucontext_t contexts[2];
static volatile int current, finished;

static void on_tick(int number) {
    current ^= 1;
    swapcontext(&contexts[!current], &contexts[current]);
}

MARKED void work(size_t size) {
    for (int round = 0; round < ROUNDS; round++) free(keep(malloc(size)));
    __atomic_add_fetch(&finished, 1, __ATOMIC_SEQ_CST);
    while (finished < 2) {
    }
    _exit(0);
}

static void second(void) { work(200); }

int main(void) {
    static char stack[1 << 16];
    free(keep(malloc(24))), free(keep(malloc(200)));
    getcontext(&contexts[1]);
    contexts[1].uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    makecontext(&contexts[1], second, 0);
    signal(SIGALRM, on_tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    work(24);
}
