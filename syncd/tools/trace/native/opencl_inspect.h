/* The inspector, which the wrappers keep informed for `trace --dump` and `debug`. In an ordinary
 * trace it has no rules, and its functions return at once.
 * debug/gdb_commands.py reads these structures by their field names. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "opencl_abi.h"

enum { MAX_RULES = 64, MAX_ARGUMENT_BYTES = 128 };

/* Matches the launches of a kernel or, if `buffer` is set, the uses of a buffer. */
struct rule {
    char kernel[232];
    uint64_t nth; /* 0 for every launch */
    uint64_t buffer;
    _Atomic uint64_t launches; /* counted across processes, for dumps */
};

/* The start of the file that SYNCD_TRACE_RULES names, from recording.py. Dumps follow it. */
struct rules {
    uint32_t is_debugging;
    uint32_t count;
    uint64_t capacity; /* of the whole file */
    _Atomic uint64_t used;
    _Atomic uint64_t dumped_launches;
    struct rule each[MAX_RULES];
};

/* What the kernels that were created on one line from one source share. It is never freed. */
struct definition {
    struct definition *next;
    uint64_t hash, site;
    const char *name, *declarations, *source;
    struct definition *first_of_name; /* counts the launches of all with this name */
    uint64_t launches;
};

enum object_kind { OBJECT_QUEUE, OBJECT_KERNEL, OBJECT_BUFFER, OBJECT_IMAGE, OBJECT_SVM };

struct argument {
    bool is_set, has_value;
    size_t size;
    unsigned char value[MAX_ARGUMENT_BYTES];
    handle memory; /* with `id`, which detects a handle that has been reused */
    uint64_t id;
    size_t offset;
};

/* A queue, kernel or memory object that the program holds a reference to. */
struct object {
    struct object *next, *previous, *next_in_bucket;
    enum object_kind kind;
    handle handle, context;
    int64_t references;
    /* Of a kernel. Of memory, the last kernel that it was passed to, at `position`. */
    struct definition *definition;
    cl_uint argument_count, position;
    struct argument *arguments;
    /* Memory is numbered from 1. `root` is its own id, or its parent's. */
    uint64_t id, root, site;
    size_t offset, size;
    cl_bitfield flags;
};

struct launch {
    handle queue, kernel;
    cl_uint dimensions;
    const size_t *offset, *global, *local;
    bool is_task;
};

extern struct inspector {
    pthread_mutex_t lock;
    struct object *objects; /* the newest first */
    struct definition *definitions;
    uint64_t last_id;
    struct rules *rules;
    const char *path;
} syncd_inspector;

static inline bool is_debugging(void) {
    return syncd_inspector.rules && syncd_inspector.rules->is_debugging;
}

/* opencl_objects.c. The caller of a find_ function holds the lock. */
void start_inspector(void);
struct object *find_object(handle object);
struct object *find_memory(const void *handle_or_address);
struct object *find_argument(const struct argument *argument);
void track_object(struct object fields, handle parent);
void track_kernel(struct object fields, const char *declarations, handle program, handle original);
void count_reference(handle object, int change);
void set_argument(handle kernel, cl_uint index, size_t size, const void *value, bool is_svm);

/* opencl_readback.c */
/* A sequence of commands, of which each waits for the one before. */
struct chain {
    handle queue;
    cl_uint wait_count;
    const handle *wait_list;
    handle last; /* the event of the latest command, which the chain owns */
};
#define IN_CHAIN(chain, event) (chain)->wait_count, (chain)->wait_list, &(event)
cl_int extend_chain(struct chain *chain, cl_int status, const handle *event);
void release_chain(struct chain *chain);
/* Enqueues a copy to `host`. It never waits. */
cl_int read_back(struct chain *chain, const struct object *memory, size_t offset, size_t size,
                 void *host);
/* Polls, because a wait could last for ever. Positive if the command is still not complete. */
cl_int await_event(handle queue, handle event, uint64_t deadline);
void pause_briefly(void);

/* opencl_kernels.c */
cl_int enqueue_launch(const struct launch *launch, EVENTS);

/* opencl_dump.c */
cl_int launch_with_dumps(const struct launch *launch, EVENTS);
/* The kernel's own event, if the program was given this one in its place. Such a substitute gives
 * the kernel's type and times, but its own state. */
handle kernel_event_for(handle event);

/* opencl_debug.c */
cl_int launch_with_stops(const struct launch *launch, EVENTS);
/* Shared virtual memory cannot be retained, so freeing it waits until gdb has read it. */
void forget_svm(void *address);
/* A bit for each rule that watches this memory. It first waits for any read of gdb's to end. */
uint64_t breakpoints_on(const void *memory);
void stop_before(const char *call, uint64_t breakpoints);
