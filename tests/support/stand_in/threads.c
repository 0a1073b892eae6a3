/* Runs a launch: a block at a time, and each thread as far as its next barrier or shuffle. */
#include <setjmp.h>

#include "machine.h"

bool is_idle;
u64 instruction_count; /* of all launches so far */

static const Launch *running;
static jmp_buf on_fault;

static _Noreturn void fault(const char *what, const Thread *thread) {
    const Kernel *kernel = running->kernel;
    const u64 *block = thread->registers + BLOCK_INDEX;
    fprintf(stderr, "stand-in: %s in %s, block (%lu, %lu, %lu), thread %lu, at `%s`\n", what,
            kernel->name, block[0], block[1], block[2], thread->registers[THREAD_INDEX],
            kernel->instructions[thread->next - 1].text);
    longjmp(on_fault, 1);
}

/* For an entry outside a matrix, the kernels read its first entry and drop it. That is no race. */
static bool starts_an_argument(u64 address) {
    for (u32 k = 0; k < running->kernel->parameter_count; k++)
        if (running->parameters[k] == address) return true;
    return false;
}

/* The memory at `address`, if the thread may touch it. */
void *reach(Thread *thread, u64 address, u32 size, bool writes) {
    bool is_shared = address - shared_memory.start < shared_memory.size;
    Region *region = is_shared ? &shared_memory : region_of(address, size);
    if (!region || address + size > region->start + region->size)
        fault(writes ? "a write out of bounds" : "a read out of bounds", thread);
    if (address % size) fault("a misaligned access", thread);
    u32 index = thread->registers[THREAD_INDEX];
    if (is_a_race(region, address, size, index, writes) && !starts_an_argument(address))
        fault(is_shared ? "a race in shared memory" : "a race in global memory", thread);
    return (void *)address;
}

static void run_thread(Thread *thread) {
    const Instruction *instructions = running->kernel->instructions;
    while (thread->state == READY) {
        const Instruction *in = instructions + thread->next++;
        instruction_count += in->is_counted;
        if (thread->registers[in->guard] != in->skip_if) in->run(thread, in);
    }
}

/* Threads meet at a shuffle or a barrier only if all of them have come to the same one. */
static void expect_together(const Thread *threads, u32 count) {
    for (u32 k = 1; k < count; k++)
        if (threads[k].state != threads->state ||
            (threads->state != DONE && threads[k].next != threads->next))
            fault("a barrier or shuffle that some threads miss", threads + k);
}

/* The one shuffle that the kernels use: the whole warp trades values, across a distance. */
static void shuffle(Thread *warp) {
    enum { RESULT, IS_VALID, VALUE, DISTANCE, LAST_LANE, MASK };
    const u32 *operands = running->kernel->instructions[warp->next - 1].operands;
    u32 offered[WARP];
    for (u32 lane = 0; lane < WARP; lane++) offered[lane] = warp[lane].registers[operands[VALUE]];
    for (u32 lane = 0; lane < WARP; lane++) {
        u64 *registers = warp[lane].registers;
        if (registers[operands[LAST_LANE]] != WARP - 1 || (u32)~registers[operands[MASK]])
            fault("a shuffle within part of a warp, which the stand-in lacks", warp + lane);
        registers[operands[RESULT]] = offered[(lane ^ registers[operands[DISTANCE]]) % WARP];
        registers[operands[IS_VALID]] = true;
        warp[lane].state = READY;
    }
}

static void run_warp(Thread *warp) {
    for (;;) {
        for (u32 lane = 0; lane < WARP; lane++) run_thread(warp + lane);
        expect_together(warp, WARP);
        if (warp->state != AT_SHUFFLE) return;
        shuffle(warp);
    }
}

static void run_block(Thread *threads, u32 count) {
    start_block(running->kernel->shared_bytes);
    for (;;) {
        for (u32 first = 0; first < count; first += WARP) run_warp(threads + first);
        expect_together(threads, count);
        if (threads->state == DONE) return;
        pass_barrier();
        for (u32 k = 0; k < count; k++) threads[k].state = READY;
    }
}

static Thread start_thread(u64 *registers, u64 block, u32 index) {
    const Kernel *kernel = running->kernel;
    registers[THREAD_INDEX] = index;
    registers[BLOCK_SIZE] = running->threads;
    for (int axis = 0; axis < 3; block /= running->grid[axis++]) {
        registers[BLOCK_INDEX + axis] = block % running->grid[axis];
        registers[GRID_SIZE + axis] = running->grid[axis];
    }
    u64 *parameters = registers + PARAMETERS;
    memcpy(parameters, running->parameters, kernel->parameter_count * sizeof(u64));
    memcpy(parameters + kernel->parameter_count, kernel->constants,
           kernel->constant_count * sizeof(u64));
    return (Thread){READY, 0, registers};
}

static void run_grid(u64 *registers) {
    static Thread threads[MOST_THREADS];
    u64 blocks = (u64)running->grid[0] * running->grid[1] * running->grid[2];
    for (u64 block = 0; block < blocks; block++) {
        for (u32 k = 0; k < running->threads; k++)
            threads[k] = start_thread(registers + k * running->kernel->register_count, block, k);
        run_block(threads, running->threads);
    }
}

/* At a fault it says why on stderr, and abandons the launch. */
Status run_launch(const Launch *launch) {
    if (is_idle) return SUCCESS;
    u64 *registers = calloc(launch->threads * launch->kernel->register_count, sizeof(u64));
    running = launch;
    start_launch();
    if (setjmp(on_fault)) {
        free(registers);
        return LAUNCH_FAILED;
    }
    run_grid(registers);
    free(registers);
    return SUCCESS;
}
