/* For each line "PID SIZE", runs a child with that pid, which allocates that much. */
#include "common.h"
#include <linux/sched.h>
#include <sys/syscall.h>

MARKED void marked(size_t size) { keep(malloc(size)); }

int main(void) {
    pid_t pid;
    size_t size;
    setlinebuf(stdout);
    for (puts("ready"); scanf("%d %zu", &pid, &size) == 2; puts("ok")) {
        struct clone_args wanted = {.exit_signal = SIGCHLD, .set_tid = (uintptr_t)&pid, .set_tid_size = 1};
        long child = syscall(SYS_clone3, &wanted, sizeof wanted);
        if (child == 0) marked(size), _exit(0);
        CHECK(child == pid);
        reap_all();
    }
    return 0;
}
