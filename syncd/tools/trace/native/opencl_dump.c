/* `trace --dump`: reads a launch's buffers into a mapped file, before and after the kernel runs. */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "opencl.h"

/* dumps.py has the same numbers. */
enum { MAX_LAUNCHES = 1000, FLAG_BYTES = 64 };
enum { SIDE_BEFORE, SIDE_AFTER };

/* In the file, a copy is two flags that say which sides have arrived, and then the two sides. */
struct copy {
    struct object memory;
    size_t offset, size;
    char *place;
    cl_uint position;
    struct record *record;
};

/* The copies of one launch's buffers, and their part of the file. */
struct dump {
    struct copy *copies;
    size_t count;
    uint64_t number, start, end;
};

/* The program gets the event of our last read in place of the kernel's, so that its next commands
 * cannot change a buffer before we have read it. Neither event is ever released. */
static struct {
    _Atomic(handle) given;
    handle of_kernel;
} substitutes[MAX_LAUNCHES];
static _Atomic unsigned substitute_count;

handle kernel_event_for(handle event) {
    for (unsigned index = 0, count = substitute_count; index < count; index++)
        if (substitutes[index].given == event)
            return substitutes[index].of_kernel;
    return event;
}

static void substitute_event(handle given, handle of_kernel) {
    unsigned index = substitute_count++;
    OWN(clRetainEvent)(given);
    substitutes[index].of_kernel = of_kernel;
    substitutes[index].given = given;
}

/* The first rule with a kernel's name counts its launches. */
static struct rule *find_rule(const char *name, bool for_any_launch, uint64_t number) {
    struct rules *rules = syncd_inspector.rules;
    for (struct rule *rule = rules->each; rule < rules->each + rules->count; rule++)
        if (!strcmp(rule->kernel, name) && (for_any_launch || !rule->nth || rule->nth == number))
            return rule;
    return NULL;
}

static size_t padded(size_t size) {
    return (size + FLAG_BYTES - 1) / FLAG_BYTES * FLAG_BYTES;
}

/* Returns why there is no room, or NULL. */
static const char *allocate(struct dump *dump) {
    struct rules *rules = syncd_inspector.rules;
    uint64_t size = 0;
    for (size_t index = 0; index < dump->count; index++)
        size += FLAG_BYTES + 2 * padded(dump->copies[index].size);
    if (rules->dumped_launches++ >= MAX_LAUNCHES)
        return "launches";
    uint64_t start = dump->start = atomic_fetch_add(&rules->used, size);
    if ((dump->end = start + size) > rules->capacity)
        return "size";
    int saved_errno = errno, file = open(syncd_inspector.path, O_RDWR | O_CLOEXEC);
    bool has_room = file >= 0 && (!size || !posix_fallocate(file, start, size));
    close(file);
    errno = saved_errno;
    for (struct copy *copy = dump->copies; copy < dump->copies + dump->count; copy++) {
        copy->place = (char *)rules + start;
        start += FLAG_BYTES + 2 * padded(copy->size);
    }
    return has_room ? NULL : "disk";
}

/* For a refused launch. The space comes back only if no other thread has taken more since. */
static void deallocate(struct dump *dump) {
    syncd_inspector.rules->dumped_launches--;
    atomic_compare_exchange_strong(&syncd_inspector.rules->used, &dump->end, dump->start);
}

/* A buffer that holds a 1. */
static struct object create_flag(handle context, cl_int *status) {
    handle buffer = OWN(clCreateBuffer)(context, CL_MEM_COPY_HOST_PTR, 1, &(char){1}, status);
    return (struct object){.kind = OBJECT_BUFFER, .handle = buffer};
}

/* A second read sets the side's flag, which is then right even if the kernel crashes. */
static void read_side(struct chain *chain, const struct dump *dump, int side) {
    if (!dump->count)
        return;
    cl_int flag_status;
    struct object flag = create_flag(dump->copies->memory.context, &flag_status);
    for (struct copy *copy = dump->copies; copy < dump->copies + dump->count; copy++) {
        char *data = copy->place + FLAG_BYTES + side * padded(copy->size);
        cl_int status = copy->record->status ?: flag_status;
        status = status ?: read_back(chain, &copy->memory, copy->offset, copy->size, data);
        copy->record->status = status ?: read_back(chain, &flag, 0, 1, copy->place + side);
    }
    if (flag.handle)
        OWN(clReleaseMemObject)(flag.handle);
}

/* After a refusal the program may free its memory at once, so our reads must have ended. */
static cl_int read_and_launch(const struct launch *launch, struct dump *dump, EVENTS) {
    struct chain chain = {launch->queue, wait_count, wait_list, NULL};
    read_side(&chain, dump, SIDE_BEFORE);
    cl_int status = enqueue_launch(launch, IN_CHAIN(&chain, *event));
    if (status != CL_SUCCESS && chain.last)
        await_event(chain.queue, chain.last, UINT64_MAX);
    release_chain(&chain);
    return status;
}

/* Returns the event of a command that runs when the queue lets its next command run. A marker
 * would wait for more than that on an out-of-order queue. */
static handle await_turn(handle queue, handle context, cl_int *status) {
    static char ignored;
    struct chain chain = {.queue = queue};
    struct object flag = create_flag(context, status);
    if (flag.handle) {
        *status = read_back(&chain, &flag, 0, 1, &ignored);
        OWN(clReleaseMemObject)(flag.handle);
    }
    return chain.last;
}

