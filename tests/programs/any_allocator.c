/* The same work for every allocator. With -DJEMALLOC, -DMIMALLOC or -DTCMALLOC it also uses that one's own names. */
#include "common.h"

#ifndef PREFIX
#define PREFIX
#endif
#define JOIN_(prefix, name) prefix##name
#define JOIN(prefix, name) JOIN_(prefix, name)
#define A(name) JOIN(PREFIX, name)

void *A(malloc)(size_t), *A(calloc)(size_t, size_t), *A(realloc)(void *, size_t), A(free)(void *);
void *A(aligned_alloc)(size_t, size_t);
int A(posix_memalign)(void **, size_t, size_t);

static volatile size_t huge = SIZE_MAX / 4;

MARKED void *by_malloc(void) { return keep(A(malloc)(101)); }
MARKED void *by_calloc(void) { return keep(A(calloc)(3, 34)); }
MARKED void *by_aligned_alloc(void) { return keep(A(aligned_alloc)(64, 128)); }
MARKED void *by_large(void) { return keep(A(malloc)(5 << 20)); }
MARKED void *before_growing(void) { return keep(A(malloc)(10)); }
MARKED void *by_realloc(void) { return keep(A(realloc)(before_growing(), 70000)); }
MARKED void *by_posix_memalign(void) {
    void *block;
    CHECK(A(posix_memalign)(&block, 256, 105) == 0);
    return block;
}
MARKED void failing(void *block) { CHECK(!keep(A(malloc)(huge)) && !keep(A(realloc)(keep(block), huge))); }

/* Each way leaves a block of 300 bytes, and frees one that has been resized from 200. */
#if defined JEMALLOC
void *A(mallocx)(size_t, int), *A(rallocx)(void *, size_t, int), A(sdallocx)(void *, size_t, int);
size_t A(xallocx)(void *, size_t, size_t, int);
MARKED void by_own_names(void) {
    A(sdallocx)(A(rallocx)(A(mallocx)(200, 0), 5000, 0), 5000, 0);
    CHECK(A(xallocx)(A(mallocx)(290, 0), 300, 0, 0) >= 300);
}
#elif defined MIMALLOC
void *mi_zalloc(size_t), *mi_reallocn(void *, size_t, size_t), mi_free_size(void *, size_t), *mi_strdup(const char *);
MARKED void by_own_names(void) {
    char text[300] = {0};
    mi_free_size(mi_reallocn(mi_zalloc(200), 50, 100), 5000);
    mi_free_size(mi_strdup(memset(text, 'x', 289)), 290);
    keep(mi_strdup(memset(text, 'x', 299)));
}
#elif defined TCMALLOC
void *tc_malloc(size_t), *tc_realloc(void *, size_t), tc_free_sized(void *, size_t);
MARKED void by_own_names(void) {
    tc_free_sized(tc_realloc(tc_malloc(200), 5000), 5000);
    keep(tc_realloc(tc_malloc(290), 300));
}
#else
MARKED void by_own_names(void) {
    free(realloc(keep(malloc(200)), 5000));
    keep(realloc(keep(malloc(290)), 300));
}
#endif

static void *work(void *unused) {
    void *(*const ways[])(void) = {by_malloc, by_calloc, by_aligned_alloc, by_large, by_realloc, by_posix_memalign};
    for (int way = 0; way < 6; way++) {
        void *blocks[5];
        for (int n = 0; n < 5; n++) CHECK(blocks[n] = ways[way]());
        A(free)(blocks[0]), A(free)(blocks[3]);
        if (way == 0) failing(blocks[1]);
    }
    by_own_names();
    return NULL;
}

/* With an argument, it first waits for a line. */
int main(int argc, char **argv) {
    pthread_t thread;
    if (argc > 1) CHECK(write(1, "ready\n", 6) == 6 && read(0, &thread, 1) == 1);
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0);
    work(NULL);
    CHECK(pthread_join(thread, NULL) == 0);
    if (argc > 1) CHECK(write(1, "done\n", 5) == 5);
    return 0;
}
