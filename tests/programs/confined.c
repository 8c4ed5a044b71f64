/* Changes its own surroundings in one way, named by argv[1], and then allocates in itself, a new thread and a child.
   With `exec PROGRAM...` it runs that under a filter that allows only what the dynamic linker needs. */
#include "common.h"
#include "filter.h"
#include <fcntl.h>
#include <grp.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/stat.h>

enum { BLOCKS = 1000, FILES = 64, NOBODY = 65534 };

#define ALLOCATES(name) \
    MARKED void *name(void *unused) { \
        for (int n = 0; n < BLOCKS; n++) keep(malloc(100)); \
        return NULL; \
    }
ALLOCATES(before)
ALLOCATES(in_main)
ALLOCATES(in_thread)
ALLOCATES(in_child)

/* With a stack of its own, one arena and a busy wait, a thread needs neither mmap nor futex. */
static void allocate_everywhere(void) {
    static _Alignas(4096) char stack[1 << 20];
    pthread_attr_t attributes;
    pthread_t thread;
    in_main(NULL);
    CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstack(&attributes, stack, sizeof stack));
    CHECK(pthread_create(&thread, &attributes, in_thread, NULL) == 0);
    while (pthread_tryjoin_np(thread, NULL) != 0) {
    }
    if (fork() == 0) in_child(NULL), _exit(0);
    reap_all();
}

#ifdef __aarch64__
#define LOADER_CALLS ALLOW(faccessat)
#else
#define LOADER_CALLS ALLOW(access), ALLOW(arch_prctl)
#endif

int main(int argc, char **argv) {
#define IS(way) (strcmp(argv[1], way) == 0)
    mallopt(M_ARENA_MAX, 1);
    before(NULL);
    if (IS("exec")) {
        CONFINE(ALLOW(execve), ALLOW(brk), ALLOW(mmap), ALLOW(munmap), ALLOW(mprotect), ALLOW(openat),
                ALLOW(newfstatat), ALLOW(fstat), ALLOW(read), ALLOW(pread64), ALLOW(close), LOADER_CALLS,
                ALLOW(set_tid_address), ALLOW(set_robust_list), ALLOW(rseq), ALLOW(prlimit64), ALLOW(getrandom),
                ALLOW(exit_group));
        return execv(argv[2], argv + 2);
    }
    if (IS("seccomp")) {
        CONFINE(ALLOW(brk), ALLOW(clone), ALLOW(clone3), ALLOW(rt_sigaction), ALLOW(rt_sigprocmask), ALLOW(rseq),
                ALLOW(set_robust_list), ALLOW(wait4), ALLOW(exit), ALLOW(exit_group));
    }
    if (IS("user")) CHECK(!setgroups(0, NULL) && !setgid(NOBODY) && !setuid(NOBODY));
    if (IS("no-descriptors")) CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0}) == 0);
    if (IS("close")) {
        /* Whoever still used a closed descriptor would now write to this file, or close it. */
        closefrom(0);
        for (int n = 0; n < FILES; n++) CHECK(open("reused", O_RDWR | O_CREAT, 0600) == n);
    }
    allocate_everywhere();
    struct stat file;
    for (int n = 0; IS("close") && n < FILES; n++) CHECK(fstat(n, &file) == 0 && file.st_size == 0);
    if (IS("close")) CHECK(dup(0) == FILES);
    return 0;
}
