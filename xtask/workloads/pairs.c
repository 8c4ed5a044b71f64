/* Prints the nanoseconds that a malloc/free pair takes with 32 frames on the stack. Usage: pairs COUNT [THREADS]
   With THREADS, each of that many new threads makes COUNT pairs, and the figure is their mean. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* Below `descend` there are main, two frames of libc and _start; above it, `measure`. */
enum { DEPTH = 32 - 5, WARM_UP = 2000, MOST_THREADS = 64 };
static long pairs;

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

/* Below this there are only two frames of libc. */
static void *in_thread(void *cost) {
    *(double *)cost = descend(DEPTH + 1, pairs);
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t threads[MOST_THREADS];
    double costs[MOST_THREADS];
    int count = argc > 2 ? atoi(argv[2]) : 0;
    if (argc < 2 || count > MOST_THREADS) return 2;
    pairs = atol(argv[1]);
    double mean = count ? 0 : descend(DEPTH, pairs);
    for (int n = 0; n < count; n++) {
        if (pthread_create(&threads[n], NULL, in_thread, &costs[n]) != 0) return 1;
    }
    for (int n = 0; n < count; n++) pthread_join(threads[n], NULL), mean += costs[n] / count;
    printf("%.1f\n", mean);
    return 0;
}
