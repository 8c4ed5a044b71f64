/* A stand-in for NVML, which knows what the processes on driver.c have told it. */
#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#include "standin.h"

enum { UNINITIALIZED = 1, INSUFFICIENT_SIZE = 7 };

struct process {
    unsigned pid;
    unsigned long long bytes;
    unsigned instances[2];
};

static int starts;

int nvmlInit_v2(void) {
    /* As on a GPU that has fallen off its bus. */
    while (getenv("STANDIN_NVML_HANGS")) pause();
    return starts++, 0;
}
int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return starts--, 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = GPUS, starts ? 0 : UNINITIALIZED; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *device) { return *device = index + 1, 0; }

int nvmlDeviceGetUUID(intptr_t device, char *text, unsigned size) {
    char digits[33];
    for (int at = 0; at < 16; at++) sprintf(digits + 2 * at, "%02x", UUID_BYTE + (unsigned char)(device - 1) % GPUS);
    snprintf(text, size, "GPU-%.8s-%.4s-%.4s-%.4s-%.12s", digits, digits, digits, digits, digits);
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v2(intptr_t device, unsigned *count, struct process *list) {
    char path[4096];
    DIR *folder = usage_path(path, ".") ? opendir(path) : NULL;
    unsigned found = 0;
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        int pid = atoi(entry->d_name);
        FILE *file = pid > 0 && kill(pid, 0) == 0 && usage_path(path, entry->d_name) ? fopen(path, "r") : NULL;
        struct usage usage;
        if (file && fread(&usage, sizeof usage, 1, file) && usage.bytes[device - 1] && found++ < *count)
            list[found - 1] = (struct process){pid, usage.bytes[device - 1], {-1, -1}};
        if (file) fclose(file);
    }
    if (folder) closedir(folder);
    int status = found > *count ? INSUFFICIENT_SIZE : 0;
    return *count = found, status;
}

/* PyTorch asks this only for the message of an error. */
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { return *count = 0, 0; }
