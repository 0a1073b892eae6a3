/* Allocations, and the search for races in them.
 *
 * A thread has a new stamp after each barrier, and every two bytes of memory keep the stamps of
 * their last writer and reader. So a race is found in whatever order the threads happen to run.
 */
#include "machine.h"

enum { ALIGNMENT = 256, GRAIN = 2, MOST_REGIONS = 1 << 16, NAN_BYTE = 0xFF };
enum { SEVERAL = MOST_THREADS }; /* as a thread's number, in the stamp of a read */

typedef struct Accesses {
    u64 writer, reader;
} Accesses;

static Region regions[MOST_REGIONS];
static int region_count;

static _Alignas(ALIGNMENT) char shared_values[MOST_SHARED_BYTES];
static Accesses shared_accesses[MOST_SHARED_BYTES / GRAIN];
Region shared_memory = {(u64)shared_values, 0, DEVICE, shared_accesses};

/* The stamps of thread 0: when the launch began, when the block began, and now. */
static u64 launch_stamp, block_stamp, stamp;

Status allocate(void **address, u64 size, MemoryType type) {
    if (region_count == MOST_REGIONS || posix_memalign(address, ALIGNMENT, size))
        return OUT_OF_MEMORY;
    if (!is_idle) memset(*address, NAN_BYTE, size); /* so that an unwritten entry shows */
    regions[region_count++] = (Region){(u64)*address, size, type, NULL};
    return SUCCESS;
}

void release(u64 address) {
    Region *region = region_of(address, 1);
    if (!region) return;
    free((void *)address);
    free(region->accesses);
    *region = regions[--region_count];
}

/* The allocation that holds all of those bytes, or NULL. */
Region *region_of(u64 address, u64 size) {
    for (Region *region = regions + region_count; region-- > regions;)
        if (address >= region->start && address + size <= region->start + region->size)
            return region;
    return NULL;
}

u64 bytes_in_use(void) {
    u64 total = 0;
    for (int k = 0; k < region_count; k++) total += regions[k].size;
    return total;
}

void pass_barrier(void) { stamp += SEVERAL + 1; }

void start_launch(void) {
    pass_barrier();
    launch_stamp = stamp;
}

void start_block(u32 shared_bytes) {
    pass_barrier();
    block_stamp = stamp;
    shared_memory.size = shared_bytes;
    memset(shared_values, NAN_BYTE, shared_bytes);
    memset(shared_accesses, 0, shared_bytes / GRAIN * sizeof(Accesses));
}

/* Whether a GPU too would have finished the earlier access before it made this one. */
static bool is_ordered(u64 earlier, u64 own) {
    return earlier < launch_stamp || (earlier >= block_stamp && earlier < stamp) || earlier == own;
}

/* Notes an access, and says whether it conflicts with another thread's. */
bool is_a_race(Region *region, u64 address, u32 size, u32 thread, bool writes) {
    if (!region->accesses) region->accesses = calloc(region->size / GRAIN + 1, sizeof(Accesses));
    Accesses *first = region->accesses + (address - region->start) / GRAIN;
    u64 own = stamp + thread;
    bool races = false;
    for (Accesses *last = first; last < first + size / GRAIN; last++) {
        races |= !is_ordered(last->writer, own) || (writes && !is_ordered(last->reader, own));
        if (writes)
            last->writer = own;
        else if (is_ordered(last->reader, own))
            last->reader = own;
        else if (last->reader >= stamp)
            last->reader = stamp + SEVERAL;
        /* Otherwise it is another block's, which no barrier will order. */
    }
    return races;
}
