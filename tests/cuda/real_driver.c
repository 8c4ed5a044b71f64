/* For NVIDIA's real driver, with no GPU. It prints how each function that memtrace probes begins, and calls those that
   allocate or free, both as they are exported and as cuGetProcAddress hands them to a runtime. */
#include "../programs/common.h"

#include <dlfcn.h>

int cuGetProcAddress_v2(const char *, void **, int, long, int *);

enum kind { OTHER, ALLOCATES, PITCHED, FREES };
enum { PER_THREAD_STREAM = 2, NEWEST = 13000 };

/* With the version of CUDA for which a runtime is given that one. */
static const struct {
    const char *name;
    enum kind kind;
    int version;
} functions[] = {
    {"cuMemAlloc_v2", ALLOCATES}, {"cuMemAllocManaged", ALLOCATES}, {"cuMemAllocAsync", ALLOCATES},
    {"cuMemAllocAsync_ptsz", ALLOCATES}, {"cuMemAllocFromPoolAsync", ALLOCATES}, {"cuMemCreate", ALLOCATES},
    {"cuMemAllocFromPoolAsync_ptsz", ALLOCATES}, {"cuMemAllocPitch_v2", PITCHED}, {"cuMemAllocHost_v2", ALLOCATES},
    {"cuMemHostAlloc", ALLOCATES}, {"cuMemHostRegister_v2", ALLOCATES}, {"cuMemFree_v2", FREES},
    {"cuMemFreeAsync", FREES}, {"cuMemFreeAsync_ptsz", FREES}, {"cuMemFreeHost", FREES}, {"cuMemHostUnregister", FREES},
    {"cuMemRelease"}, {"cuMemMap"}, {"cuMemUnmap"}, {"cuMemRetainAllocationHandle"}, {"cuDeviceGetUuid", OTHER, 11000},
    {"cuDeviceGetUuid_v2"}, {"cuDevicePrimaryCtxRetain"}, {"cuGreenCtxCreate"}, {"cuCtxFromGreenCtx"},
    {"cuCtxCreate_v2", OTHER, 11000}, {"cuCtxCreate_v3", OTHER, 12000}, {"cuCtxCreate_v4"}, {"cuCtxSetCurrent"},
    {"cuCtxPushCurrent_v2"}, {"cuCtxPopCurrent_v2"}, {"cuCtxDestroy_v2"},
};

typedef int function(void *, void *, void *, size_t, size_t);

static inline __attribute__((always_inline)) void call(function *called, enum kind kind) {
    static char *address = (char *)0x1000;
    void *out[4] = {0};
    int properties[8] = {1, 0, 1, 0};
    if (kind == FREES) CHECK(called(address += 0x1000, NULL, NULL, 0, 0));
    if (kind == ALLOCATES || kind == PITCHED) CHECK(called(out, kind == PITCHED ? out + 1 : (void *)4096, properties, 4, 4));
}

MARKED void by_export(function *called, enum kind kind) { call(called, kind); }
MARKED void by_address(function *called, enum kind kind) { call(called, kind); }

int main(void) {
    for (size_t index = 0; index < sizeof functions / sizeof *functions; index++) {
        const char *name = functions[index].name;
        char *plain = strndup(name, strcspn(name, "_"));
        unsigned char *exported = dlsym(RTLD_DEFAULT, name);
        void *handed = NULL;
        int flags = strstr(name, "_ptsz") ? PER_THREAD_STREAM : 0;
        CHECK(exported && !cuGetProcAddress_v2(plain, &handed, functions[index].version ?: NEWEST, flags, NULL));
        printf("%s %s ", name, handed == exported ? "exported" : "private");
        for (int at = 0; at < 16; at++) printf("%02x", exported[at]);
        puts("");
        by_export((function *)exported, functions[index].kind);
        by_address(handed, functions[index].kind);
    }
}
