/* Records of kernels, and of their arguments and launches. */
#include <stdio.h>
#include <string.h>

#include "opencl.h"

enum { NAME_BYTES = 256, DECLARATION_BYTES = 8192 };

/* Writes the declaration as in source code. False if the driver keeps no such information. */
static bool declare_parameter(handle kernel, cl_uint index, char *text, size_t room) {
    __auto_type query = OWN(clGetKernelArgInfo);
    char type[NAME_BYTES] = "", name[NAME_BYTES] = "";
    cl_uint space = 0, access = 0;
    cl_bitfield qualifiers = 0;
    if (!query || query(kernel, index, CL_KERNEL_ARG_TYPE_NAME, sizeof type - 1, type, NULL))
        return false;
    query(kernel, index, CL_KERNEL_ARG_NAME, sizeof name - 1, name, NULL);
    query(kernel, index, CL_KERNEL_ARG_ADDRESS_QUALIFIER, sizeof space, &space, NULL);
    query(kernel, index, CL_KERNEL_ARG_ACCESS_QUALIFIER, sizeof access, &access, NULL);
    query(kernel, index, CL_KERNEL_ARG_TYPE_QUALIFIER, sizeof qualifiers, &qualifiers, NULL);
    const char *qualifier = access == CL_KERNEL_ARG_ACCESS_WRITE_ONLY  ? "write_only"
                            : access == CL_KERNEL_ARG_ACCESS_READ_ONLY ? "read_only"
                            : space == CL_KERNEL_ARG_ADDRESS_CONSTANT  ? "constant"
                            : space == CL_KERNEL_ARG_ADDRESS_LOCAL     ? "local"
                            : qualifiers & CL_KERNEL_ARG_TYPE_CONST    ? "const"
                                                                       : "";
    return (size_t)snprintf(text, room, "%s %s %s", qualifier, type, name) < room;
}

/* The text has the kernel's name, and then a line for each parameter: empty if nothing is known. */
void describe_kernel(handle kernel, void *caller, handle original) {
    struct object made = {.kind = OBJECT_KERNEL, .handle = kernel, .site = record_site(caller)};
    char text[DECLARATION_BYTES] = "";
    handle program = NULL;
    ask(SLOT_clGetKernelInfo, kernel, CL_KERNEL_FUNCTION_NAME, text, sizeof text - 1);
    ASK(clGetKernelInfo, kernel, CL_KERNEL_NUM_ARGS, made.argument_count);
    ASK(clGetKernelInfo, kernel, CL_KERNEL_PROGRAM, program);
    size_t length = strlen(text);
    for (cl_uint index = 0; index < made.argument_count && length + 2 < sizeof text; index++) {
        text[length++] = '\n';
        if (!declare_parameter(kernel, index, text + length, sizeof text - length))
            text[length] = '\0';
        length += strlen(text + length);
    }
    APPEND_TEXT(KIND_KERNEL, text, .a = WORD(kernel), .b = WORD(program), .c = WORD(original),
                .d = made.site);
    track_kernel(made, text, program, original);
}

WRAPPER(cl_int, clCreateKernelsInProgram, handle program, cl_uint room, handle *kernels,
        cl_uint *count_out) {
    cl_uint own_count = 0, *count = count_out ?: kernels ? &own_count : NULL;
    struct record *call = BEGIN(clCreateKernelsInProgram, KIND_CALL);
    cl_int status = end_call(call, NEXT(clCreateKernelsInProgram)(program, room, kernels, count));
    if (status == CL_SUCCESS && kernels)
        for (cl_uint index = 0; index < *count && index < room; index++)
            describe_kernel(kernels[index], CALLER, NULL);
    return status;
}

static uint64_t argument_word(const void *value, size_t size) {
    if (size == sizeof(uint64_t))
        return *(uint64_t *)memcpy(&(uint64_t){0}, value, sizeof(uint64_t));
    if (size == sizeof(uint32_t))
        return FOUR_BYTE_MARK | *(uint32_t *)memcpy(&(uint32_t){0}, value, sizeof(uint32_t));
    if (size < sizeof(uint32_t))
        return FOUR_BYTE_MARK | *(uint32_t *)memcpy(&(uint32_t){0}, value, size);
    return record_value(value, size);
}

