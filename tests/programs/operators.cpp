// Every form of new and delete, and with the argument "throw", a new that throws.
#include "common.h"
#include <new>

static const std::align_val_t line{64};
static volatile size_t huge = SIZE_MAX / 4;
static void *spare;

extern "C" {
MARKED void by_new() {
    operator delete(keep(operator new(10)));
    operator delete(keep(operator new(20)), 20);
    operator delete[](keep(operator new[](30)));
    operator delete[](keep(operator new[](40)), 40);
    operator delete(keep(operator new(64, line)), line);
    operator delete[](keep(operator new[](128, line)), 128, line);
    operator delete(keep(operator new(50, std::nothrow)), std::nothrow);
    operator delete[](keep(operator new[](192, line, std::nothrow)), line, std::nothrow);
    keep(operator new(3000000));
}

MARKED void *held_for_the_handler() { return keep(operator new(77)); }

MARKED void *asking(size_t size) { return keep(operator new(size)); }
}

static void handler() {
    operator delete(spare);
    std::set_new_handler(nullptr);
}

int main(int, char **argv) {
    by_new();
    for (int round = 0; round < 3; round++) {
        spare = held_for_the_handler();
        std::set_new_handler(handler);
        try {
            if (strcmp(argv[1], "throw")) handler(), throw std::bad_alloc();
            asking(huge);
            return 1;
        } catch (const std::bad_alloc &) {
            asking(500);
        }
    }
    return 0;
}
