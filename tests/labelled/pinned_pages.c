// Bodies pile up and are all freed. A few small sessions between them keep malloc's pages resident.
// Label: healthy
// Part: tuning
#include "service.h"

int main(void) {
    static char *bodies[3000], *sessions[300];
    int count = 0;
    for (; serving(6.5); count++) {
        bodies[count] = FILLED(60000);
        if (count % 10 == 9) sessions[count / 10] = FILLED(96);
    }
    while (count) free(bodies[--count]);
    sleep(3);
    return !sessions[0];
}
