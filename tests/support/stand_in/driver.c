/* The functions of NVIDIA's driver that the package and its tests reach. Any other fails. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>

#include "machine.h"

/* Python's threads call in at the same time. LOCKED holds the lock to the end of the function. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)

#define GIVE(result, value) (*(result) = (value), SUCCESS)

/* The driver and its one device. */

static char the_context, the_pool, the_library;

static Status unsupported(void) { return NOT_SUPPORTED; }

Status cuGetProcAddress_v2(const char *name, void **function, int version, u64 flags,
                           int *missing) {
    *function = strcmp(name, "cuGetProcAddress") ? dlsym(RTLD_DEFAULT, name) : cuGetProcAddress_v2;
    if (!*function) *function = unsupported;
    if (missing) *missing = false;
    return SUCCESS;
}

Status cuInit(void) { return SUCCESS; }
Status cuDriverGetVersion(int *version) { return GIVE(version, DRIVER_VERSION); }
Status cuDeviceGetCount(int *count) { return GIVE(count, 1); }
Status cuDeviceGet(int *device) { return GIVE(device, 0); }
Status cuDeviceGetName(char *name, int length) {
    return strncpy(name, "stand-in", length), SUCCESS;
}
Status cuDeviceGetUuid(char *uuid) { return memset(uuid, 1, 16), SUCCESS; }
Status cuGetErrorName(Status status, const char **name) { return GIVE(name, "an error"); }
Status cuGetErrorString(Status status, const char **text) { return GIVE(text, "of the stand-in"); }

/* Compute capability 8.0, and every feature. */
Status cuDeviceGetAttribute(int *value, int attribute) {
    enum { MAJOR = 75, MINOR = 76 };
    return GIVE(value, attribute == MAJOR ? 8 : attribute == MINOR ? 0 : 1);
}

/* Contexts. A new thread has none. */

static _Thread_local void *contexts[64];
static _Thread_local int depth;

Status cuDevicePrimaryCtxRetain(void **context) { return GIVE(context, &the_context); }
Status cuDevicePrimaryCtxRelease(void) { return SUCCESS; }
Status cuCtxGetDevice(int *device) { return GIVE(device, 0); }
Status cuCtxGetCurrent(void **context) { return GIVE(context, contexts[depth]); }
Status cuCtxSetCurrent(void *context) { return GIVE(&contexts[depth], context); }
Status cuCtxPushCurrent(void *context) { return GIVE(&contexts[++depth], context); }
Status cuCtxSynchronize(void) {
    LOCKED;
    return synchronize_all();
}

Status cuCtxPopCurrent(void **context) {
    if (context) *context = contexts[depth];
    contexts[depth] = NULL;
    depth -= depth > 0;
    return SUCCESS;
}

/* Streams and events. */

Status cuStreamCreate(Stream **stream, u32 is_non_blocking) {
    LOCKED;
    return GIVE(stream, new_stream(!is_non_blocking));
}

Status cuStreamCreateWithPriority(Stream **stream, u32 flags) {
    return cuStreamCreate(stream, flags);
}
Status cuCtxGetStreamPriorityRange(int *least, int *most) { return GIVE(least, *most = 0); }
Status cuStreamDestroy(Stream *stream) {
    LOCKED;
    return GIVE(&stream->is_destroyed, true);
}
Status cuStreamGetCtx(Stream *stream, void **context) { return GIVE(context, &the_context); }
Status cuStreamSynchronize(Stream *stream) {
    LOCKED;
    return synchronize(stream);
}
Status cuStreamQuery(Stream *stream) {
    LOCKED;
    return stream_of(stream)->queue ? NOT_READY : SUCCESS;
}

/* The tests' one host function sleeps. Here the stream stalls, and the function is not called. */
Status cuLaunchHostFunc(Stream *stream) {
    LOCKED;
    return submit(stream, &(Work){STALL});
}

Status cuEventCreate(Event **event) { return GIVE(event, calloc(1, sizeof(Event))); }
Status cuEventDestroy(Event *event) { return free(event), SUCCESS; }

Status cuEventRecord(Event *event, Stream *stream) {
    LOCKED;
    return GIVE(event, ((Event){stream_of(stream), stream_of(stream)->submitted}));
}

Status cuStreamWaitEvent(Stream *stream, Event *event) {
    LOCKED;
    return submit(stream, &(Work){WAIT, .awaited = *event});
}

/* Graphs. A graph is the list of one stream's work. */

Status cuStreamIsCapturing(Stream *stream, int *is_capturing) {
    return GIVE(is_capturing, stream_of(stream)->is_capturing);
}

Status cuStreamBeginCapture(Stream *stream) {
    stream->captured = NULL;
    return GIVE(&stream->is_capturing, true);
}

Status cuStreamEndCapture(Stream *stream, Work **graph) {
    stream->is_capturing = false;
    return GIVE(graph, stream->captured);
}

Status cuThreadExchangeStreamCaptureMode(void) { return SUCCESS; }
Status cuGraphInstantiateWithFlags(Work **executable, Work *graph) {
    return GIVE(executable, graph);
}

