// What the C and C++ programs share: a clock, and the healthy allocations of a small server.
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// A macro, so that the block belongs to the line that uses it.
#define FILLED(size) ((char *)memset(malloc(size), 1, (size)))

static inline double elapsed(void) {
    static double start;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double seconds = now.tv_sec + now.tv_nsec / 1e9;
    if (start == 0) start = seconds;
    return seconds - start;
}

// Waits for the next of about 200 requests a second. False once the time is up.
static inline int serving(double seconds) {
    usleep(5000);
    return elapsed() < seconds;
}

// A cache that fills in the first second, a log that is flushed in batches, and a scratch buffer.
static inline void background(int request) {
    static char *templates[128], *lines[150];
    if (!templates[request % 128]) templates[request % 128] = FILLED(60000);
    for (int line = 0; request % 150 == 0 && line < 150; line++) free(lines[line]);
    lines[request % 150] = FILLED(12000);
    size_t size = 1000 + rand() % 90000;
    free(FILLED(size));
}
