// A cache of random keys, which fills ever more slowly and is nearly full at the end.
// Label: healthy
// Part: held out
#include "service.h"

int main(void) {
    static char *cache[600];
    for (int request = 0; serving(10); request++) {
        background(request);
        char **slot = &cache[rand() % 600];
        if (!*slot) *slot = FILLED(50000);
    }
}
