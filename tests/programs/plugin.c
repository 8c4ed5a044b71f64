/* A library whose function's NAME and FRAME size are chosen when it is built. */
#include "common.h"

MARKED void NAME(void) {
    char buffer[FRAME];
    keep(buffer), keep(malloc(FRAME));
}

void enter(void) {
    NAME();
    STAY();
}

__attribute__((constructor)) MARKED static void constructor(void) { keep(malloc(5)); }
