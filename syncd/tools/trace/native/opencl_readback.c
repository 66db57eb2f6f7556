/* Copies a buffer to the host with commands that never block, since the work that they follow may
 * be waiting for a user event that the program has yet to set. */
#include <time.h>

#include "opencl.h"

enum { POLL_NS = 1000 * 1000 };

void pause_briefly(void) {
    nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
}

cl_int await_event(handle queue, handle event, uint64_t deadline) {
    cl_int state = 1;
    OWN(clFlush)(queue);
    while (ASK(clGetEventInfo, event, CL_EVENT_COMMAND_EXECUTION_STATUS, state) &&
           state > CL_COMPLETE && host_time() < deadline)
        pause_briefly();
    return state;
}

cl_int extend_chain(struct chain *chain, cl_int status, const handle *event) {
    if (status == CL_SUCCESS) {
        release_chain(chain);
        chain->last = *event;
        chain->wait_count = 1;
        chain->wait_list = &chain->last;
    }
    return status;
}

/* PoCL aborts if a user event cancels a command whose event has been released. So ours are then
 * leaked, which the limit on dumped launches bounds. */
void release_own_event(handle event) {
    if (!has_user_events)
        OWN(clReleaseEvent)(event);
}

void release_chain(struct chain *chain) {
    if (chain->last)
        release_own_event(chain->last);
    chain->last = NULL;
}

static cl_int read_buffer(struct chain *chain, handle buffer, size_t offset, size_t size,
                          void *host) {
    handle event;
    return extend_chain(chain,
                        OWN(clEnqueueReadBuffer)(chain->queue, buffer, false, offset, size, host,
                                                 IN_CHAIN(chain, event)),
                        &event);
}

cl_int read_back(struct chain *chain, const struct object *memory, size_t offset, size_t size,
                 void *host) {
    handle event;
    if (memory->kind == OBJECT_SVM)
        return extend_chain(chain,
                            OWN(clEnqueueSVMMemcpy)(chain->queue, false, host,
                                                    (char *)memory->handle + offset, size,
                                                    IN_CHAIN(chain, event)),
                            &event);
    if (!(memory->flags & (CL_MEM_HOST_WRITE_ONLY | CL_MEM_HOST_NO_ACCESS)))
        return read_buffer(chain, memory->handle, offset, size, host);
    /* The host may not read this buffer, but it may read a copy. */
    cl_int status;
    handle copy = OWN(clCreateBuffer)(memory->context, 0, size, NULL, &status);
    if (!copy)
        return status;
    status = extend_chain(chain,
                          OWN(clEnqueueCopyBuffer)(chain->queue, memory->handle, copy, offset, 0,
                                                   size, IN_CHAIN(chain, event)),
                          &event)
                 ?: read_buffer(chain, copy, 0, size, host);
    OWN(clReleaseMemObject)(copy);
    return status;
}
