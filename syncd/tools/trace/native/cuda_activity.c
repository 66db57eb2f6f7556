/* CUPTI's reports of what ran on the device and when. Their timestamps use our host clock. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cuda_tracing.h"

enum { BUFFER_BYTES = 1 << 20, COLLECT_EVERY_NS = 50 * 1000 * 1000 };

/* Indexed by correlation id. A report arrives long before its entry is reused. */
static _Atomic(struct record *) origins[1 << 20];
/* They are cleared as they come back, so that the program's threads need not do it. */
static _Atomic(uint8_t *) spare_buffers[8];
static pthread_mutex_t collecting = PTHREAD_MUTEX_INITIALIZER;
static bool exiting;
static pid_t owner;

/* Marks a command whose first report has come. */
static const uintptr_t REPORTED = 1;

void expect_activity(uint32_t correlation, struct record *origin) {
    atomic_store_explicit(&origins[correlation % COUNT_OF(origins)],
                          slot_of(origin) ? origin : NULL, memory_order_release);
}

uint64_t queue_of_stream(uint32_t device, uint32_t stream) {
    uint64_t queue = (uint64_t)(device + 1) << 32 | stream;
    if (first_time(hash_bytes(&queue, sizeof queue, KIND_QUEUE)))
        APPEND(KIND_QUEUE, .a = queue, .b = device);
    return queue;
}

/* One call, such as a graph's launch, can start much work that has no command on record yet. */
static struct record *command_for(uint32_t correlation, enum kind kind, struct record *work) {
    _Atomic(struct record *) *entry = &origins[correlation % COUNT_OF(origins)];
    struct record *marked = *entry, *origin = (struct record *)(WORD(marked) & ~REPORTED);
    if (origin && origin == marked && origin->kind == kind) {
        *entry = (struct record *)(WORD(origin) | REPORTED);
        /* Only the report knows a copy's direction. But after a module is unloaded, reports can
         * give the name of one of its kernels to another. */
        if (kind == KIND_TRANSFER || origin->b == kernel_named(NULL))
            origin->b = work->b;
        return origin;
    }
    work->flags = FLAG_PART | FLAG_DERIVED;
    if (origin) {
        work->call = origin->call;
        work->thread = origin->thread;
        work->start = work->end = origin->start;
    }
    return append(kind, work, NULL);
}

/* The fields that are read here have kept their places in every later version of each report. */
#define RECORD_WORK(report, kind, ...)                                                             \
    record_work(                                                                                   \
        report->correlationId, report->start, report->end, kind,                                   \
        &(struct record){.a = queue_of_stream(report->deviceId, report->streamId), __VA_ARGS__})

static void record_work(uint32_t correlation, uint64_t start, uint64_t end, enum kind kind,
                        struct record *work) {
    /* A forced collection also reports work that has not run. */
    if (start && end)
        APPEND(KIND_EXECUTION, .start = start, .end = end,
               .a = slot_of(command_for(correlation, kind, work)));
}

uint64_t kernel_named(const char *name) {
    name = name ?: "";
    uint64_t kernel = hash_bytes(name, strlen(name), KIND_KERNEL);
    if (first_time(kernel))
        APPEND_TEXT(KIND_KERNEL, name, .a = kernel);
    return kernel;
}

struct record describe_launch(uint64_t kernel, dim3 grid, dim3 block) {
    size_t local[] = {block.x, block.y, block.z};
    size_t global[] = {grid.x * local[0], grid.y * local[1], grid.z * local[2]};
    unsigned dimensions = global[2] != 1 ? 3 : global[1] != 1 ? 2 : 1;
    return (struct record){.b = kernel,
                           .c = global[0] * global[1] * global[2],
                           .d = record_shape(dimensions, NULL, global, local)};
}

static enum direction direction_of(uint8_t copy_kind) {
    switch (copy_kind) {
    case CUPTI_ACTIVITY_MEMCPY_KIND_HTOD:
    case CUPTI_ACTIVITY_MEMCPY_KIND_HTOA:
        return DIRECTION_HOST_TO_DEVICE;
    case CUPTI_ACTIVITY_MEMCPY_KIND_DTOH:
    case CUPTI_ACTIVITY_MEMCPY_KIND_ATOH:
        return DIRECTION_DEVICE_TO_HOST;
    case CUPTI_ACTIVITY_MEMCPY_KIND_HTOH:
        return DIRECTION_HOST_TO_HOST;
    default:
        return DIRECTION_DEVICE_TO_DEVICE;
    }
}

