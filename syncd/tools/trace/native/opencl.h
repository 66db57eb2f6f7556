/* What the files of the OpenCL layer share. */
#pragma once

#include "calls.h"
#include "opencl_inspect.h"
#include "sites.h"

extern void *wrappers[SLOT_COUNT], *next_layer[SLOT_COUNT];

/* A wrapper has the signature of the call that it wraps, and passes that call on with NEXT. It
 * enters itself in the table when the layer is loaded. */
#define WRAPPER(result, name, ...)                                                                 \
    static result wrap_##name(__VA_ARGS__);                                                        \
    __attribute__((constructor)) static void enter_##name(void) {                                  \
        wrappers[SLOT_##name] = wrap_##name;                                                       \
    }                                                                                              \
    static result wrap_##name(__VA_ARGS__)
#define NEXT(name) ((__typeof__(&wrap_##name))next_layer[SLOT_##name])
/* The debugger always gets the whole stack. */
#define CALLER (is_debugging() ? NULL : __builtin_return_address(0))
#define BEGIN(name, kind, ...)                                                                     \
    (describe_drivers_once(),                                                                      \
     begin_call(kind, #name, &(struct record){.call = SLOT_##name, __VA_ARGS__}))

/* Every argument of every OpenCL call is an integer or a pointer, and on a 64-bit machine each
 * takes one register or one stack word. */
#define EACH_1(type) type a1
#define EACH_2(type) EACH_1(type), type a2
#define EACH_3(type) EACH_2(type), type a3
#define EACH_4(type) EACH_3(type), type a4
#define EACH_5(type) EACH_4(type), type a5
#define EACH_6(type) EACH_5(type), type a6
#define EACH_7(type) EACH_6(type), type a7
#define EACH_8(type) EACH_7(type), type a8
#define EACH_9(type) EACH_8(type), type a9
#define EACH_10(type) EACH_9(type), type a10

/* The layer's own calls and queries, which are not recorded. */
#define OWN(name) ((__typeof__(&name))next_layer[SLOT_##name])
#define ASK(name, object, query, variable)                                                         \
    ask(SLOT_##name, object, query, &(variable), sizeof(variable))

static inline bool ask(enum slot slot, handle object, cl_uint query, void *value, size_t room) {
    return ((__typeof__(&clGetProgramInfo))next_layer[slot])(object, query, room, value, NULL) ==
           CL_SUCCESS;
}

cl_int answer_query(const void *answer, size_t size, size_t room, void *value, size_t *size_out);

/* A command that is being enqueued. It is timed by an event: the program's, or else our own. */
struct command {
    struct record *call;
    handle *program_event;
    handle own_event;
    uint64_t breakpoints; /* those on the memory that it uses */
};

/* For wrappers that have `queue` and EVENTS among their parameters, and a local `command`. */
#define BEGIN_COMMAND(name, kind, ...)                                                             \
    begin_command(BEGIN(name, kind, .a = WORD(queue), __VA_ARGS__), wait_count, wait_list, event)
#define ENQUEUE(name, ...)                                                                         \
    (stop_before(#name, command.breakpoints),                                                      \
     end_command(&command, NEXT(name)(__VA_ARGS__, wait_count, wait_list, event_for(&command))))

struct command begin_command(struct record *call, EVENTS);
handle *event_for(struct command *command);
cl_int end_command(struct command *command, cl_int status);
void note_access(struct command *command, const void *buffer, uint32_t flags, uint64_t offset,
                 uint64_t size);
/* Rectangles and images have gaps, so they count as an unknown part of the buffer. */
#define note_region(command, memory, flags)                                                        \
    note_access(command, memory, (flags) | FLAG_INEXACT, 0, UINT64_MAX)

/* The caller frees it. NULL if the program has no source, or a very long one. */
char *source_of(handle program);

void describe_drivers_once(void);
void describe_device(handle device);
void describe_memory(handle memory, void *caller, uint32_t flags);
void describe_program(handle program, void *caller);
/* `original` is the kernel that this one is a clone of, or NULL. */
void describe_kernel(handle kernel, void *caller, handle original);
void describe_user_event(handle event, void *caller);
extern _Atomic bool has_user_events;

bool has_timestamps(handle queue);
void sample_clock(handle queue, handle device);
void time_command(handle queue, handle event, uint64_t slot);
void release_own_event(handle event);
void note_finish(handle queue);
void note_wait(handle event);
void await_timings_at_exit(void);
