/* Prints the nanoseconds that a malloc/free pair takes with 32 frames on the stack. Usage: pairs COUNT */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* Below `descend` there are main, two frames of libc and _start; above it, `measure`. */
enum { DEPTH = 32 - 5, WARM_UP = 2000 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

__attribute__((noinline)) static double measure(long count) {
    double start = 0;
    for (long done = -WARM_UP; done < count; done++) {
        /* Each tracer is still reading files at first. */
        if (done == 0) usleep(400000), start = now();
        void *volatile block = malloc(64);
        free(block);
    }
    return (now() - start) / count;
}

__attribute__((noinline)) static double descend(int depth, long count) {
    volatile char locals[64];
    locals[0] = 0;
    return (depth > 1 ? descend(depth - 1, count) : measure(count)) + locals[0];
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    printf("%.1f\n", descend(DEPTH, atol(argv[1])));
    return 0;
}
