/* Prints its pid, and then obeys one letter a line, and answers each with "ok":
   a: keep 100 blocks    f: a new child does    s: from now on, make no system call but those of these orders
   h: hold more blocks than any ring has room for, check them, and free them
   The alarm is only there so that a hang ends. */
#include "common.h"
#include "filter.h"
#include <errno.h>

enum { BLOCKS = 100, HOARD = 1000000 };

MARKED void marked(void) {
    for (int n = 0; n < BLOCKS; n++) keep(malloc(1000));
}

MARKED void hoard(void) {
    static long *blocks[HOARD];
    errno = EDOM;
    for (long n = 0; n < HOARD; n++) *(blocks[n] = keep(malloc(sizeof n))) = n;
    for (long n = 0; n < HOARD; n++) {
        CHECK(*blocks[n] == n);
        free(blocks[n]);
    }
    keep(NULL);
    CHECK(errno == EDOM);
}

int main(void) {
    char order[2];
    alarm(300);
    dprintf(1, "%d\n", getpid());
    while (read(0, order, 2) == 2) {
        if (*order == 'a') marked();
        if (*order == 'f' && fork() == 0) marked(), _exit(0);
        if (*order == 'f') reap_all();
        if (*order == 'h') hoard();
        if (*order == 's') CONFINE(ALLOW(read), ALLOW(write), ALLOW(brk), ALLOW(exit_group));
        CHECK(write(1, "ok\n", 3) == 3);
    }
    return 0;
}
