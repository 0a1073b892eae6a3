/* A libcuda with one "GPU", whose memory is the host's and whose kernels do nothing.
 * Any function that is not listed in cuGetProcAddress_v2 succeeds at once. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define HANDLE ((void *)0x1000)

/* For tests: the last launch's grid, block and stream, and the first of its parameters' slots. */
uint64_t last_launch[7], last_parameters[128];
int parameters_to_keep;

static int succeed(void) { return 0; }
static int give_handle(void **handle) { *handle = HANDLE; return 0; }
static int give_handle_second(void *of, void **handle) { *handle = HANDLE; return 0; }
static int give_zero(int *value) { *value = 0; return 0; }
static int give_zero_second(void *of, int *value) { *value = 0; return 0; }
static int give_one(int *value) { *value = 1; return 0; }
static int give_name(char *name, int length) { strncpy(name, "stand-in", length); return 0; }
static int give_uuid(char *uuid) { memset(uuid, 1, 16); return 0; }
int cuDriverGetVersion(int *version) { *version = DRIVER_VERSION; return 0; }

static int device_attribute(int *value, int attribute) {
    enum { MINOR = 76, MAJOR = 75 };
    *value = attribute == MAJOR ? 9 : attribute == MINOR ? 0 : 1;
    return 0;
}

static int pointer_attribute(int *value, int attribute) {
    enum { DEVICE_ORDINAL = 9, INVALID_VALUE = 1 };
    *value = 0;
    return attribute == DEVICE_ORDINAL ? 0 : INVALID_VALUE;
}

static int pointer_attributes(unsigned count, int *attributes, void **values) {
    enum { MEMORY_TYPE = 2, ON_DEVICE = 2, DEVICE_ORDINAL = 9 };
    for (unsigned k = 0; k < count; k++)
        if (attributes[k] == MEMORY_TYPE || attributes[k] == DEVICE_ORDINAL)
            *(int *)values[k] = attributes[k] == MEMORY_TYPE ? ON_DEVICE : 0;
    return 0;
}

static int allocate(void **address, size_t size) { return posix_memalign(address, 16, size); }
static int release(void *address) { free(address); return 0; }
static int copy(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }

static int launch(void *function, unsigned x, unsigned y, unsigned z, unsigned threads,
                  unsigned rows, unsigned planes, unsigned shared, void *stream, void **parameters) {
    uint64_t shape[] = {x, y, z, threads, rows, planes, (uint64_t)stream};
    memcpy(last_launch, shape, sizeof shape);
    for (int k = 0; k < parameters_to_keep; k++) memcpy(last_parameters + k, parameters[k], 8);
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    static const struct { const char *name; void *function; } table[] = {
        {"cuGetProcAddress", cuGetProcAddress_v2}, {"cuDriverGetVersion", cuDriverGetVersion},
        {"cuDeviceGetCount", give_one}, {"cuDeviceGet", give_zero}, {"cuCtxGetDevice", give_zero},
        {"cuDeviceGetName", give_name}, {"cuDeviceGetUuid", give_uuid},
        {"cuDeviceGetAttribute", device_attribute},
        {"cuPointerGetAttribute", pointer_attribute}, {"cuPointerGetAttributes", pointer_attributes},
        {"cuCtxGetCurrent", give_handle}, {"cuDevicePrimaryCtxRetain", give_handle},
        {"cuCtxPopCurrent", give_handle}, {"cuStreamGetCtx", give_handle_second},
        {"cuStreamCreate", give_handle}, {"cuStreamCreateWithPriority", give_handle},
        {"cuStreamIsCapturing", give_zero_second}, {"cuStreamGetCaptureInfo", give_zero_second},
        {"cuEventCreate", give_handle}, {"cuDeviceGetMemPool", give_handle},
        {"cuLibraryLoadData", give_handle}, {"cuLibraryGetKernel", give_handle},
        {"cuMemAlloc", allocate}, {"cuMemAllocAsync", allocate},
        {"cuMemAllocFromPoolAsync", allocate}, {"cuMemFree", release}, {"cuMemFreeAsync", release},
        {"cuMemcpyHtoD", copy}, {"cuMemcpyHtoDAsync", copy}, {"cuMemcpyDtoH", copy},
        {"cuMemcpyDtoHAsync", copy}, {"cuMemcpyDtoDAsync", copy}, {"cuLaunchKernel", launch},
    };
    *function = succeed;
    for (size_t k = 0; k < sizeof table / sizeof *table; k++)
        if (!strcmp(name, table[k].name)) *function = table[k].function;
    if (found) *found = 0;
    return 0;
}
