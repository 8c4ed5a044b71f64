/* Heaps with much that is free. Each order is answered with the bytes that malloc itself counts as free. */
#include "common.h"

#include <malloc.h>

#define BODIES 2000

static void *bodies[BODIES], *sessions[BODIES / 10];

MARKED void *read_body(void) { return keep(memset(keep(malloc(30000)), 1, 30000)); }
MARKED void *open_session(void) { return keep(memset(keep(malloc(96)), 1, 96)); }
MARKED void reserve(void) { keep(malloc(400 << 20)); }

/* The sessions stay, and pin the pages of the bodies. */
static void serve(int with_sessions) {
    for (int n = 0; n < BODIES; n++) {
        bodies[n] = read_body();
        if (with_sessions && n % 10 == 9) sessions[n / 10] = open_session();
    }
    usleep(50000);
    for (int n = 0; n < BODIES; n++) free(bodies[n]);
    usleep(50000);
}

static void obey(int order) {
    if (order == 'f') serve(1);
    if (order == 'a') serve(0);
    if (order == 'r') reserve();
    if (order == 'c')
        for (int n = 0; n < BODIES / 10; n++) free(sessions[n]);
    if (order == 't') malloc_trim(0);
    if (order == 'w') usleep(1300000);
    if (order == '\n') printf("%zu\n", mallinfo2().fordblks);
}

/* The orders are its argument, or else its input. */
int main(int argc, char **argv) {
    setlinebuf(stdout);
    if (argc > 1) {
        for (char *order = argv[1]; *order; order++) obey(*order);
        obey('\n');
        return 0;
    }
    puts("ready");
    for (int order; (order = getchar()) != EOF;) obey(order);
    return 0;
}
