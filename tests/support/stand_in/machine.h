/* What the parts of the stand-in share. `__init__.py` describes the whole. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;

enum { WARP = 32, MOST_THREADS = 1024, MOST_PARAMETERS = 128, MOST_SHARED_BYTES = 48 << 10 };

/* CUDA's own numbers. */
typedef enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
} Status;

/* While it is set, kernels do nothing and memory is not watched: for timing the host. */
extern bool is_idle;

/* memory.c */

typedef enum { PINNED = 1, DEVICE = 2 } MemoryType;
typedef struct {
    u64 start, size;
    MemoryType type;
    struct Accesses *accesses;
} Region;

extern Region shared_memory;
Status allocate(void **address, u64 size, MemoryType type);
void release(u64 address);
Region *region_of(u64 address, u64 size);
u64 bytes_in_use(void);
void start_launch(void);
void start_block(u32 shared_bytes);
void pass_barrier(void);
bool is_a_race(Region *region, u64 address, u32 size, u32 thread, bool writes);

/* threads.c. `ptx.py` fills in `Instruction` and `Kernel`. */

typedef struct Instruction Instruction;
typedef struct {
    enum { READY, AT_BARRIER, AT_SHUFFLE, DONE } state;
    u32 next; /* instruction */
    u64 *registers;
} Thread;

struct Instruction {
    void (*run)(Thread *, const Instruction *);
    const char *text;
    u32 guard, skip_if; /* it is skipped if that register has that value */
    u32 is_counted;
    u32 operand_count, operands[6]; /* registers */
};

/* A thread's registers begin with these. Then come the parameters, the constants and the rest. */
enum {
    THREAD_INDEX,
    BLOCK_SIZE,
    BLOCK_INDEX,
    GRID_SIZE = BLOCK_INDEX + 3,
    PARAMETERS = GRID_SIZE + 3
};

typedef struct {
    const char *name;
    const Instruction *instructions;
    const u32 *parameter_sizes;
    const u64 *constants;
    u32 parameter_count, constant_count, register_count, shared_bytes;
} Kernel;

typedef struct {
    const Kernel *kernel;
    u32 grid[3], threads;
    u64 parameters[MOST_PARAMETERS];
} Launch;

Status run_launch(const Launch *launch);
void *reach(Thread *thread, u64 address, u32 size, bool writes);

/* streams.c */

typedef struct Stream Stream;
typedef struct {
    Stream *stream;
    u64 count; /* it has happened once the stream has done this much work */
} Event;

typedef struct Work {
    enum { LAUNCH, COPY, FREE, WAIT, STALL } kind;
    struct Work *next;
    union {
        Launch launch;
        struct {
            u64 to, from, size;
        } copy;
        u64 freed;
        Event awaited;
    };
} Work;

struct Stream {
    Work *queue, *captured;
    u64 submitted, done; /* how much has entered the queue, and left it */
    bool is_blocking, is_destroyed, is_capturing;
    Stream *older;
};

Stream *new_stream(bool is_blocking);
Stream *stream_of(Stream *handle);
Status submit(Stream *handle, const Work *work);
Status synchronize(Stream *handle);
Status synchronize_all(void);
