// Four forked workers each keep a copy of every session's key.
// Label: leak
// Part: held out
#include <sys/wait.h>

#include "service.h"

static void work(void) {
    char key[700] = {0};
    memset(key, 'k', sizeof key - 1);
    for (int request = 0; serving(10); request++) {
        background(request);
        strdup(key); // LEAK
    }
    _exit(0);
}

int main(void) {
    FILLED(30 << 20);
    for (int worker = 0; worker < 4; worker++)
        if (fork() == 0) work();
    while (wait(0) > 0) continue;
}
