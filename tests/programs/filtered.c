/* Allocates under a seccomp filter that kills it at any system call but those that it makes itself. */
#include "common.h"
#include "filter.h"

MARKED void marked(void) { keep(malloc(100)); }

int main(void) {
    CONFINE(ALLOW(write), ALLOW(brk), ALLOW(getrandom), ALLOW(exit_group));
    for (int n = 0; n < 100; n++) marked();
    return write(1, "alive\n", 6) != 6;
}
