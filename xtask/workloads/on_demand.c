/* Starts idle threads. For each line of input, prints the microseconds that 10,000 malloc/free pairs take,
   at the best pace of 50 ms. Usage: on_demand THREADS */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void *idle(void *unused) {
    for (;;) pause();
}

int main(int argc, char **argv) {
    pthread_t thread;
    for (int left = argc == 2 ? atoi(argv[1]) : 0; left > 0; left--)
        if (pthread_create(&thread, NULL, idle, NULL) != 0) return 1;
    while (getchar() != EOF) {
        double best = 1e9;
        for (double first = now(), start; (start = now()) - first < 50e3;) {
            for (int pair = 0; pair < 1000; pair++) {
                void *volatile block = malloc(64);
                free(block);
            }
            double taken = now() - start;
            if (taken < best) best = taken;
        }
        printf("%.1f\n", best * 10);
        fflush(stdout);
    }
    return 0;
}
