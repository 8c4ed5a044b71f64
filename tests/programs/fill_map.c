/* Fills a hash map of a daemon with keys that are no pids, until the end of its input. Usage: fill_map PID NAME */
#include "common.h"
#include <dirent.h>
#include <errno.h>
#include <linux/bpf.h>
#include <sys/syscall.h>

enum { FIRST_KEY = 1 << 30 };

static long bpf(int command, union bpf_attr *attributes) {
    return syscall(SYS_bpf, command, attributes, sizeof *attributes);
}

static int find_map(pid_t pid, const char *name) {
    char folder[64];
    sprintf(folder, "/proc/%d/fd", pid);
    DIR *open = opendir(folder);
    int process = syscall(SYS_pidfd_open, pid, 0);
    for (struct dirent *entry; (entry = readdir(open));) {
        char target[64] = "";
        if (readlinkat(dirfd(open), entry->d_name, target, 63) < 0 || !strstr(target, "bpf-map")) continue;
        static struct bpf_map_info info;
        static union bpf_attr query;
        query.info.bpf_fd = syscall(SYS_pidfd_getfd, process, atoi(entry->d_name), 0);
        query.info.info = (uintptr_t)&info, query.info.info_len = sizeof info;
        if (bpf(BPF_OBJ_GET_INFO_BY_FD, &query) == 0 && strcmp(info.name, name) == 0) return query.info.bpf_fd;
    }
    CHECK(!"the daemon has a map of that name");
}

int main(int argc, char **argv) {
    static char zeros[4096];
    static union bpf_attr entry;
    uint64_t key = FIRST_KEY;
    entry.map_fd = find_map(atoi(argv[1]), argv[2]), entry.key = (uintptr_t)&key, entry.value = (uintptr_t)zeros;
    /* The kernel's allocator for maps can run short for a moment. */
    for (long failed; !(failed = bpf(BPF_MAP_UPDATE_ELEM, &entry)) || errno == ENOMEM;) key += !failed;
    CHECK(errno == E2BIG);
    puts("ready"), fflush(stdout);
    while (getchar() != EOF) {
    }
    for (entry.value = 0; key-- > FIRST_KEY;) CHECK(bpf(BPF_MAP_DELETE_ELEM, &entry) == 0);
    return 0;
}
