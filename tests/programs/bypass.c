/* Allocates in each way that there is to reach one allocator, and frees in each way. Only some go through the
   names that a preloaded library can take. By default the allocator is glibc's, and the arguments are two copies
   of this file, built with -DLIBRARY. */
#include "common.h"
#include <dlfcn.h>

enum { ROUNDS = 2000, SIZE = 1000, KEPT = 3 };
typedef void *Take(void);
typedef void Give(void *);

#define TAKE(name, call) \
    MARKED void *name(void) { return keep(call); }

#ifdef LIBRARY
TAKE(LIBRARY, malloc(SIZE))
void give(void *block) { free(block); }
#else

/* Each address is used again at once, so the books are only right if the two ways are merged in order. */
MARKED void crossing(Take *take, Give *give) {
    for (int round = 0; round < ROUNDS; round++) give(take());
}

static void cross(Take **takes, Give **gives) {
    for (; *takes; takes++) {
        for (Give **give = gives; *give; give++) crossing(*takes, *give);
        for (int n = 0; n < KEPT; n++) (*takes)();
    }
}

TAKE(by_malloc, malloc(SIZE))
TAKE(before_resizing, malloc(24))

#ifdef OWN_MALLOC
/* jemalloc's take flags too, which the others ignore. The mangled names are operator new and delete. */
void *OWN_MALLOC(size_t, int), *OWN_REALLOC(void *, size_t, int), OWN_FREE(void *, int), *_Znwm(size_t), _ZdlPv(void *);

TAKE(by_own_name, OWN_MALLOC(SIZE, 0))
TAKE(by_new, _Znwm(SIZE))
TAKE(by_own_realloc, OWN_REALLOC(before_resizing(), SIZE, 0))
static void own_free(void *block) { OWN_FREE(block, 0); }

int main(void) {
    cross((Take *[]){by_malloc, by_own_name, by_new, by_own_realloc, NULL}, (Give *[]){free, own_free, _ZdlPv, NULL});
    return 0;
}
#else
void *__libc_malloc(size_t), *__libc_realloc(void *, size_t), __libc_free(void *);
static void *(*looked_up)(size_t);

TAKE(by_own_name, __libc_malloc(SIZE))
TAKE(by_dlsym, looked_up(SIZE))
TAKE(by_valloc, valloc(SIZE))
TAKE(by_own_realloc, __libc_realloc(before_resizing(), SIZE))
TAKE(by_realloc, realloc(__libc_malloc(24), SIZE))

int main(int argc, char **argv) {
    void *libc = dlopen("libc.so.6", RTLD_NOW);
    void *deep = dlopen(argv[1], RTLD_NOW | RTLD_DEEPBIND);
    void *apart = dlmopen(LM_ID_NEWLM, argv[2], RTLD_NOW);
    CHECK(libc && deep && apart);
    looked_up = dlsym(libc, "malloc");
    Take *by_deepbind = dlsym(deep, "by_deepbind");
    cross((Take *[]){by_malloc, by_own_name, by_dlsym, by_valloc, by_own_realloc, by_realloc, by_deepbind, NULL},
          (Give *[]){free, __libc_free, dlsym(deep, "give"), NULL});
    /* This has a libc of its own, whose blocks no other can free. */
    Give *give = dlsym(apart, "give");
    cross((Take *[]){dlsym(apart, "by_dlmopen"), NULL}, (Give *[]){give, give, give, NULL});
    return 0;
}
#endif
#endif
