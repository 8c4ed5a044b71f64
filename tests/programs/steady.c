/* Two threads that never stop allocating, and check that each round's result is that of the first. Orders:
   r: print the result of a round that starts now     t: print whether this process has been made to trap
   h: answer from inside realloc, and stay there until the next line */
#include "common.h"
#include <sys/mman.h>

enum { BLOCKS = 50, SIZE = 64 << 10 };
static uint64_t expected;
static char *page;

MARKED uint64_t one_round(void) {
    uint64_t hash = 0, *blocks[BLOCKS];
    for (int n = 0; n < BLOCKS; n++) {
        blocks[n] = keep(n % 2 ? malloc(8 + n) : calloc(n + 1, 8));
        *blocks[n] = hash = hash * 31 + n;
    }
    for (int n = 0; n < BLOCKS; n++) {
        uint64_t *grown = keep(realloc(blocks[n], 100 * (n + 1)));
        hash = hash * 33 ^ *grown;
        free(grown);
    }
    return hash;
}

static void *work(void *unused) {
    for (;; usleep(200)) CHECK(one_round() == expected);
}

static char next_order(void) {
    char order, end;
    return read(0, &order, 1) == 1 && read(0, &end, 1) == 1 ? order : 0;
}

static void on_fault(int number) {
    CHECK(write(1, "inside\n", 7) == 7 && next_order());
    mprotect(page, PAGE, PROT_READ | PROT_WRITE);
}

/* realloc faults as it copies from a protected page. */
static void hold(void) {
    char *block = memset(malloc(SIZE), 7, SIZE);
    keep(malloc(SIZE));
    page = (char *)(((uintptr_t)block + 2 * PAGE) & -PAGE);
    mprotect(page, PAGE, PROT_NONE);
    block = keep(realloc(block, SIZE + 8192));
    puts(block[SIZE - 1] == 7 ? "returned" : "damaged");
}

int main(void) {
    pthread_t thread;
    expected = one_round();
    signal(SIGSEGV, on_fault);
    for (int n = 0; n < 2; n++) CHECK(pthread_create(&thread, NULL, work, NULL) == 0);
    setlinebuf(stdout);
    puts("ready");
    for (char order; (order = next_order());) {
        if (order == 'r') printf("%lx\n", one_round());
        if (order == 't') puts(memmem((void *)malloc, 8, BREAKPOINT, sizeof BREAKPOINT) ? "trapped" : "ok");
        if (order == 'h') hold();
    }
    return 0;
}
