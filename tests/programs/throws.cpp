// Throws out of operator new, out of its handler and through frames that hold memory. Prints what it caught.
#include "common.h"
#include <new>

static int destroyed;

struct Holder {
    void *block = keep(malloc(10));
    ~Holder() { free(block), destroyed++; }
};

extern "C" {
MARKED void too_much(size_t size) {
    Holder holder;
    keep(new char[size]);
}

MARKED void after_catch() { keep(malloc(100)); }
}

int main() {
    int refused = 0, thrown = 0;
    for (int round = 0; round < 200; round++) {
        std::set_new_handler(round % 2 ? +[] { throw 7; } : nullptr);
        try {
            too_much(1ul << 60);
        } catch (const std::bad_alloc &) {
            refused++;
        } catch (int) {
            thrown++;
        }
        after_catch();
    }
    printf("%d refused, %d thrown, %d destroyed\n", refused, thrown, destroyed);
}
