/* Something to attach to: a process with a thread, a child and a grandchild. It obeys one letter a line:
   a: each of the four allocates       n: a new child allocates       c: 200,000 malloc/free pairs
   w: allocate under 30,000 stacks     t: print whether this process has been made to trap
   It answers each with a line, and exits at the end of its input. */
#include "common.h"

MARKED void in_main(void) { keep(malloc(4000)); }
MARKED void in_thread(void) { keep(malloc(3000)); }
MARKED void in_descendant(void) { keep(malloc(2000)); }
MARKED void in_new_child(void) { keep(malloc(1000)); }
MARKED void churn(void) { free(keep(malloc(50))); }

MARKED void branch(int depth, int path) {
    if (depth == 0) keep(malloc(1));
    else if (path & 1) branch(depth - 1, path >> 1), keep(NULL);
    else branch(depth - 1, path >> 1);
    STAY();
}

static int orders[3][2], done[2];

static void obey(int helper, void (*work)(void)) {
    char byte = 0;
    while (write(done[1], &byte, 1) == 1 && read(orders[helper][0], &byte, 1) == 1) work();
}

static void *thread_main(void *unused) { return obey(0, in_thread), NULL; }

static void await_helpers(void) {
    char byte;
    for (int helper = 0; helper < 3; helper++) CHECK(read(done[0], &byte, 1) == 1);
}

static int has_breakpoint(void) { return memmem((void *)malloc, 8, BREAKPOINT, sizeof BREAKPOINT) != NULL; }

int main(void) {
    pthread_t thread;
    CHECK(!pipe(done) && !pipe(orders[0]) && !pipe(orders[1]) && !pipe(orders[2]));
    if (fork() == 0) {
        close(orders[1][1]), close(orders[2][1]);
        obey(fork() == 0 ? 2 : 1, in_descendant);
        _exit(0);
    }
    CHECK(pthread_create(&thread, NULL, thread_main, NULL) == 0);
    await_helpers();
    void *early = keep(malloc(1));
    setlinebuf(stdout);
    puts("ready");
    for (int order; (order = getchar()) != EOF;) {
        if (order == 'a') {
            in_main(), free(early), early = NULL;
            for (int helper = 0; helper < 3; helper++) CHECK(write(orders[helper][1], "", 1) == 1);
            await_helpers();
        }
        if (order == 'n' && (fork() == 0 ? in_new_child(), _exit(0), 0 : wait(NULL)) < 0) return 1;
        for (int n = 0; order == 'c' && n < 200000; n++) churn();
        for (int path = 0; order == 'w' && path < 30000; path++) branch(160, path);
        if (order != '\n') puts(order == 't' && has_breakpoint() ? "trapped" : "ok");
    }
    return 0;
}
