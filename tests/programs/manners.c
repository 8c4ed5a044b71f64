/* Checks what a caller may expect of each allocator function, errno above all: in the first calls of a process, of
   a child, and of a thread that has nearly used up the smallest stack. Link it with -z now, since binding a symbol
   takes more stack than is left. */
#include "common.h"
#include <alloca.h>
#include <errno.h>
#include <limits.h>
#include <malloc.h>

enum { ROUNDS = 100 };

/* A row of unwind information has more registers on aarch64. */
#ifdef __aarch64__
enum { STACK_LEFT = 6144 };
#else
enum { STACK_LEFT = 4096 };
#endif

static volatile size_t huge = SIZE_MAX / 4;
static pthread_barrier_t found;
static void *stack_bottom;

/* The compiler assumes that malloc leaves errno alone, unless it is stopped. */
#define LEAVES(expected, condition) \
    do { \
        errno = EDOM, keep(NULL); \
        CHECK(condition); \
        keep(NULL); \
        CHECK(errno == (expected)); \
    } while (0)

static int is_aligned(void *block, size_t to) { return block && (uintptr_t)keep(block) % to == 0; }

MARKED void marked(void) {
    for (int round = 0; round < ROUNDS; round++) {
        void *blocks[5];
        LEAVES(EDOM, is_aligned(blocks[0] = malloc(100), 16));
        LEAVES(EDOM, is_aligned(blocks[1] = calloc(10, 10), 16));
        LEAVES(EDOM, is_aligned(blocks[2] = aligned_alloc(64, 128), 64));
        LEAVES(EDOM, is_aligned(blocks[3] = memalign(128, 100), 128));
        LEAVES(EDOM, posix_memalign(&blocks[4], 256, 100) == 0 && is_aligned(blocks[4], 256));
        LEAVES(EDOM, is_aligned(blocks[0] = realloc(blocks[0], 5000), 16));
        LEAVES(ENOMEM, !keep(malloc(huge)));
        LEAVES(ENOMEM, !keep(calloc(huge, huge)));
        LEAVES(ENOMEM, !keep(realloc(keep(blocks[0]), huge)));
        CHECK(malloc_usable_size(blocks[0]) >= 5000 && ((char *)keep(blocks[1]))[99] == 0);
        for (int n = 0; n < 5; n++) LEAVES(EDOM, (free(memset(keep(blocks[n]), 1, 100)), 1));
        LEAVES(EDOM, (free(keep(NULL)), 1));
    }
}

MARKED void *on_small_stack(void *unused) {
    pthread_barrier_wait(&found);
    keep(alloca((char *)__builtin_frame_address(0) - (char *)stack_bottom - STACK_LEFT));
    marked();
    STAY();
    return NULL;
}

int main(void) {
    CHECK(errno == 0);
    marked();
    if (fork() == 0) marked(), _exit(0);
    reap_all();

    pthread_attr_t attributes;
    pthread_t thread;
    size_t size;
    CHECK(!pthread_barrier_init(&found, NULL, 2) && !pthread_attr_init(&attributes));
    CHECK(pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN) == 0);
    CHECK(pthread_create(&thread, &attributes, on_small_stack, NULL) == 0);
    /* This allocates, so the thread can't do it. */
    CHECK(!pthread_getattr_np(thread, &attributes) && !pthread_attr_getstack(&attributes, &stack_bottom, &size));
    pthread_barrier_wait(&found);
    return pthread_join(thread, NULL);
}
