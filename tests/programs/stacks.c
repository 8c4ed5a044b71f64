/* Allocates under stacks that are hard to walk. Each allocates twice: the daemon walks the first, from a copy,
   and the kernel the second. The arguments are two builds of plugin.c. */
#include "common.h"
#include <alloca.h>
#include <dlfcn.h>
#include <sys/time.h>
#include <time.h>

#define LEAF(name) \
    MARKED void name(void) { keep(malloc(1)); }
LEAF(deep_leaf) LEAF(too_deep_leaf) LEAF(large_leaf) LEAF(odd_leaf) LEAF(handler_leaf) LEAF(altstack_leaf)
LEAF(thread_leaf) LEAF(timer_leaf) LEAF(bare_leaf)

MARKED void recurse(int depth, void (*leaf)(void)) {
    depth > 1 ? recurse(depth - 1, leaf) : leaf();
    STAY();
}

/* Most of each frame's pages are never touched. */
MARKED void large_frames(int depth) {
    char buffer[30 << 10];
    keep(buffer);
    depth > 1 ? large_frames(depth - 1) : large_leaf();
    STAY();
}

MARKED void realigned(int size) {
    _Alignas(64) char aligned[64];
    keep(aligned), keep(alloca(size));
    odd_leaf();
    STAY();
}

MARKED void variable_frame(int size) {
    keep(alloca(size));
    realigned(size);
    STAY();
}

static volatile sig_atomic_t ticks;

MARKED void handler(int number) {
    if (number == SIGALRM && ticks < 200) timer_leaf(), ticks++;
    if (number == SIGUSR1) handler_leaf();
    if (number == SIGUSR2) altstack_leaf();
    STAY();
}

MARKED void interrupted(int number) {
    raise(number);
    STAY();
}

/* Most ticks land in the vDSO, and some in the procedure linkage table. */
MARKED void spin(void) {
    struct timespec now;
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL);
    while (ticks < 200) clock_gettime(CLOCK_MONOTONIC, &now);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

MARKED void *thread_main(void *unused) {
    thread_leaf();
    return keep(NULL);
}

MARKED void load(const char *path) {
    void *plugin = dlopen(path, RTLD_NOW);
    CHECK(plugin);
    ((void (*)(void))dlsym(plugin, "enter"))();
    printf("%p\n", dlsym(plugin, "enter"));
    dlclose(plugin);
}

void without_unwind_info(void);
#ifdef __aarch64__
#define CALL_BARE_LEAF "str x30, [sp, #-16]!\nbl bare_leaf\nldr x30, [sp], #16\n"
#else
#define CALL_BARE_LEAF "push %rax\ncall bare_leaf\npop %rax\n"
#endif
__asm__(".text\n.type without_unwind_info, @function\nwithout_unwind_info:\n" CALL_BARE_LEAF
        "ret\n.size without_unwind_info, .-without_unwind_info");

MARKED void everything(char **plugins) {
    pthread_t thread;
    recurse(240, deep_leaf);
    recurse(300, too_deep_leaf);
    large_frames(4);
    variable_frame(100);
    interrupted(SIGUSR1);
    interrupted(SIGUSR2);
    CHECK(pthread_create(&thread, NULL, thread_main, NULL) == 0 && pthread_join(thread, NULL) == 0);
    load(plugins[0]), load(plugins[1]);
    without_unwind_info();
    usleep(200000);
}

int main(int argc, char **argv) {
    static char altstack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = altstack, .ss_size = sizeof altstack}, NULL);
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    signal(SIGUSR1, handler), signal(SIGALRM, handler);
    for (volatile int round = 0; round < 2; round++) everything(argv + 1);
    spin();
    return 0;
}
