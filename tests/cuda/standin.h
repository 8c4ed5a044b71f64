/* What the stand-ins for the driver, the runtime and NVML share. */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

enum { GPUS = 2, CONTEXT_BYTES = 300 << 20 };

/* Every byte of a GPU's UUID is its index plus this. */
enum { UUID_BYTE = 0xa0 };

/* A process tells NVML what it holds on each GPU, its context included, in the file $STANDIN_NVML/PID. */
struct usage {
    size_t bytes[GPUS];
};

static inline int usage_path(char path[4096], const char *pid) {
    const char *folder = getenv("STANDIN_NVML");
    return folder && snprintf(path, 4096, "%s/%s", folder, pid) < 4096;
}

/* The device of the thread's context, or -1. */
int standin_device(void);
/* How many devices CUDA_VISIBLE_DEVICES leaves. */
int standin_count(void);
/* The device that holds `address`, GPUS for pinned memory, or -1. */
int standin_owner(const void *address);
