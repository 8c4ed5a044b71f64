/* Obeys one line at a time, and answers each.
   load PATH: load the library, and call its `enter`    unload: unload the last one */
#include "common.h"
#include <dlfcn.h>

int main(void) {
    void *library = NULL;
    char line[4096];
    setlinebuf(stdout);
    for (puts("ready"); fgets(line, sizeof line, stdin); puts("ok")) {
        line[strcspn(line, "\n")] = 0;
        if (strcmp(line, "unload") == 0) {
            CHECK(dlclose(library) == 0);
        } else {
            CHECK(library = dlopen(line + strlen("load "), RTLD_NOW));
            ((void (*)(void))dlsym(library, "enter"))();
        }
    }
    return 0;
}
