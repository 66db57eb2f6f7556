/* Enables profiling on every queue, and hides that from the program. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "opencl.h"

enum { MAX_PROPERTY_WORDS = 32, BUCKETS = 256, MAX_DEVICES = 16 };

/* What the program asked for. */
struct request {
    bool hides_profiling;
    bool has_list;
    size_t words;
    cl_bitfield list[MAX_PROPERTY_WORDS];
};

/* Kept after a queue's release, since its events outlive it; a reused handle reuses the entry. */
struct entry {
    struct entry *next;
    handle queue;
    struct request request;
};

static struct entry *buckets[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct entry **link_to(handle queue) {
    struct entry **link = &buckets[hash_bytes(&queue, sizeof queue, 0) % BUCKETS];
    while (*link && (*link)->queue != queue)
        link = &(*link)->next;
    return link;
}

static void remember(handle queue, const struct request *request) {
    pthread_mutex_lock(&lock);
    struct entry **link = link_to(queue);
    if (*link || (*link = calloc(1, sizeof **link))) {
        (*link)->queue = queue;
        (*link)->request = *request;
    }
    pthread_mutex_unlock(&lock);
}

static struct request request_for(handle queue) {
    pthread_mutex_lock(&lock);
    struct entry *entry = *link_to(queue);
    struct request request = entry ? entry->request : (struct request){0};
    pthread_mutex_unlock(&lock);
    return request;
}

/* Some drivers profile every queue, and hiding their timestamps would change the program's
 * behaviour. The test runs before a device's first queue, when no other work can delay it. */
static bool always_profiles(handle context, handle device) {
    static _Atomic(handle) always_profiling[MAX_DEVICES];
    static _Atomic unsigned count;
    if (first_time(hash_bytes(&device, sizeof device, KIND_QUEUE))) {
        handle trial = OWN(clCreateCommandQueue)(context, device, 0, NULL);
        if (trial && has_timestamps(trial))
            always_profiling[count++ % COUNT_OF(always_profiling)] = device;
        if (trial)
            OWN(clReleaseCommandQueue)(trial);
    }
    for (size_t index = 0; index < COUNT_OF(always_profiling); index++)
        if (always_profiling[index] == device)
            return true;
    return false;
}

static bool should_force_profiling(handle context, handle device, cl_bitfield properties) {
    return is_recording() && !(properties & (CL_QUEUE_PROFILING_ENABLE | CL_QUEUE_ON_DEVICE)) &&
           !always_profiles(context, device);
}

static handle record_queue(handle queue, handle context, handle device, cl_bitfield properties,
                           const struct request *request) {
    if (!queue)
        return NULL;
    remember(queue, request);
    track_object((struct object){.kind = OBJECT_QUEUE, .handle = queue, .context = context}, NULL);
    if (!is_recording() || properties & CL_QUEUE_ON_DEVICE)
        return queue;
    describe_device(device);
    APPEND(KIND_QUEUE, .a = WORD(queue), .b = WORD(device),
           .flags = properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE ? FLAG_OUT_OF_ORDER : 0);
    sample_clock(queue, device);
    return queue;
}

WRAPPER(handle, clCreateCommandQueue, handle context, handle device, cl_bitfield properties,
        cl_int *status_out) {
    cl_int own_status = CL_SUCCESS, *status = status_out ?: &own_status;
    struct record *call = BEGIN(clCreateCommandQueue, KIND_CALL);
    handle queue = NULL;
    if (should_force_profiling(context, device, properties))
        queue = NEXT(clCreateCommandQueue)(context, device, properties | CL_QUEUE_PROFILING_ENABLE,
                                           status);
    struct request request = {.hides_profiling = queue != NULL};
    if (!queue)
        queue = NEXT(clCreateCommandQueue)(context, device, properties, status);
    end_call(call, *status);
    return record_queue(queue, context, device, properties, &request);
}

/* Copies the list, and returns the place of its flags, which are added if it has none.
 * NULL if the list is too long. */
static cl_bitfield *copy_with_flags(const cl_bitfield *list, struct request *request,
                                    cl_bitfield *copy) {
    cl_bitfield *flags = NULL;
    size_t words = 0;
    for (; list && list[words]; words += 2) {
        if (words + 5 > MAX_PROPERTY_WORDS)
            return NULL;
        request->list[words] = copy[words] = list[words];
        request->list[words + 1] = copy[words + 1] = list[words + 1];
        if (list[words] == CL_QUEUE_PROPERTIES)
            flags = &copy[words + 1];
    }
    request->words = list ? words + 1 : 0;
    if (!flags)
        copy[words] = CL_QUEUE_PROPERTIES;
    return flags ?: &copy[words + 1];
}

/* Some drivers give an empty list back as its terminator, and others as nothing. */
static size_t words_reported_for_empty_list(handle context, handle device,
                                            const cl_bitfield *list) {
    size_t size = 0;
    handle trial = OWN(clCreateCommandQueueWithProperties)(context, device, list, NULL);
    if (trial) {
        OWN(clGetCommandQueueInfo)(trial, CL_QUEUE_PROPERTIES_ARRAY, 0, NULL, &size);
        OWN(clReleaseCommandQueue)(trial);
    }
    return size ? 1 : 0;
}

WRAPPER(handle, clCreateCommandQueueWithProperties, handle context, handle device,
        const cl_bitfield *list, cl_int *status_out) {
    cl_int own_status = CL_SUCCESS, *status = status_out ?: &own_status;
    struct record *call = BEGIN(clCreateCommandQueueWithProperties, KIND_CALL);
    struct request request = {.has_list = true};
    cl_bitfield copy[MAX_PROPERTY_WORDS] = {0}, *flags = copy_with_flags(list, &request, copy);
    handle queue = NULL;
    if (flags && should_force_profiling(context, device, *flags)) {
        if (list && !list[0])
            request.words = words_reported_for_empty_list(context, device, list);
        *flags |= CL_QUEUE_PROFILING_ENABLE;
        queue = NEXT(clCreateCommandQueueWithProperties)(context, device, copy, status);
    }
    request.hides_profiling = queue != NULL;
    if (!queue)
        queue = NEXT(clCreateCommandQueueWithProperties)(context, device, list, status);
    end_call(call, *status);
    return record_queue(queue, context, device, flags ? *flags : 0, &request);
}

static cl_int query_queue(handle queue, ANSWER) {
    __auto_type next = OWN(clGetCommandQueueInfo);
    if (query != CL_QUEUE_PROPERTIES && query != CL_QUEUE_PROPERTIES_ARRAY)
        return next(queue, query, room, value, size_out);
    struct request request = request_for(queue);
    size_t size;
    if (query == CL_QUEUE_PROPERTIES_ARRAY && request.hides_profiling && request.has_list)
        return next(queue, query, 0, NULL, &size)
                   ?: answer_query(request.list, request.words * sizeof *request.list, room, value,
                                   size_out);
    cl_int status = next(queue, query, room, value, size_out);
    if (status == CL_SUCCESS && value && query == CL_QUEUE_PROPERTIES && request.hides_profiling)
        *(cl_bitfield *)value &= ~(cl_bitfield)CL_QUEUE_PROFILING_ENABLE;
    return status;
}

WRAPPER(cl_int, clGetCommandQueueInfo, handle queue, ANSWER) {
    struct record *call = BEGIN(clGetCommandQueueInfo, KIND_CALL, .flags = FLAG_QUERY, .a = query);
    return end_call(call, query_queue(queue, query, room, value, size_out));
}

WRAPPER(cl_int, clSetCommandQueueProperty, handle queue, cl_bitfield properties, cl_uint enable,
        cl_bitfield *before) {
    struct record *call = BEGIN(clSetCommandQueueProperty, KIND_CALL);
    cl_int status = NEXT(clSetCommandQueueProperty)(queue, properties, enable, before);
    struct request request = request_for(queue);
    if (status == CL_SUCCESS && request.hides_profiling) {
        if (before)
            *before &= ~(cl_bitfield)CL_QUEUE_PROFILING_ENABLE;
        request.hides_profiling = !(properties & CL_QUEUE_PROFILING_ENABLE);
        remember(queue, &request);
    }
    return end_call(call, status);
}

WRAPPER(cl_int, clGetEventProfilingInfo, handle event, ANSWER) {
    struct record *call = BEGIN(clGetEventProfilingInfo, KIND_CALL);
    handle queue = NULL;
    if (ASK(clGetEventInfo, event, CL_EVENT_COMMAND_QUEUE, queue) &&
        request_for(queue).hides_profiling)
        return end_call(call, CL_PROFILING_INFO_NOT_AVAILABLE);
    event = kernel_event_for(event);
    return end_call(call, NEXT(clGetEventProfilingInfo)(event, query, room, value, size_out));
}
