/* Something to follow. It obeys one letter a line, and answers each line with one.
   s: keep small and large blocks among many that are freed    b: allocate flat out for half a second
   k: keep a million blocks                                    d: allocate and free under 131,072 stacks
   l: leak 64 MiB                                              L: leak until it is killed
   o: leak 1 MiB */
#include "common.h"
#include <time.h>

MARKED void small(void) { keep(malloc(100)); }
MARKED void large(void) { keep(malloc(1 << 20)); }
MARKED void passing(void) { free(realloc(keep(malloc(300)), 900)); }
MARKED void leak(void) { memset(keep(malloc(1 << 20)), 1, 1 << 20); STAY(); }

MARKED void branch(int depth, int path) {
    if (depth == 0) free(keep(malloc(1)));
    else if (path & 1) branch(depth - 1, path >> 1), keep(NULL);
    else branch(depth - 1, path >> 1);
    STAY();
}

int main(void) {
    setlinebuf(stdout);
    puts("ready");
    for (int order; (order = getchar()) != EOF;) {
        for (int n = 0; order == 's' && n < 100000; n++) small(), passing(), n % 10000 ? (void)0 : large();
        for (clock_t start = clock(); order == 'b' && clock() - start < CLOCKS_PER_SEC / 2;)
            for (int n = 0; n < 1000; n++) passing();
        for (int n = 0; order == 'k' && n < 1000000; n++) small();
        for (int path = 0; order == 'd' && path < 131072; path++) branch(40, path);
        for (int n = 0; order == 'L' || (order == 'l' && n < 64); n++) leak();
        if (order == 'o') leak();
        if (order == '\n') puts(memmem((void *)malloc, 8, BREAKPOINT, sizeof BREAKPOINT) ? "trapped" : "ok");
    }
    return 0;
}
