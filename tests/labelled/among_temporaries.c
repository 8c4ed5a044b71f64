// One line allocates large bodies that are freed, and small ones that are not.
// Label: leak
// Part: tuning
#include "service.h"

static char *read_body(size_t size) {
    return FILLED(size); // LEAK
}

int main(void) {
    for (int request = 0; serving(10); request++) {
        background(request);
        int is_upload = request % 40 == 0;
        char *body = read_body(is_upload ? 40 << 20 : 5000);
        if (is_upload) {
            usleep(30000);
            free(body);
        }
    }
}
