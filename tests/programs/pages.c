/* Makes pages resident, and gives them back, in every way. Sizes are in MiB. It obeys one letter a line, and answers
   with the KiB of its own that the kernel then counts. */
#include "common.h"
#include <fcntl.h>
#include <sys/mman.h>

enum { MIB = 1 << 20, RW = PROT_READ | PROT_WRITE, OWN = MAP_PRIVATE | MAP_ANONYMOUS };

#define INLINE static inline __attribute__((always_inline))

INLINE char *map(long size, int flags, int advice) {
    char *range = mmap(NULL, size * MIB, RW, flags, -1, 0);
    CHECK(range != MAP_FAILED);
    madvise(range, size * MIB, advice);
    return range;
}

INLINE char *touch(volatile char *range, long size, long stride) {
    for (long at = 0; at < size * MIB; at += stride * PAGE) range[at] = 1;
    return (char *)range;
}

#define SMALL(size) map(size, OWN, MADV_NOHUGEPAGE)

MARKED char *written(void) { return touch(SMALL(100), 100, 1); }
MARKED void scattered(void) { touch(SMALL(700), 700, 7); }
/* One write to each makes all of it resident. */
MARKED void huge(void) { touch((char *)((uintptr_t)map(102, OWN, MADV_HUGEPAGE) + 2 * MIB - 1 & -2L * MIB), 100, 512); }
MARKED void only_read(void) {
    volatile char *range = SMALL(100);
    for (long at = 0; at < 100 * MIB; at += PAGE) range[at];
}
MARKED void by_the_kernel(void) { CHECK(read(open("/dev/zero", O_RDONLY), SMALL(20), 20 * MIB) == 20 * MIB); }
MARKED void populated(void) { map(20, OWN | MAP_POPULATE, MADV_NORMAL); }
MARKED void shared(void) { touch(map(20, MAP_SHARED | MAP_ANONYMOUS, MADV_NOHUGEPAGE), 20, 1); }
MARKED void given_back(void) {
    char *range = touch(SMALL(40), 40, 1);
    CHECK(!madvise(range, 10 * MIB, MADV_DONTNEED) && !munmap(range + 30 * MIB, 10 * MIB));
    CHECK(!brk(touch(sbrk(20 * MIB), 20, 1)));
}
MARKED void moved(void) {
    char *range = mremap(touch(SMALL(30), 30, 1), 30 * MIB, 30 * MIB, MREMAP_MAYMOVE | MREMAP_FIXED, SMALL(30));
    CHECK(!munmap(range, 10 * MIB));
}
MARKED void copied(char *range) { touch(range, 60, 1); }
MARKED void no_longer_shared(char *range) { touch(range, 100, 1); }

/* 100 MiB of blocks, of which every other is freed. */
MARKED void in_the_heap(void) {
    static char *blocks[12800];
    for (int n = 0; n < 12800; n++) memset(blocks[n] = keep(malloc(8192)), 1, 8192);
    for (int n = 0; n < 12800; n += 2) free(blocks[n]);
}

static long own_kibibytes(void) {
    char status[4096] = {0};
    int file = open("/proc/self/status", O_RDONLY);
    CHECK(read(file, status, sizeof status - 1) > 0 && !close(file));
    return atol(strstr(status, "RssAnon:") + 8) + atol(strstr(status, "RssShmem:") + 9);
}

int main(void) {
    char *range = NULL;
    setlinebuf(stdout);
    puts("ready");
    for (int order; (order = getchar()) != EOF;) {
        if (order == 'w') range = written();
        if (order == 'h') huge();
        if (order == 'o') scattered(), only_read(), by_the_kernel(), populated(), shared(), given_back(), moved();
        if (order == 'm') in_the_heap();
        if (order == 'f' && fork() == 0) copied(range), _exit(0);
        if (order == 'f') reap_all(), no_longer_shared(range);
        if (order == '\n') printf("%ld\n", own_kibibytes());
    }
    return 0;
}
