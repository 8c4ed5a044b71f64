/* Obeys one order a line, and answers each with the microseconds that it took.
   keep N S: keep N more blocks, under S stacks in turn      mix N S: replace N of 10,000 blocks, likewise
   flat N: two threads allocate and free for N seconds       fork N: start N children, one after the other
   calls N: make N system calls that do nothing */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

/* Each of 2^17 paths is a stack of its own. */
__attribute__((noipa)) static void *branch(int depth, long path) {
    void *volatile block;
    if (depth == 0) block = malloc(24);
    else if (path & 1) { block = branch(depth - 1, path >> 1); __asm__ volatile("nop"); }
    else block = branch(depth - 1, path >> 1);
    return block;
}

static void *flat_out(void *until) {
    while (now() < *(double *)until)
        for (int path = 0; path < 100; path++) free(branch(17, path));
    return NULL;
}

int main(void) {
    static void *live[10000];
    char line[100];
    while (fgets(line, sizeof line, stdin)) {
        long count = 0, stacks = 1;
        double start = now();
        if (sscanf(line, "keep %ld %ld", &count, &stacks) > 0)
            for (long n = 0; n < count; n++) branch(17, n % stacks);
        else if (sscanf(line, "mix %ld %ld", &count, &stacks) > 0)
            for (long n = 0, at; n < count; n++) at = n < 10000 ? n : random() % 10000, free(live[at]), live[at] = branch(17, random() % stacks);
        else if (sscanf(line, "fork %ld", &count) > 0)
            for (long n = 0; n < count; n++) fork() == 0 ? _exit(0) : (void)wait(NULL);
        else if (sscanf(line, "calls %ld", &count) > 0)
            for (long n = 0; n < count; n++) getppid();
        else if (sscanf(line, "flat %ld", &count) > 0) {
            double until = start + count * 1e6;
            pthread_t other;
            if (pthread_create(&other, NULL, flat_out, &until) != 0) return 1;
            flat_out(&until), pthread_join(other, NULL);
        }
        printf("%.0f\n", now() - start);
        fflush(stdout);
    }
    return 0;
}
