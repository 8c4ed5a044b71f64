/* Until its input ends: 100 short-lived processes and 100 threads a second, and a long-lived one whose blocks come
   and go under 1,024 stacks. Each hundredth process runs a new copy of this program, which is then deleted. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LIVE = 20000, DEPTH = 10 };
static void *blocks[LIVE];
static volatile unsigned last_odd;

/* Each bit of `path` chooses one of two call sites, which the store keeps apart. */
__attribute__((noipa)) static void *allocate(int depth, unsigned path, size_t size) {
    void *volatile block;
    if (depth == 0) block = malloc(size);
    else if (path & 1) block = allocate(depth - 1, path >> 1, size), last_odd = path;
    else block = allocate(depth - 1, path >> 1, size);
    return block;
}

static void *replace_blocks(void *unused) {
    for (int n = 0; n < 200; n++) {
        void **block = &blocks[rand() % LIVE];
        free(*block);
        *block = allocate(DEPTH, rand(), 1 + rand() % 2000);
    }
    return NULL;
}

static void leak(void) {
    for (int n = 0; n < 20; n++) allocate(DEPTH, n, 1000);
}

static void copy_self(const char *path) {
    int from = open("/proc/self/exe", O_RDONLY), to = open(path, O_WRONLY | O_CREAT | O_EXCL, 0700);
    while (sendfile(to, from, NULL, 1 << 20) > 0) {
    }
    close(from), close(to);
}

int main(int argc, char **argv) {
    if (argc > 1) return leak(), 0;
    for (unsigned round = 0; poll(&(struct pollfd){.events = POLLIN}, 1, 10) == 0; round++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, replace_blocks, NULL) != 0 || pthread_join(thread, NULL) != 0) return 1;
        const char *program = round % 100 == 0 ? "./copy" : "/proc/self/exe";
        if (round % 100 == 0) copy_self(program);
        if (fork() == 0) {
            if (round % 2 == 0) execl(program, program, "child", NULL), _exit(1);
            leak();
            if (round % 3 == 0) raise(SIGKILL);
            _exit(0);
        }
        int status;
        if (wait(&status) < 0 || (WIFEXITED(status) && status != 0)) return 1;
        if (round % 100 == 0) unlink(program);
    }
    return 0;
}
