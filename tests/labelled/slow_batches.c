// Rows build up for four seconds and are then written out. The trace ends late in a batch.
// Label: healthy
// Part: tuning
#include "service.h"

int main(void) {
    static char *rows[2000];
    int count = 0;
    for (int batch = 1; serving(11.7);) {
        rows[count++] = FILLED(40000);
        if (elapsed() < 4 * batch) continue;
        while (count) free(rows[--count]);
        batch++;
    }
}
