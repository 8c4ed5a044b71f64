// A reload halfway through loads a table that stays, and turns on a feature that leaks.
// Label: leak
// Part: tuning
#include "service.h"

int main(void) {
    char *table = 0;
    for (int request = 0; serving(12); request++) {
        background(request);
        if (elapsed() < 6) continue;
        if (!table) table = FILLED(12 << 20);
        FILLED(20000); // LEAK
    }
}
