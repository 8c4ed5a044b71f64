/* Seccomp filters that kill the process at any system call but those that are named. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define ALLOW(name) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)

/* Takes a list of ALLOW(name). */
#define CONFINE(...) \
    do { \
        struct sock_filter rules[] = { \
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)), \
            __VA_ARGS__, \
            BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS), \
        }; \
        struct sock_fprog filter = {sizeof rules / sizeof *rules, rules}; \
        CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0); \
        CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0); \
    } while (0)
