/* When commands ran, by the device's clock, and how that clock relates to the host's. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "opencl.h"

enum { CLOCK_SAMPLES = 16, BUCKETS = 256, POLL_NS = 200 * 1000, EXIT_WAIT_NS = 250 * 1000 * 1000 };

/* Counts of commands, by the hash of their queue. */
static struct counts {
    _Atomic uint64_t begun, finished, timed;
    _Atomic(handle) last_event;
} queue_counts[BUCKETS];

static size_t bucket_of(handle queue) {
    return hash_bytes(&queue, sizeof queue, 0) % BUCKETS;
}

static uint64_t timestamp_of(handle event, cl_uint moment) {
    uint64_t stamp = 0;
    return ASK(clGetEventProfilingInfo, event, moment, stamp) ? stamp : 0;
}

static void record_execution(handle event, cl_int status, void *slot_and_bucket) {
    event = kernel_event_for(event);
    APPEND(
        KIND_EXECUTION, .status = status, .start = timestamp_of(event, CL_PROFILING_COMMAND_START),
        .end = timestamp_of(event, CL_PROFILING_COMMAND_END), .a = WORD(slot_and_bucket) / BUCKETS,
        .b = timestamp_of(event, CL_PROFILING_COMMAND_QUEUED), .c = host_time());
    queue_counts[WORD(slot_and_bucket) % BUCKETS].timed++;
}

/* The driver keeps an event until its callbacks have run, so no reference is held that the
 * program could count. */
void time_command(handle queue, handle event, uint64_t slot) {
    __auto_type set = OWN(clSetEventCallback);
    size_t bucket = bucket_of(queue);
    if (set && !set(event, CL_COMPLETE, record_execution, (void *)(slot * BUCKETS + bucket))) {
        queue_counts[bucket].begun++;
        queue_counts[bucket].last_event = event;
    }
}

void note_finish(handle queue) {
    struct counts *counts = &queue_counts[bucket_of(queue)];
    counts->finished = counts->begun;
}

void note_wait(handle event) {
    handle queue = NULL;
    if (ASK(clGetEventInfo, event, CL_EVENT_COMMAND_QUEUE, queue) &&
        queue_counts[bucket_of(queue)].last_event == event)
        note_finish(queue);
}

/* A driver may report completions after the wait for them has returned. Work that the program
 * abandoned must not be waited for: it would run on while the driver is being torn down. */
static void await_timings(void) {
    uint64_t deadline = host_time() + EXIT_WAIT_NS;
    for (struct counts *counts = queue_counts; counts < queue_counts + BUCKETS; counts++)
        while (counts->timed < counts->finished && host_time() < deadline && is_recording())
            nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
}

static void forget_parent_commands(void) {
    memset(queue_counts, 0, sizeof queue_counts);
}

void await_timings_at_exit(void) {
    pthread_atfork(NULL, NULL, forget_parent_commands);
    atexit(await_timings);
}

bool has_timestamps(handle queue) {
    handle marker = NULL;
    if (OWN(clEnqueueMarker)(queue, &marker) != CL_SUCCESS)
        return false;
    OWN(clFinish)(queue);
    bool found = timestamp_of(marker, CL_PROFILING_COMMAND_QUEUED);
    OWN(clReleaseEvent)(marker);
    return found;
}

/* The program's commands relate the two clocks too, but blocking ones only loosely. */
void sample_clock(handle queue, handle device) {
    if (!first_time(hash_bytes(&device, sizeof device, KIND_BRACKET)))
        return;
    for (int sample = 0; sample < CLOCK_SAMPLES; sample++) {
        handle marker = NULL;
        uint64_t before = host_time();
        if (OWN(clEnqueueMarker)(queue, &marker) != CL_SUCCESS)
            return;
        uint64_t after = host_time();
        OWN(clFinish)(queue);
        APPEND(KIND_BRACKET, .start = before, .end = after, .a = WORD(queue),
               .b = timestamp_of(marker, CL_PROFILING_COMMAND_QUEUED), .c = host_time());
        OWN(clReleaseEvent)(marker);
    }
}
