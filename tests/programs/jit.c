/* Calls malloc from code that it has generated, and names that code in a perf map. The argument puts something
   else in the map's place: fifo, link or foreign. */
#include "common.h"
#include <sys/mman.h>
#include <sys/stat.h>

#ifdef __aarch64__
/* stp x29, x30, [sp, #-32]!; mov x29, sp; blr x0; ldp x29, x30, [sp], #32; ret */
static const uint32_t CODE[] = {0xa9be7bfd, 0x910003fd, 0xd63f0000, 0xa8c27bfd, 0xd65f03c0};
#else
/* push rbp; mov rbp, rsp; call rdi; pop rbp; ret */
static const unsigned char CODE[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd7, 0x5d, 0xc3};
#endif

MARKED void from_generated_code(void) { keep(malloc(123)); }

MARKED void run(void (*code)(void (*)(void))) {
    code(from_generated_code);
    STAY();
}

int main(int argc, char **argv) {
    void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!mprotect(memcpy(code, CODE, sizeof CODE), 4096, PROT_READ | PROT_EXEC));
    char map[64];
    sprintf(map, "/tmp/perf-%d.map", getpid());
    FILE *names = fopen("/tmp/names", "w");
    fprintf(names, "%lx %zx JS:*%s\n", (long)code, sizeof CODE, argv[1]);
    CHECK(!fclose(names));
    if (!strcmp(argv[1], "fifo")) CHECK(!mkfifo(map, 0600));
    else if (!strcmp(argv[1], "link")) CHECK(!symlink("/tmp/names", map));
    else CHECK(!rename("/tmp/names", map));
    if (!strcmp(argv[1], "foreign")) CHECK(!chown(map, 12345, 12345));
    /* The first walk is finished by the daemon, and the last by the kernel. */
    for (int n = 0; n < 3; n++) run(code), usleep(200000);
    return 0;
}
