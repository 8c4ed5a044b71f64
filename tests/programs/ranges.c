/* Maps, splits, replaces, moves and unmaps ranges in every way. Sizes are in pages. */
#include "common.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum { RW = PROT_READ | PROT_WRITE, OWN = MAP_PRIVATE | MAP_ANONYMOUS };

static inline __attribute__((always_inline)) char *map(void *at, long pages, int flags, int file) {
    char *range = mmap(at, pages * PAGE - 1, RW, flags, file, 0);
    CHECK(range != MAP_FAILED);
    return range;
}

MARKED void with_a_hole(void) {
    char *range = map(NULL, 100, OWN, -1);
    CHECK(!munmap(range + 10 * PAGE, 20 * PAGE - 5) && !munmap(range + 95 * PAGE, 5 * PAGE));
    CHECK(munmap(range + 1, PAGE) != 0);
}
MARKED char *underneath(void) { return map(NULL, 50, OWN, -1); }
MARKED void on_top(char *range) { map(range + 40 * PAGE, 4, OWN | MAP_FIXED, -1); }
MARKED char *before_moving(void) { return map(NULL, 30, MAP_SHARED | MAP_ANONYMOUS, -1); }
MARKED void moved(char *range) { CHECK(mremap(range + 10 * PAGE, 20 * PAGE, 700 * PAGE, MREMAP_MAYMOVE) != MAP_FAILED); }
MARKED void shrunk(void) { CHECK(mremap(map(NULL, 9, OWN, -1), 9 * PAGE, 2 * PAGE, 0) != MAP_FAILED); }
MARKED void of_a_file(void) { map(NULL, 3, MAP_PRIVATE, open("/proc/self/exe", O_RDONLY)); }
MARKED void of_zero(void) { map(NULL, 5, MAP_PRIVATE, open("/dev/zero", O_RDWR)); }
MARKED void of_a_memfd(void) { map(NULL, 6, MAP_SHARED, memfd_create("", 0)); }
MARKED void in_dev_shm(void) { map(NULL, 7, MAP_SHARED, open("/dev/shm", O_TMPFILE | O_RDWR, 0600)); }
MARKED void of_system_v(void) {
    int segment = shmget(IPC_PRIVATE, 8 * PAGE, 0600);
    void *first = shmat(segment, NULL, 0), *second = shmat(segment, NULL, 0);
    CHECK(!shmctl(segment, IPC_RMID, NULL) && first != (void *)-1 && !shmdt(second));
}
MARKED void by_the_break(void) {
    char *start = sbrk(0);
    CHECK((uintptr_t)start % PAGE == 0 && !brk(start + 12 * PAGE - 9) && !brk(start + 10 * PAGE + 1));
}
MARKED void raw(void) {
    long len = 13 * PAGE;
#ifdef __aarch64__
    __asm__ volatile("mov x0, 0; mov x1, %0; mov x2, %1; mov x3, %2; mov x4, -1; mov x5, 0; mov x8, %3; svc 0"
                     : : "r"(len), "i"(RW), "i"(OWN), "i"(SYS_mmap) : "x0", "x1", "x2", "x3", "x4", "x5", "x8");
#else
    register long flags __asm__("r10") = OWN, file __asm__("r8") = -1, offset __asm__("r9") = 0;
    long result = SYS_mmap;
    __asm__ volatile("syscall" : "+a"(result) : "D"(0), "S"(len), "d"(RW), "r"(flags), "r"(file), "r"(offset) : "rcx", "r11");
#endif
}
MARKED void failing(void) { CHECK(mmap(NULL, 1L << 60, RW, OWN, -1, 0) == MAP_FAILED); }

/* Threads are given each other's addresses as soon as those are free. */
MARKED void *racing(void *unused) {
    for (int n = 0; n < 5000; n++) CHECK(!munmap(map(NULL, 16, OWN, -1), 16 * PAGE));
    return keep(map(NULL, 16, OWN, -1));
}

int main(void) {
    by_the_break(), with_a_hole(), on_top(underneath()), moved(before_moving()), shrunk();
    of_a_file(), of_zero(), of_a_memfd(), in_dev_shm(), of_system_v(), raw(), failing();
    pthread_t threads[4];
    for (int n = 0; n < 4; n++) CHECK(pthread_create(&threads[n], NULL, racing, NULL) == 0);
    for (int n = 0; n < 4; n++) CHECK(pthread_join(threads[n], NULL) == 0);
    return 0;
}