Status cuGraphLaunch(Work *graph, Stream *stream) {
    LOCKED;
    Status status = SUCCESS;
    for (Work *work = graph; work && !status; work = work->next) status = submit(stream, work);
    return status;
}

/* Memory. */

Status cuMemGetInfo(u64 *unused, u64 *total) { return GIVE(unused, *total = 1ULL << 34); }
Status cuMemAlloc(void **address, u64 size) {
    LOCKED;
    return allocate(address, size, DEVICE);
}
Status cuMemAllocManaged(void **address, u64 size) { return cuMemAlloc(address, size); }
Status cuMemAllocFromPoolAsync(void **address, u64 size) { return cuMemAlloc(address, size); }
Status cuMemHostAlloc(void **address, u64 size) {
    LOCKED;
    return allocate(address, size, PINNED);
}
Status cuMemFreeAsync(u64 address, Stream *stream) {
    LOCKED;
    return submit(stream, &(Work){FREE, .freed = address});
}
Status cuDeviceGetMemPool(void **pool) { return GIVE(pool, &the_pool); }
Status cuMemPoolSetAttribute(void) { return SUCCESS; }

/* Of the pool's attributes, the tests read only how much of it is in use. */
Status cuMemPoolGetAttribute(void *pool, int attribute, u64 *value) {
    LOCKED;
    return GIVE(value, bytes_in_use());
}

Status cuMemFree(u64 address) {
    LOCKED;
    Status status = synchronize_all();
    release(address);
    return status;
}

Status cuMemFreeHost(u64 address) { return cuMemFree(address); }

Status cuPointerGetAttribute(int *value, int attribute, u64 address) {
    enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9 };
    LOCKED;
    Region *region = region_of(address, 1);
    if (!region || (attribute != MEMORY_TYPE && attribute != DEVICE_ORDINAL)) return INVALID_VALUE;
    return GIVE(value, attribute == MEMORY_TYPE ? region->type : 0);
}

Status cuPointerGetAttributes(u32 count, int *attributes, int **values, u64 address) {
    for (u32 k = 0; k < count; k++) cuPointerGetAttribute(values[k], attributes[k], address);
    return SUCCESS;
}

/* CUDA may make a copy from or to the host wait for its stream. Here it always does. */
static Status copy_with_host(u64 to, u64 from, u64 size, u64 on_device, Stream *stream) {
    LOCKED;
    if (size && !region_of(on_device, size)) return INVALID_VALUE;
    Status status = synchronize(stream);
    if (!status) memmove((void *)to, (void *)from, size);
    return status;
}

Status cuMemcpyHtoDAsync(u64 to, u64 from, u64 size, Stream *stream) {
    return copy_with_host(to, from, size, to, stream);
}
Status cuMemcpyDtoHAsync(u64 to, u64 from, u64 size, Stream *stream) {
    return copy_with_host(to, from, size, from, stream);
}
Status cuMemcpyHtoD(u64 to, u64 from, u64 size) { return cuMemcpyHtoDAsync(to, from, size, NULL); }
Status cuMemcpyDtoH(u64 to, u64 from, u64 size) { return cuMemcpyDtoHAsync(to, from, size, NULL); }

Status cuMemcpyDtoDAsync(u64 to, u64 from, u64 size, Stream *stream) {
    LOCKED;
    if (!region_of(to, size) || !region_of(from, size)) return INVALID_VALUE;
    return submit(stream, &(Work){COPY, .copy = {to, from, size}});
}

Status cuMemcpyDtoD(u64 to, u64 from, u64 size) { return cuMemcpyDtoDAsync(to, from, size, NULL); }

/* Kernels. The cubin is ignored: `__init__.py` fills in the kernel from its PTX. */

Status cuLibraryLoadData(void **library) { return GIVE(library, &the_library); }
Status cuLibraryUnload(void) { return SUCCESS; }
Status cuLibraryGetKernel(Kernel **kernel) { return GIVE(kernel, calloc(1, sizeof(Kernel))); }

Status cuLaunchKernel(Kernel *kernel, u32 x, u32 y, u32 z, u32 threads, u32 rows, u32 planes,
                      u32 dynamic_shared_bytes, Stream *stream, void **parameters) {
    bool fits_a_gpu = x && y && z && threads && x >> 31 == 0 && (y | z) >> 16 == 0 &&
                      threads <= MOST_THREADS && kernel->shared_bytes <= MOST_SHARED_BYTES;
    bool is_supported = threads % WARP == 0 && rows * planes == 1 && !dynamic_shared_bytes &&
                        kernel->parameter_count <= MOST_PARAMETERS;
    if (!fits_a_gpu || !is_supported) return INVALID_VALUE;
    Work work = {LAUNCH, .launch = {kernel, {x, y, z}, threads}};
    for (u32 k = 0; k < kernel->parameter_count; k++)
        memcpy(work.launch.parameters + k, parameters[k], kernel->parameter_sizes[k]);
    LOCKED;
    return submit(stream, &work);
}
