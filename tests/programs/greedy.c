/* A container's program. It leaks until it is killed or, with any argument, only waits, as a pod's sandbox does. */
#include "common.h"
#include <unistd.h>

MARKED void hoard(void) { memset(keep(malloc(1 << 20)), 1, 1 << 20); STAY(); }

int main(int count, char **arguments) {
    (void)arguments;
    while (count > 1) pause();
    for (;;) hoard(), usleep(20000);
}
