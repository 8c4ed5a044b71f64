/* Threads that free and resize each other's blocks, so that addresses are reused across CPUs all the time. */
#include "common.h"
#include <malloc.h>

enum { THREADS = 4, ROUNDS = 20000, SLOTS = 8 };
static void *slots[SLOTS];

MARKED void *produce(void) { return keep(malloc(2000)); }
MARKED void *enlarge(void *block) { return keep(realloc(block, 9000)); }

static void *work(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        void *theirs = __atomic_exchange_n(&slots[round % SLOTS], produce(), __ATOMIC_ACQ_REL);
        free(enlarge(theirs));
    }
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    mallopt(M_ARENA_MAX, 1);
    for (int slot = 0; slot < SLOTS; slot++) slots[slot] = produce();
    for (int n = 0; n < THREADS; n++) CHECK(pthread_create(&threads[n], NULL, work, NULL) == 0);
    for (int n = 0; n < THREADS; n++) pthread_join(threads[n], NULL);
    return 0;
}
