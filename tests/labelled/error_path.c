// A refused request keeps its headers.
// Label: leak
// Part: tuning
#include "service.h"

static int handle(int request) {
    char *headers = FILLED(16000); // LEAK
    if (request % 10 == 0) return -1;
    free(headers);
    return 0;
}

int main(void) {
    for (int request = 0; serving(10); request++) {
        background(request);
        handle(request);
    }
}
