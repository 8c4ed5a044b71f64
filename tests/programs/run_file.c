/* For each line "PATH OFFSET", maps the file as code and has the function at that offset call malloc. It uses no
   dynamic linker, so everything else in the file can be damaged. Built with -DLIBRARY, this is such a file. */
#include "common.h"
#include <fcntl.h>
#include <sys/mman.h>

enum { SIZE = 4321, MAPPED = 64 << 10 };

#ifdef LIBRARY
void relay(void *(*allocate)(size_t)) { keep(allocate(SIZE)); }
#else
int main(void) {
    char path[256];
    size_t offset;
    setlinebuf(stdout);
    for (puts("ready"); scanf("%255s %zu", path, &offset) == 2; puts("ok")) {
        int file = open(path, O_RDONLY);
        char *code = mmap(NULL, MAPPED, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
        CHECK(code != MAP_FAILED);
        ((void (*)(void *))(code + offset))(malloc);
        munmap(code, MAPPED), close(file);
    }
    return 0;
}
#endif
