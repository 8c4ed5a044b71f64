/* Looks for the recorder's rings in its own memory.
   inherit: fails if a child can reach its parent's rings, or a parent its child's
   damage: some children damage their own rings, each with its own seed, while a sibling allocates. Each prints a
   line when it has begun, and may then crash. */
#include "common.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { MOST = 1024, SEEDS = 12, ROUNDS = 5, BLOCKS = 500 };

static struct {
    uint64_t *start, *end;
    unsigned long inode;
    char access[5];
} rings[MOST];

MARKED void marked(void) {
    for (int n = 0; n < BLOCKS; n++) free(keep(malloc(30))), keep(malloc(100));
}

/* Fills `rings`, and returns how many there are. It allocates nothing. */
static int find_rings(void) {
    static char maps[1 << 20];
    int file = open("/proc/self/maps", O_RDONLY);
    int count = 0;
    size_t size = 0;
    for (ssize_t got; (got = read(file, maps + size, sizeof maps - 1 - size)) > 0;) size += got;
    maps[size] = 0;
    close(file);
    for (char *line = strtok(maps, "\n"); line && count < MOST; line = strtok(NULL, "\n")) {
        if (!strstr(line, "memtrace-rings")) continue;
        __auto_type ring = &rings[count++];
        CHECK(sscanf(line, "%p-%p %4s %*s %*s %lu", &ring->start, &ring->end, ring->access, &ring->inode) == 4);
    }
    return count;
}

static void inherit(void) {
    marked();
    int count = find_rings();
    CHECK(count > 0);
    unsigned long parents = rings[0].inode;
    for (int is_raw = 0; is_raw < 2; is_raw++) {
        if ((is_raw ? syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) : fork()) != 0) continue;
        for (int n = find_rings(); n-- > 0;) CHECK(rings[n].inode != parents);
        marked();
        CHECK(find_rings() > 0);
        for (int n = find_rings(); n-- > 0;) CHECK(rings[n].inode != parents);
        _exit(0);
    }
    reap_all();
    CHECK(find_rings() == count);
}

static uint64_t random_word(void) { return (uint64_t)mrand48() << 32 ^ (uint32_t)mrand48(); }

/* Only pages that are in use, since the whole can be very large. Small changes get furthest into the daemon. */
static void overwrite(uint64_t *start, uint64_t *end, int seed) {
    for (uint64_t *page = start; page < end; page += PAGE / 8) {
        unsigned char is_used;
        if (mincore(page, PAGE, &is_used) != 0 || !(is_used & 1)) continue;
        for (uint64_t *word = page; word < page + PAGE / 8; word++) {
            if (seed % 4 == 0) *word = random_word();
            if (seed % 4 == 1 && lrand48() % 64 == 0) *word = random_word();
            if (seed % 4 == 2 && lrand48() % 16 == 0) *word ^= 1ul << lrand48() % 20;
        }
    }
}

/* Whoever read a mapping of the shortened file would get SIGBUS. */
static void shorten(void *start, void *end) {
    char path[80];
    snprintf(path, sizeof path, "/proc/self/map_files/%lx-%lx", (long)start, (long)end);
    if (truncate(path, 0) != 0) madvise(start, end - start, MADV_REMOVE);
}

static void damage(int seed) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    alarm(20);
    srand48(seed);
    for (int round = 0; round < ROUNDS; round++) {
        marked();
        int count = find_rings();
        if (round == 0 && count > 0) CHECK(write(1, "damaging\n", 9) == 9);
        for (int n = 0; n < count; n++) {
            if (rings[n].access[1] == 'w') overwrite(rings[n].start, rings[n].end, seed);
            if (seed % 4 == 3) shorten(rings[n].start, rings[n].end);
        }
        usleep(50000);
    }
}

MARKED void sibling(void) {
    for (int round = 0; round < 4 * ROUNDS; round++) marked(), usleep(20000);
}

int main(int argc, char **argv) {
    if (strcmp(argv[1], "inherit") == 0) return inherit(), 0;
    if (fork() == 0) sibling(), _exit(0);
    for (int seed = 0; seed < SEEDS; seed++) {
        if (fork() == 0) damage(seed), _exit(0);
    }
    while (wait(NULL) > 0) {
    }
    marked();
    return 0;
}
