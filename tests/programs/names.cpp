// Allocates through a template, an inlined function and operator new. With an argument, deletes that file first.
#include "common.h"

namespace shop {
template <typename T> struct Basket {
    __attribute__((always_inline)) static T *make() { return new T[100]; }  // line: make
    MARKED static void fill() { keep(make()); }                             // line: fill
};
}

int main(int argc, char **argv) {
    if (argc > 1) usleep(300000), unlink(argv[1]);
    shop::Basket<int>::fill();  // line: main
    return 0;
}