/* Oclgrind, which claims every type of device, runs a queue's work within a flush. */
static bool blocks_in_flush(handle device) {
    cl_bitfield type = 0;
    ASK(clGetDeviceInfo, device, CL_DEVICE_TYPE, type);
    return type & CL_DEVICE_TYPE_CPU && type & CL_DEVICE_TYPE_GPU;
}

/* Reads that follow a user event cannot be waited for. So they go on a queue of our own, behind a
 * user event of our own, which starts them if the launch is accepted and cancels them if not.
 * Releasing that queue can wait for its work, so an accepted launch leaks it. */
static cl_int read_if_launched(const struct launch *launch, struct dump *dump, EVENTS) {
    handle context = dump->copies->memory.context, device = NULL;
    handle *awaited = calloc(wait_count + (size_t)2, sizeof *awaited);
    ASK(clGetCommandQueueInfo, launch->queue, CL_QUEUE_DEVICE, device);
    cl_int problem = awaited ? CL_SUCCESS : CL_OUT_OF_HOST_MEMORY;
    handle turn = problem ? NULL : await_turn(launch->queue, context, &problem);
    handle gate = problem ? NULL : OWN(clCreateUserEvent)(context, &problem);
    handle queue = problem ? NULL : OWN(clCreateCommandQueue)(context, device, 0, &problem);
    struct chain chain = {queue, wait_count + 2, awaited, NULL};
    if (problem) {
        for (size_t index = 0; index < dump->count; index++)
            dump->copies[index].record->status = problem;
    } else {
        awaited[0] = gate;
        awaited[1] = turn;
        for (cl_uint index = 0; index < wait_count; index++)
            awaited[2 + index] = wait_list[index];
        read_side(&chain, dump, SIDE_BEFORE);
    }
    /* The kernel keeps its own events, since not every driver passes a cancellation on. */
    if (chain.last)
        awaited[1] = chain.last;
    cl_int status = chain.last ? enqueue_launch(launch, wait_count + 1, awaited + 1, event)
                               : enqueue_launch(launch, wait_count, wait_list, event);
    /* Any error cancels the reads, and the launch's is at hand. */
    if (gate)
        OWN(clSetUserEventStatus)(gate, status);
    if (queue && status != CL_SUCCESS)
        OWN(clReleaseCommandQueue)(queue);
    else if (queue && !blocks_in_flush(device))
        OWN(clFlush)(queue);
    free(awaited);
    return status;
}

static cl_int launch_between_reads(const struct launch *launch, struct dump *dump, EVENTS) {
    handle of_kernel = NULL;
    for (struct copy *copy = dump->copies; copy < dump->copies + dump->count; copy++) {
        memset(copy->place, 0, FLAG_BYTES); /* A refused launch may have had this place. */
        copy->record =
            APPEND(KIND_DUMP, .a = copy->position, .b = copy->place - (char *)syncd_inspector.rules,
                   .c = copy->size, .d = dump->number);
    }
    cl_int status = (has_user_events && dump->count ? read_if_launched : read_and_launch)(
        launch, dump, wait_count, wait_list, &of_kernel);
    if (status != CL_SUCCESS)
        return status;
    struct chain chain = {launch->queue, 1, &of_kernel, NULL};
    read_side(&chain, dump, SIDE_AFTER);
    if (!event) {
        release_chain(&chain);
        release_own_event(of_kernel);
    } else if ((*event = chain.last ?: of_kernel) != of_kernel) {
        substitute_event(*event, of_kernel);
    }
    return status;
}

/* The caller holds the lock, and frees the result. Images are left out. */
static struct copy *list_copies(const struct object *kernel, size_t *count) {
    struct copy *copies = calloc(kernel->argument_count + 1, sizeof *copies);
    for (cl_uint index = 0; copies && index < kernel->argument_count; index++) {
        struct object *memory = find_argument(&kernel->arguments[index]);
        size_t offset = kernel->arguments[index].offset;
        if (memory && memory->kind != OBJECT_IMAGE)
            copies[(*count)++] =
                (struct copy){*memory, offset, memory->size - offset, .position = index};
    }
    return copies;
}

cl_int launch_with_dumps(const struct launch *launch, EVENTS) {
    pthread_mutex_lock(&syncd_inspector.lock);
    struct object *kernel = find_object(launch->kernel);
    const char *name = kernel && kernel->kind == OBJECT_KERNEL ? kernel->definition->name : NULL;
    struct rule *counter = name ? find_rule(name, true, 0) : NULL;
    struct dump dump = {.number = counter ? ++counter->launches : 0};
    bool is_valid_list = !wait_count == !wait_list;
    if (counter && find_rule(name, false, dump.number) && is_valid_list && is_recording())
        dump.copies = list_copies(kernel, &dump.count);
    pthread_mutex_unlock(&syncd_inspector.lock);

    const char *limit = dump.copies ? allocate(&dump) : NULL;
    cl_int status = dump.copies && !limit
                        ? launch_between_reads(launch, &dump, wait_count, wait_list, event)
                        : enqueue_launch(launch, wait_count, wait_list, event);
    if (status == CL_SUCCESS && limit && first_time(hash_bytes(limit, strlen(limit), WORD(name))))
        APPEND_TEXT(KIND_DUMP, limit, .b = dump.end, .d = dump.number);
    if (status != CL_SUCCESS && dump.copies)
        deallocate(&dump);
    /* A refused launch gives its number back, unless another thread has taken the next. */
    if (status != CL_SUCCESS && counter)
        atomic_compare_exchange_strong(&counter->launches, &dump.number, dump.number - 1);
    free(dump.copies);
    return status;
}
