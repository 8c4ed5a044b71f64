/* rivals heap|maps ROUNDS: four workers share one CPU, and each does known work under a function of its own.
   With maps, a real-time process keeps interrupting them. */
#include "common.h"
#include <sched.h>
#include <sys/mman.h>

static int maps;

#define WORKER(name, size) \
    MARKED void name(int rounds) { \
        for (int round = 0; round < rounds; round++) { \
            void *block = maps ? mmap(NULL, size * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) \
                               : keep(malloc(size * 100)); \
            if (round % 10) maps ? (void)munmap(block, size * PAGE) : free(block); \
        } \
    }

WORKER(worker_1, 1)
WORKER(worker_2, 2)
WORKER(worker_3, 3)
WORKER(worker_4, 4)

static void interrupt_until_closed(int pipe_end) {
    CHECK(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 2}) == 0);
    fd_set closed;
    do {
        FD_ZERO(&closed);
        FD_SET(pipe_end, &closed);
    } while (select(pipe_end + 1, &closed, NULL, NULL, &(struct timeval){.tv_usec = 3000}) == 0);
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    maps = strcmp(arguments[1], "maps") == 0;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);

    int working[2];
    CHECK(pipe(working) == 0);
    void (*workers[])(int) = {worker_1, worker_2, worker_3, worker_4};
    for (int index = 0; index < 4; index++) {
        if (fork() != 0) continue;
        /* The daemon learns the call site first. */
        for (int pass = 0; pass < 2; pass++) {
            workers[index](pass ? atoi(arguments[2]) - 10 : 10);
            if (!pass) sleep(1);
        }
        _exit(0);
    }
    close(working[1]);
    if (maps) interrupt_until_closed(working[0]);
    reap_all();
    return 0;
}
