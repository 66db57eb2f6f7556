/* `syncctl debug`: matches calls against the breakpoints, and reads buffers for gdb. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "opencl.h"

enum { MAX_QUEUES = 256, WAIT_SECONDS = 5, SLOWEST_BYTES_PER_SECOND = 1 << 26 };
/* The results of a read besides OpenCL's errors. debug/answers.py has the same numbers. */
enum { READ_DONE, READ_EARLY, READ_TIMED_OUT, READ_NO_ROOM };

/* Where the program has stopped. `rules` has a bit for each breakpoint that matched. */
EXPORTED struct stop_point {
    uint64_t rules, site, number;
    const char *call;
    struct object *kernel;
    const struct launch *launch;
} syncd_stop_point;

static pthread_mutex_t stop_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(handle) being_read;

/* gdb's breakpoints are on this function. */
EXPORTED __attribute__((noinline)) void syncd_stop(void) {
    __asm__ volatile("nop" ::: "memory");
}

/* When to give up on a read of this size. */
static uint64_t deadline_for(size_t bytes) {
    return host_time() + (WAIT_SECONDS + bytes / SLOWEST_BYTES_PER_SECOND) * 1000 * 1000 * 1000;
}

/* gdb resumes every thread for a read, so the program's threads wait here until it is done. */
static void wait_for_read(void) {
    while (being_read)
        pause_briefly();
}

void forget_svm(void *address) {
    if (address == being_read)
        wait_for_read();
    count_reference(address, -1);
}

static void stop(struct stop_point *point) {
    point->site = record_site(NULL);
    pthread_mutex_lock(&stop_lock);
    wait_for_read();
    syncd_stop_point = *point;
    syncd_stop();
    wait_for_read();
    syncd_stop_point.rules = 0;
    pthread_mutex_unlock(&stop_lock);
}

/* Using a buffer uses every sub-buffer or parent that overlaps it. The caller holds the lock. */
static bool overlaps(const struct object *used, unsigned rule, uint64_t id) {
    static struct object watched[MAX_RULES];
    struct object *found = &watched[rule];
    if (id > syncd_inspector.last_id)
        return false;
    if (found->id != id) {
        *found = (struct object){.id = id, .root = id, .size = SIZE_MAX};
        for (struct object *each = syncd_inspector.objects; each; each = each->next)
            if (each->id == id)
                *found = *each;
    }
    return used->id == id ||
           (used->root == found->root && used->offset < found->offset + found->size &&
            found->offset < used->offset + used->size);
}

static uint64_t rules_for_memory(const struct object *used) {
    struct rules *rules = syncd_inspector.rules;
    uint64_t matched = 0;
    for (unsigned index = 0; used && index < rules->count; index++)
        if (rules->each[index].buffer && overlaps(used, index, rules->each[index].buffer))
            matched |= UINT64_C(1) << index;
    return matched;
}

static uint64_t rules_for_launch(const struct object *kernel, uint64_t number) {
    struct rules *rules = syncd_inspector.rules;
    uint64_t matched = 0;
    bool watches_memory = false;
    for (unsigned index = 0; index < rules->count; index++) {
        struct rule *rule = &rules->each[index];
        watches_memory |= rule->buffer != 0;
        if ((!rule->nth || rule->nth == number) && !strcmp(rule->kernel, kernel->definition->name))
            matched |= UINT64_C(1) << index;
    }
    for (cl_uint index = 0; watches_memory && index < kernel->argument_count; index++)
        matched |= rules_for_memory(find_argument(&kernel->arguments[index]));
    return matched;
}

uint64_t breakpoints_on(const void *memory) {
    if (!memory || !is_debugging())
        return 0;
    wait_for_read();
    pthread_mutex_lock(&syncd_inspector.lock);
    uint64_t matched = rules_for_memory(find_memory(memory));
    pthread_mutex_unlock(&syncd_inspector.lock);
    return matched;
}

void stop_before(const char *call, uint64_t breakpoints) {
    if (breakpoints)
        stop(&(struct stop_point){.rules = breakpoints, .call = call});
}

static void count_launch(struct definition *definition, int change) {
    if (definition)
        definition->first_of_name->launches += change;
}

