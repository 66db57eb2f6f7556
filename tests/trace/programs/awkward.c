/* Launches whose buffers are hard to read unnoticed. The argument says which. */
#include "common.h"

/* An out-of-order queue, held back by a user event, on a sub-buffer that the host may not read.
 * The fill waits only for the kernel's event, and would spoil a late dump. */
static void held_back(void) {
    cl_command_queue any_order = clCreateCommandQueue(
        context, device, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE | CL_QUEUE_PROFILING_ENABLE, NULL);
    cl_mem whole = BUFFER(CL_MEM_HOST_NO_ACCESS), result = BUFFER(CL_MEM_READ_WRITE);
    cl_buffer_region upper = {BYTES / 2, BYTES / 2};
    cl_mem half = clCreateSubBuffer(whole, 0, CL_BUFFER_CREATE_TYPE_REGION, &upper, NULL);
    cl_event go = clCreateUserEvent(context, NULL), filled, doubled, copied;
    CHECK(
        clEnqueueFillBuffer(any_order, whole, &(int){21}, sizeof(int), 0, BYTES, 1, &go, &filled));
    CHECK(clSetKernelArg(twice, 0, sizeof half, &half));
    launch(any_order, twice, 0, COUNT / 2, filled, &doubled);
    CHECK(clEnqueueCopyBuffer(any_order, whole, result, 0, 0, BYTES, 1, &doubled, &copied));
    CHECK(
        clEnqueueFillBuffer(any_order, whole, &(int){0}, sizeof(int), 0, BYTES, 1, &copied, NULL));
    CHECK(clSetUserEventStatus(go, CL_COMPLETE));
    CHECK(clFinish(any_order));
    cl_command_type type;
    CHECK(clGetEventInfo(doubled, CL_EVENT_COMMAND_TYPE, sizeof type, &type, NULL));
    printf("%d %d\n", download(result), type == CL_COMMAND_NDRANGE_KERNEL);
}

static void shared_memory(void) {
    int *data = clSVMAlloc(context, CL_MEM_READ_WRITE, BYTES, 0), last;
    CHECK(clEnqueueSVMMemFill(queue, data, &(int){21}, sizeof(int), BYTES, NO_EVENTS));
    CHECK(clSetKernelArgSVMPointer(twice, 0, data + COUNT / 2));
    launch(queue, twice, 0, COUNT / 2, NULL, NULL);
    CHECK(clEnqueueSVMMemcpy(queue, CL_TRUE, &last, data + COUNT - 1, sizeof last, NO_EVENTS));
    printf("%d 1\n", last);
    clSVMFree(context, data);
}

static void cancelled(void) {
    cl_mem data = BUFFER(CL_MEM_READ_WRITE);
    cl_event go = clCreateUserEvent(context, NULL), doubled;
    CHECK(clSetKernelArg(twice, 0, sizeof data, &data));
    launch(queue, twice, 0, COUNT, go, &doubled);
    CHECK(clSetUserEventStatus(go, -1));
    printf("%d\n", clWaitForEvents(1, &doubled));
}

/* On a CPU device, the kernel kills the process. */
static void crash(void) {
    cl_mem in = BUFFER(CL_MEM_READ_WRITE);
    upload(in, 21);
    run_add(in, NULL, 1);
}

int main(int argc, char **argv) {
    const char *chosen = argv[argc - 1];
    set_up();
    (!strcmp(chosen, "svm")         ? shared_memory
     : !strcmp(chosen, "crash")     ? crash
     : !strcmp(chosen, "cancelled") ? cancelled
                                    : held_back)();
    tear_down();
}
