/* What the traced programs share. A function that a test looks for by name is MARKED. */
#define _GNU_SOURCE 1
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MARKED __attribute__((noipa))

/* The kernel's page size. */
#define PAGE ((long)getpagesize())

#ifdef __aarch64__
static const unsigned char BREAKPOINT[] = {0xa0, 0x00, 0x20, 0xd4};
#else
static const unsigned char BREAKPOINT[] = {0xcc};
#endif

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            _exit(99); \
        } \
    } while (0)

/* After a call, keeps it from becoming a jump that would take the caller off the stack. */
#define STAY() __asm__ volatile("")

static inline void *keep(void *block) {
    __asm__ volatile("" : "+r"(block) : : "memory");
    return block;
}

static inline void reap_all(void) {
    int status;
    while (wait(&status) > 0) CHECK(status == 0);
}