WRAPPER(cl_int, clSetKernelArg, handle kernel, cl_uint index, size_t size, const void *value) {
    struct record *call = BEGIN(clSetKernelArg, KIND_ARGUMENT, .flags = value ? 0 : FLAG_NO_VALUE,
                                .a = WORD(kernel), .b = index, .d = size);
    cl_int status = NEXT(clSetKernelArg)(kernel, index, size, value);
    /* `value` is safe to read only once the driver has accepted `size`. */
    if (status == CL_SUCCESS && value)
        call->c = argument_word(value, size);
    if (status == CL_SUCCESS)
        set_argument(kernel, index, size, value, false);
    return end_call(call, status);
}

WRAPPER(cl_int, clSetKernelArgSVMPointer, handle kernel, cl_uint index, const void *pointer) {
    struct record *call = BEGIN(clSetKernelArgSVMPointer, KIND_ARGUMENT, .flags = FLAG_ADDRESS,
                                .a = WORD(kernel), .b = index, .c = WORD(pointer));
    cl_int status = end_call(call, NEXT(clSetKernelArgSVMPointer)(kernel, index, pointer));
    if (status == CL_SUCCESS)
        set_argument(kernel, index, sizeof pointer, &pointer, true);
    return status;
}

WRAPPER(cl_int, clSetKernelExecInfo, handle kernel, cl_uint property, size_t size,
        void *const *pointers) {
    struct record *call = BEGIN(clSetKernelExecInfo, KIND_CALL);
    cl_int status = end_call(call, NEXT(clSetKernelExecInfo)(kernel, property, size, pointers));
    if (status == CL_SUCCESS && property == CL_KERNEL_EXEC_INFO_SVM_PTRS)
        for (size_t index = 0; index < size / sizeof *pointers; index++)
            APPEND(KIND_ESCAPE, .a = WORD(pointers[index]));
    return status;
}

cl_int enqueue_launch(const struct launch *launch, EVENTS) {
    if (launch->is_task)
        return OWN(clEnqueueTask)(launch->queue, launch->kernel, wait_count, wait_list, event);
    return OWN(clEnqueueNDRangeKernel)(launch->queue, launch->kernel, launch->dimensions,
                                       launch->offset, launch->global, launch->local, wait_count,
                                       wait_list, event);
}

static cl_int run_launch(struct command *command, const struct launch *launch, EVENTS) {
    __auto_type enqueue = is_debugging()          ? launch_with_stops
                          : syncd_inspector.rules ? launch_with_dumps
                                                  : enqueue_launch;
    return end_command(command, enqueue(launch, wait_count, wait_list, event));
}

WRAPPER(cl_int, clEnqueueNDRangeKernel, handle queue, handle kernel, cl_uint dimensions,
        const size_t *offset, const size_t *global, const size_t *local, EVENTS) {
    uint64_t work_items = 1, shape = record_shape(dimensions, offset, global, local);
    for (cl_uint axis = 0; shape && axis < dimensions; axis++)
        work_items *= global[axis];
    struct command command = BEGIN_COMMAND(clEnqueueNDRangeKernel, KIND_LAUNCH, .b = WORD(kernel),
                                           .c = work_items, .d = shape);
    struct launch launch = {queue, kernel, dimensions, offset, global, local, .is_task = false};
    return run_launch(&command, &launch, wait_count, wait_list, event_for(&command));
}

WRAPPER(cl_int, clEnqueueTask, handle queue, handle kernel, EVENTS) {
    static const size_t one = 1;
    uint64_t shape = record_shape(1, NULL, &one, &one);
    struct command command =
        BEGIN_COMMAND(clEnqueueTask, KIND_LAUNCH, .b = WORD(kernel), .c = 1, .d = shape);
    struct launch launch = {queue, kernel, 1, NULL, &one, &one, .is_task = true};
    return run_launch(&command, &launch, wait_count, wait_list, event_for(&command));
}

WRAPPER(cl_int, clEnqueueNativeKernel, handle queue, void *function, void *arguments, size_t size,
        cl_uint count, const handle *buffers, const void **places, EVENTS) {
    struct command command = BEGIN_COMMAND(clEnqueueNativeKernel, KIND_COMMAND);
    for (cl_uint index = 0; buffers && index < count; index++)
        note_region(&command, buffers[index], FLAG_READS | FLAG_WRITES);
    return ENQUEUE(clEnqueueNativeKernel, queue, function, arguments, size, count, buffers, places);
}
