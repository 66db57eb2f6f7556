/* What all commands share (wait lists and events), and the calls that only order or wait. */
#include "opencl.h"

_Atomic bool has_user_events;

static void note_wait_list(cl_uint count, const handle *events) {
    for (cl_uint index = 0; events && index < count; index++)
        APPEND(KIND_WAITS_FOR, .a = WORD(events[index]));
}

struct command begin_command(struct record *call, EVENTS) {
    note_wait_list(wait_count, wait_list);
    return (struct command){.call = call, .program_event = event};
}

handle *event_for(struct command *command) {
    return command->program_event ?: slot_of(command->call) ? &command->own_event : NULL;
}

cl_int end_command(struct command *command, cl_int status) {
    uint64_t slot = slot_of(command->call);
    if (end_call(command->call, status) != CL_SUCCESS || !slot)
        return status;
    handle queue = (handle)command->call->a, event = *event_for(command);
    if (command->program_event)
        APPEND(KIND_EVENT, .a = WORD(event), .b = slot);
    if (event)
        time_command(queue, event, slot);
    if (command->own_event)
        OWN(clReleaseEvent)(event);
    if (command->call->flags & FLAG_BLOCKING)
        note_finish(queue);
    return status;
}

void note_access(struct command *command, const void *buffer, uint32_t flags, uint64_t offset,
                 uint64_t size) {
    command->breakpoints |= breakpoints_on(buffer);
    APPEND(KIND_ACCESS, .flags = flags, .a = WORD(buffer), .b = offset, .c = size);
}

void describe_user_event(handle event, void *caller) {
    (void)caller;
    has_user_events = true;
    APPEND(KIND_EVENT, .a = WORD(event));
}

WRAPPER(cl_int, clFinish, handle queue) {
    struct record *call = BEGIN(clFinish, KIND_FINISH, .a = WORD(queue));
    cl_int status = end_call(call, NEXT(clFinish)(queue));
    note_finish(queue);
    return status;
}

WRAPPER(cl_int, clWaitForEvents, cl_uint count, const handle *events) {
    struct record *call = BEGIN(clWaitForEvents, KIND_WAIT);
    note_wait_list(count, events);
    cl_int status = end_call(call, NEXT(clWaitForEvents)(count, events));
    for (cl_uint index = 0; status == CL_SUCCESS && index < count; index++)
        note_wait(events[index]);
    return status;
}

/* This command returns no event, so it cannot be timed. */
WRAPPER(cl_int, clEnqueueWaitForEvents, handle queue, cl_uint count, const handle *events) {
    struct record *call = BEGIN(clEnqueueWaitForEvents, KIND_COMMAND, .a = WORD(queue));
    note_wait_list(count, events);
    return end_call(call, NEXT(clEnqueueWaitForEvents)(queue, count, events));
}

/* Unlike the other commands, this one fails when it is not asked for an event. */
WRAPPER(cl_int, clEnqueueMarker, handle queue, handle *event) {
    struct record *call = BEGIN(clEnqueueMarker, KIND_COMMAND, .a = WORD(queue));
    struct command command = begin_command(call, 0, NULL, event);
    return end_command(&command, NEXT(clEnqueueMarker)(queue, event));
}
