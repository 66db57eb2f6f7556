/* `trace --dump`: reads a launch's buffers into a mapped file, before and after the kernel runs. */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "opencl_inspect.h"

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
    DRIVER_AS(handle_function, clRetainEvent)(given);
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

/* Returns why there is no room, or NULL. `end` is the size of file that the copies need. */
static const char *allocate(struct copy *copies, size_t count, uint64_t *end) {
    struct rules *rules = syncd_inspector.rules;
    uint64_t size = 0;
    for (size_t index = 0; index < count; index++)
        size += FLAG_BYTES + 2 * padded(copies[index].size);
    if (rules->dumped_launches++ >= MAX_LAUNCHES)
        return "launches";
    uint64_t start = atomic_fetch_add(&rules->used, size);
    if ((*end = start + size) > rules->capacity)
        return "size";
    int saved_errno = errno, file = open(syncd_inspector.path, O_RDWR | O_CLOEXEC);
    bool has_room = file >= 0 && (!size || !posix_fallocate(file, start, size));
    close(file);
    errno = saved_errno;
    for (size_t index = 0; index < count; index++) {
        copies[index].place = (char *)rules + start;
        start += FLAG_BYTES + 2 * padded(copies[index].size);
    }
    return has_room ? NULL : "disk";
}

/* A second read sets the side's flag, so that it is right even if the kernel crashes the process.
 */
static void read_side(struct chain *chain, struct copy *copies, size_t count, int side) {
    if (!count)
        return;
    struct object flag = {.kind = OBJECT_BUFFER};
    cl_int status;
    flag.handle = DRIVER_AS(create_buffer, clCreateBuffer)(
        copies->memory.context, CL_MEM_COPY_HOST_PTR, 1, &(char){1}, &status);
    for (struct copy *copy = copies; copy < copies + count; copy++) {
        char *data = copy->place + FLAG_BYTES + side * padded(copy->size);
        copy->record->status = copy->record->status ?: status ?: read_back(chain, &copy->memory, copy->offset, copy->size, data) ?: read_back(chain, &flag, 0, 1, copy->place + side);
    }
    if (flag.handle)
        DRIVER_AS(handle_function, clReleaseMemObject)(flag.handle);
}

static cl_int launch_between_reads(const struct launch *launch, struct copy *copies, size_t count,
                                   EVENTS) {
    struct chain chain = {launch->queue, wait_count, wait_list, NULL};
    handle of_kernel = NULL;
    read_side(&chain, copies, count, SIDE_BEFORE);
    cl_int status = enqueue_launch(launch, IN_CHAIN(&chain, of_kernel));
    release_chain(&chain);
    if (status != CL_SUCCESS)
        return status;
    chain = (struct chain){launch->queue, 1, &of_kernel, NULL};
    read_side(&chain, copies, count, SIDE_AFTER);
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
    size_t count = 0;
    pthread_mutex_lock(&syncd_inspector.lock);
    struct object *kernel = find_object(launch->kernel);
    const char *name = kernel && kernel->kind == OBJECT_KERNEL ? kernel->definition->name : NULL;
    struct rule *counter = name ? find_rule(name, true, 0) : NULL;
    uint64_t number = counter ? ++counter->launches : 0, end = 0;
    bool is_wanted = counter && find_rule(name, false, number) && is_recording();
    struct copy *copies = is_wanted ? list_copies(kernel, &count) : NULL;
    pthread_mutex_unlock(&syncd_inspector.lock);

    const char *limit = copies ? allocate(copies, count, &end) : NULL;
    if (limit && first_time(hash_bytes(limit, strlen(limit), WORD(name))))
        APPEND_TEXT(KIND_DUMP, limit, .b = end, .d = number);
    for (size_t index = 0; !limit && index < count; index++)
        copies[index].record = APPEND(KIND_DUMP, .a = copies[index].position,
                                      .b = copies[index].place - (char *)syncd_inspector.rules,
                                      .c = copies[index].size, .d = number);
    cl_int status = copies && !limit
                        ? launch_between_reads(launch, copies, count, wait_count, wait_list, event)
                        : enqueue_launch(launch, wait_count, wait_list, event);
    /* A refused launch gives its number back, unless another thread has taken the next. */
    if (status != CL_SUCCESS && counter)
        atomic_compare_exchange_strong(&counter->launches, &number, number - 1);
    free(copies);
    return status;
}
