/* Starts a child in each way, and allocates before and after each. Every child allocates blocks of its own size. */
#include "common.h"
#include <spawn.h>
#include <sys/syscall.h>

enum { BLOCKS = 10 };

MARKED void in_parent(void) { keep(malloc(77)); }

MARKED void in_child(size_t size) {
    for (int n = 0; n < BLOCKS; n++) keep(malloc(size));
}

static void next(void) { reap_all(), in_parent(); }

int main(int argc, char **argv) {
    if (argc > 1) return in_child(atoi(argv[1])), 0;
    pid_t child;
    next();
    if (fork() == 0) in_child(100), _exit(0);
    next();
    /* These two run no handler of pthread_atfork. */
    if (_Fork() == 0) in_child(200), _exit(0);
    next();
    if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0) in_child(300), _exit(0);
    next();
    if (fork() == 0) execl(argv[0], argv[0], "400", NULL), _exit(98);
    next();
    if (vfork() == 0) execl(argv[0], argv[0], "500", NULL), _exit(98);
    next();
    CHECK(posix_spawn(&child, argv[0], NULL, NULL, (char *[]){argv[0], "600", NULL}, environ) == 0);
    next();
    CHECK(system("./offspring 700") == 0);
    next();
    /* This one shares its parent's heap. */
    if (vfork() == 0) in_child(800), _exit(0);
    next();
    CHECK(execl("./missing", "missing", NULL) < 0);
    next();
    return execl(argv[0], argv[0], "900", NULL);
}
