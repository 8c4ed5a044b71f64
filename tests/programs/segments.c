/* A program with several executable segments, as Node.js has, and with names that look mangled. */
#include "common.h"

MARKED __attribute__((section("middle"))) void f(void) { keep(malloc(11)); }

MARKED __attribute__((section("last"))) void Si(void) {
    f();
    STAY();
}

int main(void) {
    Si();
    return 0;
}
