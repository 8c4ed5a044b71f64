/* Threads that allocate, in one of three ways, named by argv[1]:
   crowd: 300 at once, which free some of their neighbour's blocks
   churn: 2,000, eight at a time, which also allocate and free as they end
   fork: four that allocate while the first thread forks */
#include "common.h"

enum { CROWD = 300, CHURN = 2000, AT_A_TIME = 8, BLOCKS = 10, FREED = 4, BUSY = 4, PAIRS = 20000, CHILDREN = 40 };
static pthread_t threads[CROWD];
static pthread_barrier_t barrier;
static pthread_key_t key;
static void *blocks[CROWD][BLOCKS];

MARKED void *marked(void) { return keep(malloc(1000)); }
MARKED void *in_destructor(void) { return keep(malloc(50)); }
MARKED void busy(void) { free(keep(malloc(2000))); }

static void *in_crowd(void *index) {
    pthread_barrier_wait(&barrier);
    for (int n = 0; n < BLOCKS; n++) blocks[(long)index][n] = marked();
    pthread_barrier_wait(&barrier);
    for (int n = 0; n < FREED; n++) free(blocks[((long)index + 1) % CROWD][n]);
    pthread_barrier_wait(&barrier);
    return NULL;
}

static void destroy(void *block) { free(block), in_destructor(); }

static void *in_churn(void *unused) {
    for (int n = 1; n < BLOCKS; n++) marked();
    CHECK(pthread_setspecific(key, marked()) == 0);
    return NULL;
}

static void *beside_forks(void *unused) {
    pthread_barrier_wait(&barrier);
    for (int n = 0; n < PAIRS; n++) {
        busy();
        if (n % 200 == 0) usleep(100);
    }
    return NULL;
}

static void start(int count, void *(*work)(void *)) {
    for (long n = 0; n < count; n++) CHECK(pthread_create(&threads[n], NULL, work, (void *)n) == 0);
}

static void join(int count) {
    for (int n = 0; n < count; n++) CHECK(pthread_join(threads[n], NULL) == 0);
}

int main(int argc, char **argv) {
#define IS(way) (strcmp(argv[1], way) == 0)
    CHECK(pthread_key_create(&key, destroy) == 0);
    CHECK(pthread_barrier_init(&barrier, NULL, IS("crowd") ? CROWD : BUSY + 1) == 0);
    if (IS("crowd")) start(CROWD, in_crowd), join(CROWD);
    for (int n = 0; IS("churn") && n < CHURN; n += AT_A_TIME) start(AT_A_TIME, in_churn), join(AT_A_TIME);
    if (IS("fork")) {
        start(BUSY, beside_forks);
        pthread_barrier_wait(&barrier);
        for (int n = 0; n < CHILDREN; n++) {
            if (fork() == 0) marked(), _exit(0);
        }
        reap_all(), join(BUSY);
    }
    return 0;
}
