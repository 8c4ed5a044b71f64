/* A native extension for the Python tests. */
#include "common.h"

MARKED int marked(int size) { return keep(malloc(size)) != NULL; }

MARKED void call_back(void (*callback)(void)) {
    callback();
    STAY();
}

/* The interpreter makes a thread state for each of these calls, and frees it. */
static void *thread_main(void *callback) {
    call_back(callback), call_back(callback);
    return NULL;
}

void call_back_on_thread(void *callback) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, thread_main, callback) == 0 && pthread_join(thread, NULL) == 0);
}
