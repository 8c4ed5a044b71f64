/* A timer's handler allocates while the program does, at any instruction. Each has a size class of its own in the
   thread's cache, so that malloc's state stays sound. With `altstack` the handler has another stack, and with `jump`
   it leaves by longjmp, from anywhere but libc. Prints the number of pairs in the program and in the handler. */
#include "common.h"
#include <link.h>
#include <setjmp.h>
#include <sys/time.h>
#include <ucontext.h>

enum { TICKS = 300, LATER = 1000 };
static volatile long pairs, ticks;
static int jumps;
static struct dl_find_object libc;
static sigjmp_buf escape;

MARKED void in_handler(void) { free(keep(malloc(200))); }
MARKED void in_loop(void) { free(keep(malloc(24))); }
MARKED void afterwards(void) { keep(malloc(500)); }

static void on_tick(int number, siginfo_t *info, void *context) {
#ifdef __aarch64__
    void *at = (void *)((ucontext_t *)context)->uc_mcontext.pc;
#else
    void *at = (void *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
#endif
    if (ticks == TICKS) return;
    in_handler();
    ticks++;
    if (jumps && (at < libc.dlfo_map_start || at >= libc.dlfo_map_end)) siglongjmp(escape, 1);
}

int main(int argc, char **argv) {
#define IS(way) (strcmp(argv[1], way) == 0)
    static char stack[1 << 16];
    jumps = IS("jump");
    CHECK(_dl_find_object(puts, &libc) == 0);
    free(keep(malloc(24))), free(keep(malloc(200)));
    CHECK(sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL) == 0);
    struct sigaction action = {.sa_sigaction = on_tick, .sa_flags = SA_SIGINFO | (IS("altstack") ? SA_ONSTACK : 0)};
    CHECK(sigaction(SIGALRM, &action, NULL) == 0);
    if (sigsetjmp(escape, 1) == 0) setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    while (ticks < TICKS) in_loop(), pairs++;
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    for (int n = 0; n < LATER; n++) afterwards();
    printf("%ld %ld\n", pairs, ticks);
    return 0;
}
