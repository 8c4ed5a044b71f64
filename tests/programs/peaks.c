/* Children whose peaks are pages of a file, which no traced fault makes. Prints each one's pid and the kernel's figure. */
#include "common.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define MIB (1L << 20)

static void *read_file(long size) {
    void *range = mmap(NULL, size, PROT_READ, MAP_PRIVATE, open("sparse", O_RDONLY), 0);
    CHECK(range != MAP_FAILED);
    for (long at = 0; at < size; at += 4096) ((volatile char *)range)[at];
    return range;
}

static void print_usage(pid_t child) {
    struct rusage usage;
    CHECK(wait4(child, NULL, 0, &usage) == child);
    printf("%d %ld\n", child, usage.ru_maxrss);
}

/* getrusage would give the peak of the larger program that the process ran before. */
static void print_high_water_mark(void) {
    char status[4096] = {0};
    CHECK(read(open("/proc/self/status", O_RDONLY), status, sizeof status - 1) > 0);
    printf("%d %ld\n", getpid(), atol(strstr(status, "VmHWM:") + 6));
}

int main(int argc, char **argv) {
    setlinebuf(stdout);
    if (argc > 1) {
        munmap(read_file(24 * MIB), 24 * MIB);
        print_high_water_mark();
        return 0;
    }
    CHECK(!ftruncate(open("sparse", O_RDWR | O_CREAT, 0600), 64 * MIB));
    pid_t child;
    if (!(child = fork())) munmap(read_file(32 * MIB), 32 * MIB), _exit(0);
    print_usage(child);
    if (!(child = fork())) read_file(48 * MIB), raise(SIGKILL);
    print_usage(child);
    read_file(64 * MIB);
    execl(argv[0], argv[0], "again", NULL);
    return 1;
}