static void record_report(const CUpti_Activity *report) {
    if (report->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        const CUpti_ActivityKernel9 *kernel = (const void *)report;
        dim3 grid = {kernel->gridX, kernel->gridY, kernel->gridZ};
        dim3 block = {kernel->blockX, kernel->blockY, kernel->blockZ};
        struct record launch = describe_launch(kernel_named(kernel->name), grid, block);
        RECORD_WORK(kernel, KIND_LAUNCH, .b = launch.b, .c = launch.c, .d = launch.d);
    } else if (report->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        const CUpti_ActivityMemcpy5 *copy = (const void *)report;
        RECORD_WORK(copy, KIND_TRANSFER, .b = direction_of(copy->copyKind), .c = copy->bytes);
    } else if (report->kind == CUPTI_ACTIVITY_KIND_MEMCPY2) {
        const CUpti_ActivityMemcpyPtoP4 *copy = (const void *)report;
        RECORD_WORK(copy, KIND_TRANSFER, .b = DIRECTION_DEVICE_TO_DEVICE, .c = copy->bytes);
    } else if (report->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
        const CUpti_ActivityMemset4 *fill = (const void *)report;
        RECORD_WORK(fill, KIND_TRANSFER, .b = DIRECTION_FILL, .c = fill->bytes);
    }
}

static void CUPTIAPI provide_buffer(uint8_t **buffer, size_t *size, size_t *most_records) {
    *buffer = NULL;
    for (size_t index = 0; !*buffer && index < COUNT_OF(spare_buffers); index++)
        *buffer = atomic_exchange(&spare_buffers[index], NULL);
    *buffer = *buffer ?: calloc(BUFFER_BYTES, 1);
    *size = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

static void CUPTIAPI read_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                                 size_t used) {
    CUpti_Activity *report = NULL;
    size_t dropped = 0;
    while (is_recording() && cuptiActivityGetNextRecord(buffer, used, &report) == CUPTI_SUCCESS)
        record_report(report);
    if (buffer)
        memset(buffer, 0, size);
    for (size_t index = 0; buffer && index < COUNT_OF(spare_buffers); index++)
        buffer = atomic_exchange(&spare_buffers[index], buffer);
    free(buffer);
    if (cuptiActivityGetNumDroppedRecords(context, stream, &dropped) == CUPTI_SUCCESS && dropped)
        APPEND_TEXT(KIND_UNTRACED, "CUPTI dropped some of its reports");
}

/* CUPTI holds reports until a buffer is full, and a crash would take them all with it. */
static void *collect_regularly(void *unused) {
    for (bool running = true; running;) {
        nanosleep(&(struct timespec){.tv_nsec = COLLECT_EVERY_NS}, NULL);
        pthread_mutex_lock(&collecting);
        running = !exiting;
        if (running)
            cuptiActivityFlushAll(0);
        pthread_mutex_unlock(&collecting);
        prepare_pages();
    }
    return unused;
}

void collect_all_activity(void) {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
}

static void collect_at_exit(void) {
    if (getpid() != owner)
        return;
    pthread_mutex_lock(&collecting);
    exiting = true;
    pthread_mutex_unlock(&collecting);
    collect_all_activity();
}

/* The program's signals must go to the program's threads. */
static void start_collector(void) {
    sigset_t all, before;
    pthread_t collector;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&collector, NULL, collect_regularly, NULL) == 0)
        pthread_detach(collector);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

CUptiResult start_activity(void) {
    cuptiActivitySetAttribute(CUPTI_ACTIVITY_ATTR_ZEROED_OUT_ACTIVITY_BUFFER, &(size_t){1},
                              &(uint8_t){true});
    CUptiResult result = cuptiActivityRegisterTimestampCallback(host_time)
                             ?: cuptiActivityRegisterCallbacks(provide_buffer, read_buffer)
                             ?: cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
                             ?: cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY)
                             ?: cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY2)
                             ?: cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMSET);
    if (result == CUPTI_SUCCESS) {
        owner = getpid();
        atexit(collect_at_exit);
        start_collector();
    }
    return result;
}
