/* Usage: leaking_workers SIZE. For six seconds, each of two workers keeps 2 MB a second in blocks of that size, however
   slow the machine is. A larger block that is freed at once is what extends malloc's heap. */
#include "common.h"
#include <sys/wait.h>
#include <time.h>

MARKED void remember(size_t size) { memset(keep(malloc(size)), 1, size); STAY(); }
MARKED void reply(void) { free(keep(memset(keep(malloc(100000)), 1, 100000))); STAY(); }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    size_t size = argc > 1 ? atol(argv[1]) : 1000;
    for (int worker = 0; worker < 2; worker++) {
        if (fork()) continue;
        for (double start = now(), kept = 0; now() - start < 6; usleep(10000))
            for (; kept < (now() - start) * 2e6; kept += size) reply(), remember(size);
        _exit(0);
    }
    while (wait(0) > 0) continue;
    return 0;
}
