// A pool of buffers that grows with the highest load so far, and gives none back.
// Label: healthy
// Part: tuning
#include "service.h"

int main(void) {
    int pooled = 0;
    for (int request = 0; serving(10); request++) {
        background(request);
        int load = 0;
        for (int client = 0; client < 100; client++) load += rand() % 3 == 0;
        for (; pooled < load; pooled++) FILLED(1 << 20);
    }
}
