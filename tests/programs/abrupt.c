/* Allocates, and at once ends without running any exit handler: by the signal in argv[1], or by _exit if that is 0. */
#include "common.h"

MARKED void kept(void) { keep(malloc(100)); }
MARKED void temporary(void) { free(keep(malloc(200))); }

int main(int argc, char **argv) {
    for (int n = 0; n < 5000; n++) kept();
    for (int n = 0; n < 5000; n++) temporary();
    raise(atoi(argv[1]));
    _exit(0);
}
