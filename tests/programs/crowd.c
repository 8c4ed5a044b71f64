/* 1,000 threads, each of which allocates once for each line of input. */
#include "common.h"

enum { THREADS = 1000 };
static pthread_barrier_t barrier;

MARKED void marked(void) { keep(malloc(100)); }

static void *work(void *unused) {
    for (;; pthread_barrier_wait(&barrier)) pthread_barrier_wait(&barrier), marked();
}

int main(void) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small), pthread_attr_setstacksize(&small, 64 << 10);
    pthread_barrier_init(&barrier, NULL, THREADS + 1);
    for (int n = 0; n < THREADS; n++) CHECK(pthread_create(&thread, &small, work, NULL) == 0);
    setlinebuf(stdout);
    for (puts("ready"); getchar() != EOF; puts("ok")) pthread_barrier_wait(&barrier), pthread_barrier_wait(&barrier);
    return 0;
}