cl_int launch_with_stops(const struct launch *launch, EVENTS) {
    struct stop_point point = {.launch = launch};
    point.call = launch->is_task ? "clEnqueueTask" : "clEnqueueNDRangeKernel";
    wait_for_read();
    pthread_mutex_lock(&syncd_inspector.lock);
    point.kernel = find_object(launch->kernel);
    struct definition *definition =
        point.kernel && point.kernel->kind == OBJECT_KERNEL ? point.kernel->definition : NULL;
    count_launch(definition, +1);
    if (definition) {
        point.number = definition->first_of_name->launches;
        point.rules = rules_for_launch(point.kernel, point.number);
    }
    pthread_mutex_unlock(&syncd_inspector.lock);
    if (point.rules)
        stop(&point);
    cl_int status = enqueue_launch(launch, wait_count, wait_list, event);
    if (status != CL_SUCCESS) {
        pthread_mutex_lock(&syncd_inspector.lock);
        count_launch(definition, -1);
        pthread_mutex_unlock(&syncd_inspector.lock);
    }
    return status;
}

/* Lets the work that is already enqueued finish, so that a read shows what the next kernel sees. */
static bool finish_queues(handle context, handle *device) {
    handle queues[MAX_QUEUES], markers[MAX_QUEUES] = {0};
    size_t count = 0;
    uint64_t deadline = deadline_for(0);
    /* gdb may have interrupted this very thread while it held the lock. */
    while (pthread_mutex_trylock(&syncd_inspector.lock))
        if (pause_briefly(), host_time() > deadline)
            return false;
    for (struct object *each = syncd_inspector.objects; each && count < MAX_QUEUES;
         each = each->next)
        if (each->kind == OBJECT_QUEUE && each->context == context)
            OWN(clRetainCommandQueue)(queues[count++] = each->handle);
    pthread_mutex_unlock(&syncd_inspector.lock);
    for (size_t index = 0; index < count; index++) {
        ASK(clGetCommandQueueInfo, queues[index], CL_QUEUE_DEVICE, *device);
        OWN(clEnqueueMarker)(queues[index], &markers[index]);
        OWN(clFlush)(queues[index]);
    }
    bool is_finished = true;
    for (size_t index = 0; index < count; index++) {
        if (markers[index]) {
            is_finished &= await_event(queues[index], markers[index], deadline) <= CL_COMPLETE;
            OWN(clReleaseEvent)(markers[index]);
        }
        OWN(clReleaseCommandQueue)(queues[index]);
    }
    return is_finished;
}

static void *map_new_file(size_t size) {
    char path[4096];
    snprintf(path, sizeof path, "%s.buffer", syncd_inspector.path);
    unlink(path);
    int file = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    void *mapped = file < 0 || posix_fallocate(file, 0, size)
                       ? MAP_FAILED
                       : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return mapped == MAP_FAILED ? NULL : mapped;
}

static cl_int read_into_file(const struct object *memory, size_t offset, size_t size) {
    handle devices[MAX_QUEUES] = {0};
    ASK(clGetContextInfo, memory->context, CL_CONTEXT_DEVICES, devices);
    bool is_finished = finish_queues(memory->context, devices);
    void *host = map_new_file(size);
    if (!host)
        return READ_NO_ROOM;
    cl_int status;
    struct chain chain = {.queue =
                              OWN(clCreateCommandQueue)(memory->context, *devices, 0, &status)};
    status = status ?: read_back(&chain, memory, offset, size, host);
    status = status ?: await_event(chain.queue, chain.last, deadline_for(size));
    release_chain(&chain);
    /* The driver may still write to the mapping, and releasing the queue could wait for that. */
    if (status > CL_COMPLETE)
        return READ_TIMED_OUT;
    if (chain.queue)
        OWN(clReleaseCommandQueue)(chain.queue);
    munmap(host, size);
    return status ?: is_finished ? READ_DONE : READ_EARLY;
}

/* gdb calls this. The bytes go to a file beside the rules. */
EXPORTED cl_int syncd_read_buffer(const struct object *memory, size_t offset, size_t size) {
    int saved_errno = errno;
    struct object copy = *memory;
    being_read = copy.handle;
    /* Another thread may release it meanwhile. */
    if (copy.kind != OBJECT_SVM)
        OWN(clRetainMemObject)(copy.handle);
    cl_int result = read_into_file(&copy, offset, size);
    being_read = NULL;
    if (copy.kind != OBJECT_SVM)
        OWN(clReleaseMemObject)(copy.handle);
    errno = saved_errno;
    return result;
}
