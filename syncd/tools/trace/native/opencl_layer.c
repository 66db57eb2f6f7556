/* The layer's entry points, and the wrappers that are generated from opencl_calls.h. */
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "opencl.h"

void *wrappers[SLOT_COUNT], *next_layer[SLOT_COUNT];

#define PLAIN(slot, name, count)                                                                   \
    WRAPPER(cl_int, name, EACH_##count(void *)) {                                                  \
        struct record *call = BEGIN(name, KIND_CALL);                                              \
        return end_call(call, NEXT(name)(EACH_##count()));                                         \
    }

/* CL_INVALID_VALUE means an unknown query, which is how programs probe a driver, or too little
 * room, which is a mistake. Asking for the size alone tells them apart. */
#define OBJECTS_5 EACH_1
#define OBJECTS_6 EACH_2
#define QUERY(slot, name, count)                                                                   \
    WRAPPER(cl_int, name, OBJECTS_##count(void *), ANSWER) {                                       \
        struct record *call = BEGIN(name, KIND_CALL, .flags = FLAG_QUERY, .a = query);             \
        if (query == CL_EVENT_COMMAND_TYPE)                                                        \
            a1 = kernel_event_for(a1);                                                             \
        cl_int status = NEXT(name)(OBJECTS_##count(), query, room, value, size_out);               \
        if (status == CL_KERNEL_ARG_INFO_NOT_AVAILABLE ||                                          \
            (status == CL_INVALID_VALUE &&                                                         \
             NEXT(name)(OBJECTS_##count(), query, 0, NULL, &(size_t){0})))                         \
            call->flags |= FLAG_PROBE;                                                             \
        return end_call(call, status);                                                             \
    }

/* The last argument says where the status goes. The object is described after the call has
 * returned: only then is it certain that the handle's earlier owner has been released. */
#define CREATING(slot, name, count, describe, ...)                                                 \
    WRAPPER(handle, name, EACH_##count(void *)) {                                                  \
        cl_int own_status = CL_SUCCESS, *status = a##count = a##count ?: &own_status;              \
        struct record *call = BEGIN(name, KIND_CALL);                                              \
        handle created = NEXT(name)(EACH_##count());                                               \
        end_call(call, *status);                                                                   \
        if (created)                                                                               \
            describe(created, CALLER, ##__VA_ARGS__);                                              \
        return created;                                                                            \
    }

/* The inspector's table changes first, since another thread may be given the handle as soon as it
 * is free. */
#define COUNTING(slot, name, kind)                                                                 \
    WRAPPER(cl_int, name, handle object) {                                                         \
        struct record *call = BEGIN(name, kind, .a = WORD(object));                                \
        count_reference(object, kind == KIND_RETAIN ? +1 : -1);                                    \
        return end_call(call, NEXT(name)(object));                                                 \
    }

#define COMMAND(slot, name, count, memory)                                                         \
    WRAPPER(cl_int, name, EACH_##count(void *), EVENTS) {                                          \
        handle queue = a1;                                                                         \
        struct command command = BEGIN_COMMAND(name, KIND_COMMAND);                                \
        command.breakpoints = breakpoints_on(memory);                                              \
        return ENQUEUE(name, EACH_##count());                                                      \
    }

#define CUSTOM(slot, name)
#define describe_nothing(created, caller) (void)0
#include "opencl_calls.h"

/* Work that is enqueued through such a function never passes the loader. */
static void *note_extension(void *function, const char *name) {
    if (function && (strstr(name, "clEnqueue") || strstr(name, "clSetKernelArg")))
        APPEND_TEXT(KIND_UNTRACED,
                    "the program fetched extension functions, whose work is not traced");
    return function;
}

WRAPPER(void *, clGetExtensionFunctionAddress, const char *name) {
    return note_extension(NEXT(clGetExtensionFunctionAddress)(name), name);
}

WRAPPER(void *, clGetExtensionFunctionAddressForPlatform, handle platform, const char *name) {
    return note_extension(NEXT(clGetExtensionFunctionAddressForPlatform)(platform, name), name);
}

cl_int answer_query(const void *answer, size_t size, size_t room, void *value, size_t *size_out) {
    if (value && room < size)
        return CL_INVALID_VALUE;
    if (value)
        memcpy(value, answer, size);
    if (size_out)
        *size_out = size;
    return CL_SUCCESS;
}

EXPORTED cl_int clGetLayerInfo(ANSWER) {
    static const cl_uint version = CL_LAYER_API_VERSION_100;
    static const char name[] = "syncctl trace";
    if (query == CL_LAYER_API_VERSION)
        return answer_query(&version, sizeof version, room, value, size_out);
    if (query == CL_LAYER_NAME)
        return answer_query(name, sizeof name, room, value, size_out);
    return CL_INVALID_VALUE;
}

/* Calls from a second loader pass through the first, even if the program unloads that. */
static void keep_loaded(void *function) {
    Dl_info library;
    if (dladdr(function, &library))
        dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

/* A loader fills the empty slots of a layer's table from the next layer's. */
static void *first_table[SLOT_COUNT], *later_table[SLOT_COUNT];

static void start_layer(void *const *next, cl_uint entries) {
    memcpy(next_layer, next, entries * sizeof *next);
    if (!start_recording(0))
        return;
    keep_loaded(next[SLOT_clGetPlatformIDs]);
    start_inspector();
    if (is_debugging())
        record_only_sites();
    for (cl_uint slot = 0; slot < entries; slot++)
        first_table[slot] = later_table[slot] = next[slot] ? wrappers[slot] : NULL;
    /* Each loader has its own list of drivers. */
    later_table[SLOT_clGetPlatformIDs] = NULL;
    await_timings_at_exit();
}

EXPORTED cl_int clInitLayer(cl_uint entries, void *const *next, cl_uint *entries_out,
                            void *const **table_out) {
    static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
    static bool started;
    if (!entries || !next || !entries_out || !table_out)
        return CL_INVALID_VALUE;
    *entries_out = entries < SLOT_COUNT ? entries : SLOT_COUNT;
    pthread_mutex_lock(&starting);
    *table_out = started ? later_table : first_table;
    if (!started)
        start_layer(next, *entries_out);
    started = true;
    pthread_mutex_unlock(&starting);
    return CL_SUCCESS;
}

/* Newer loaders silently drop a layer that lacks this. */
EXPORTED cl_int clInitLayerWithProperties(cl_uint entries, void *const *next, cl_uint *entries_out,
                                          void *const **table_out, const void *properties) {
    (void)properties;
    return clInitLayer(entries, next, entries_out, table_out);
}
