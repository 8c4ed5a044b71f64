/* Orders: a: allocate 1,000 blocks     f: free them, behind more calls than a small ring holds */
#include "common.h"

static void *blocks[1000];

MARKED void batch(void) {
    for (int n = 0; n < 1000; n++) blocks[n] = keep(malloc(2000));
}

int main(void) {
    setlinebuf(stdout);
    puts("ready");
    for (int order; (order = getchar()) != EOF;) {
        if (order == 'a') batch();
        for (int n = 0; order == 'f' && n < 20000; n++) free(keep(malloc(8)));
        for (int n = 0; order == 'f' && n < 1000; n++) free(blocks[n]);
        if (order != '\n') puts("ok");
    }
    return 0;
}
