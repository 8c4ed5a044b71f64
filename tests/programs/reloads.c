/* Loads, calls and unloads its two libraries in turn. Fails unless they all come to one address. */
#include "common.h"
#include <dlfcn.h>

enum { LOADS = 20, CALLS = 100 };

int main(int argc, char **argv) {
    void (*first)(void) = NULL;
    for (int load = 0; load < LOADS; load++) {
        void *library = dlopen(argv[1 + load % 2], RTLD_NOW);
        CHECK(library);
        void (*enter)(void) = dlsym(library, "enter");
        first = first ?: enter;
        CHECK(enter == first);
        for (int call = 0; call < CALLS; call++) enter();
        CHECK(dlclose(library) == 0);
    }
    return 0;
}
