/* The order of work. A stream runs its work at once, unless it is stalled or waits for one that is.
 *
 * Then it stays behind until the host waits for it, so whatever fails to wait overtakes it.
 */
#include "machine.h"

static Stream default_stream, *newest = &default_stream;
static Status unreported; /* the fault of a kernel, until a call returns it */

Stream *new_stream(bool is_blocking) {
    Stream *stream = malloc(sizeof *stream);
    *stream = (Stream){.is_blocking = is_blocking, .older = newest};
    return newest = stream;
}

/* The handles 0, 1 and 2 name default streams. A blocking stream keeps to their order. */
Stream *stream_of(Stream *handle) {
    return (u64)handle <= 2 || (handle->is_blocking && !handle->is_destroyed) ? &default_stream
                                                                              : handle;
}

static void run_until(Event event);

static void run(const Work *work) {
    switch (work->kind) {
        case LAUNCH: unreported |= run_launch(&work->launch); break;
        case COPY: memmove((void *)work->copy.to, (void *)work->copy.from, work->copy.size); break;
        case FREE: release(work->freed); break;
        case WAIT: run_until(work->awaited); break;
        case STALL: break;
    }
}

static bool has_happened(Event event) { return !event.stream || event.stream->done >= event.count; }

static void run_until(Event event) {
    while (!has_happened(event)) {
        Work *work = event.stream->queue;
        run(work);
        event.stream->queue = work->next;
        event.stream->done++;
        free(work);
    }
}

static void append(Work **list, const Work *work) {
    while (*list) list = &(*list)->next;
    *list = malloc(sizeof *work);
    **list = *work;
    (*list)->next = NULL;
}

static Status report(void) {
    Status status = unreported;
    unreported = SUCCESS;
    return status;
}

Status submit(Stream *handle, const Work *work) {
    Stream *stream = stream_of(handle);
    if (stream->is_destroyed) return INVALID_HANDLE;
    bool holds_up = work->kind == STALL || (work->kind == WAIT && !has_happened(work->awaited));
    if (stream->is_capturing) {
        append(&stream->captured, work);
    } else if (stream->queue || holds_up) {
        append(&stream->queue, work);
        stream->submitted++;
    } else {
        run(work);
    }
    return report();
}

Status synchronize(Stream *handle) {
    Stream *stream = stream_of(handle);
    if (stream->is_destroyed) return INVALID_HANDLE;
    if (stream->is_capturing) return CAPTURE_UNSUPPORTED;
    run_until((Event){stream, stream->submitted});
    return report();
}

Status synchronize_all(void) {
    for (Stream *stream = newest; stream; stream = stream->older)
        run_until((Event){stream, stream->submitted});
    return report();
}
