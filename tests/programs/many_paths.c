/* Keeps three large blocks, and then 32 bytes from each of so many random paths of 30 turns, a few thousand for each
   line of its input. Then it frees every other one of those. */
#include "common.h"

static uint64_t state = 88172645463325252;
static void *(*const ways[4])(int);

static void *go_on(int depth) {
    state ^= state << 13, state ^= state >> 7, state ^= state << 17;
    return keep(depth ? ways[state % 4](depth - 1) : malloc(32));
}

#define WAY(name) MARKED static void *name(int depth) { return keep(go_on(depth)); }
WAY(north) WAY(east) WAY(south) WAY(west)
static void *(*const ways[4])(int) = {north, east, south, west};

MARKED void large(void) { keep(malloc(1 << 20)); }

int main(int count, char **arguments) {
    CHECK(count == 2);
    static void *blocks[1 << 20];
    int paths = atoi(arguments[1]);
    char line;
    CHECK(write(1, "ready\n", 6) == 6 && read(0, &line, 1) == 1);
    for (int n = 0; n < 3; n++) large();
    for (int n = 0; n < paths; n++) {
        blocks[n] = north(29);
        if (n % 5000 == 4999) CHECK(write(1, "more\n", 5) == 5 && read(0, &line, 1) == 1);
    }
    for (int n = 0; n < paths; n += 2) free(blocks[n]);
    CHECK(write(1, "done\n", 5) == 5);
    while (read(0, &line, 1) == 1) {}
    return 0;
}
