/* Fails if there is a breakpoint in its code, which covers the offsets of a smaller program's. */
#include "common.h"

enum { SIZE = 4 << 20 };
extern const char code[];
__asm__(".text\ncode: .fill 4 << 20, 1, 0x90");

int main(void) {
    CHECK(!memmem(code, SIZE, BREAKPOINT, sizeof BREAKPOINT));
    return 0;
}
