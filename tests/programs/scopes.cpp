// Keeps one block of 777,001 bytes, through functions that have no mangled names in gcc's debug information.
#include <cstdlib>

#define INLINED __attribute__((always_inline))
#ifdef __clang__
#define APART __attribute__((noinline))
#else
#define APART __attribute__((noipa))
#endif

void *volatile kept;

namespace shop {
struct Shelf {
    INLINED static void *grab(size_t size) { return malloc(size); }
    APART void serve();
};

namespace {
struct Cache {
    INLINED void reserve() { kept = Shelf::grab(777001); }
};

APART void fill_cache() { Cache().reserve(); }
}

void Shelf::serve() {
    auto apart = []() APART {
        auto inlined = []() INLINED { fill_cache(); };
        inlined();
        asm volatile("");
    };
    apart();
    asm volatile("");
}
}

int main() {
    shop::Shelf().serve();
    return kept == nullptr;
}
