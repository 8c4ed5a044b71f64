/* Looks like an interpreter of a version that memtrace doesn't know. */
#include "common.h"

const unsigned long Py_Version = 0x036300f0;

MARKED void Py_InitializeEx(void) { keep(malloc(1234)); }

int main(void) {
    Py_InitializeEx();
    return 0;
}
