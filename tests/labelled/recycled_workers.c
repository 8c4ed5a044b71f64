// Forked workers warm a cache each, and are replaced after three seconds.
// Label: healthy
// Part: tuning
#include <sys/wait.h>

#include "service.h"

int main(void) {
    for (int generation = 1; generation <= 3; generation++) {
        for (int worker = 0; worker < 2; worker++) {
            if (fork()) continue;
            for (int request = 0; serving(3); request++) background(request);
            _exit(0);
        }
        while (wait(0) > 0) continue;
    }
}
