// Each job maps a scratch area, and one in four is never unmapped.
// Label: leak
// Part: tuning
// Trace: --heap=off
#include <sys/mman.h>

#include "service.h"

static void run_job(int job) {
    char *area = mmap(0, 1 << 18, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); // LEAK
    memset(area, 1, 1 << 18);
    if (job % 4) munmap(area, 1 << 18);
}

int main(void) {
    for (int request = 0; serving(10); request++) {
        background(request);
        if (request % 3 == 0) run_job(request / 3);
    }
}
