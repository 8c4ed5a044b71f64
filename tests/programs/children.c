/* Starts processes in one way, named by argv[1], argv[2] times. Each makes MARKS allocations and exits. */
#include "common.h"
#include <sched.h>
#include <spawn.h>

enum { MARKS = 10 };
static char *leaf[] = {"/proc/self/exe", "leaf", "0", NULL};

MARKED void marked(void) {
    for (int n = 0; n < MARKS; n++) keep(malloc(1000));
}

MARKED void *inherited(void) { return keep(malloc(77)); }

static void *exec_leaf(void *unused) {
    execv(leaf[0], leaf);
    _exit(98);
}

static void *fork_leaf(void *unused) {
    if (fork() == 0) marked(), _exit(0);
    return NULL;
}

static void *outlive_main(void *main_thread) {
    pthread_join((pthread_t)main_thread, NULL);
    marked();
    exit(0);
}

static int outlive_parent(void *unused) {
    usleep(100000);
    marked();
    return 0;
}

static void on_thread(void *(*work)(void *)) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

int main(int argc, char **argv) {
#define IS(way) (strcmp(argv[1], way) == 0)
    if (IS("leaf")) return marked(), 0;
    void *block = inherited();
    for (int n = atoi(argv[2]); n > 0; n--) {
        pthread_t thread;
        pid_t child;
        if (IS("fork") && fork() == 0) free(block), marked(), _exit(0);
        if (IS("fork-exec") && fork() == 0) exec_leaf(NULL);
        if (IS("vfork-exec") && vfork() == 0) exec_leaf(NULL);
        if (IS("vfork") && vfork() == 0) marked(), _exit(0);
        if (IS("spawn")) CHECK(posix_spawn(&child, leaf[0], NULL, NULL, leaf, environ) == 0);
        if (IS("thread-exec") && fork() == 0) on_thread(exec_leaf);
        if (IS("thread-fork")) on_thread(fork_leaf);
        if (IS("main-thread-exit") && fork() == 0) {
            pthread_create(&thread, NULL, outlive_main, (void *)pthread_self());
            pthread_exit(NULL);
        }
        if (IS("daemon") && fork() == 0) {
            CHECK(daemon(0, 0) == 0);
            usleep(100000);
            exec_leaf(NULL);
        }
        if (IS("share")) {
            static char stack[1 << 16];
            _exit(clone(outlive_parent, stack + sizeof stack, CLONE_VM | SIGCHLD, NULL) < 0);
        }
        /* Each allocates after its child has exited, when it could have lost its probes with that child's. */
        if (IS("chain")) {
            int status;
            if (fork() == 0) continue;
            CHECK(wait(&status) > 0 && status == 0);
            marked();
            _exit(0);
        }
        if (n % 8 == 0) reap_all();
    }
    reap_all();
    return 0;
}
