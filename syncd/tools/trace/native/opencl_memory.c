/* Records of buffers, images and shared virtual memory as they are created. */
#include "opencl.h"

static uint32_t flags_of(cl_bitfield memory_flags) {
    return (memory_flags & CL_MEM_WRITE_ONLY ? 0 : FLAG_READS) |
           (memory_flags & CL_MEM_READ_ONLY ? 0 : FLAG_WRITES) |
           (memory_flags & CL_MEM_COPY_HOST_PTR ? FLAG_FILLED : 0) |
           (memory_flags & CL_MEM_USE_HOST_PTR ? FLAG_FILLED | FLAG_SHARED : 0);
}

void describe_memory(handle memory, void *caller, uint32_t flags) {
    struct object made = {.handle = memory, .site = record_site(caller)};
    cl_uint type = CL_MEM_OBJECT_BUFFER;
    handle parent = NULL;
    ASK(clGetMemObjectInfo, memory, CL_MEM_FLAGS, made.flags);
    ASK(clGetMemObjectInfo, memory, CL_MEM_TYPE, type);
    ASK(clGetMemObjectInfo, memory, CL_MEM_SIZE, made.size);
    ASK(clGetMemObjectInfo, memory, CL_MEM_CONTEXT, made.context);
    ASK(clGetMemObjectInfo, memory, CL_MEM_ASSOCIATED_MEMOBJECT, parent);
    made.kind = type == CL_MEM_OBJECT_BUFFER ? OBJECT_BUFFER : OBJECT_IMAGE;
    flags |= flags_of(made.flags) | (made.kind == OBJECT_IMAGE ? FLAG_IMAGE : 0);
    APPEND(KIND_BUFFER, .flags = flags, .a = WORD(memory), .b = made.size, .d = made.site);
    if (parent) {
        ASK(clGetMemObjectInfo, memory, CL_MEM_OFFSET, made.offset);
        APPEND(KIND_SUB_BUFFER, .a = WORD(memory), .b = WORD(parent), .c = made.offset);
    }
    track_object(made, parent);
}

WRAPPER(void *, clSVMAlloc, handle context, cl_bitfield flags, size_t size, cl_uint alignment) {
    struct record *call = BEGIN(clSVMAlloc, KIND_CALL);
    void *memory = NEXT(clSVMAlloc)(context, flags, size, alignment);
    end_call(call, memory ? CL_SUCCESS : CL_MEM_OBJECT_ALLOCATION_FAILURE);
    if (!memory)
        return NULL;
    struct object made = {.kind = OBJECT_SVM, .handle = memory, .context = context, .size = size};
    made.flags = flags;
    made.site = record_site(CALLER);
    /* It may hold pointers to more such memory, which kernels may follow. */
    APPEND(KIND_BUFFER, .flags = flags_of(flags) | FLAG_ADDRESS | FLAG_SHARED, .a = WORD(memory),
           .b = size, .d = made.site);
    track_object(made, NULL);
    return memory;
}

WRAPPER(void, clSVMFree, handle context, void *memory) {
    struct record *call = BEGIN(clSVMFree, memory ? KIND_RELEASE : KIND_CALL, .flags = FLAG_ADDRESS,
                                .a = WORD(memory));
    forget_svm(memory);
    NEXT(clSVMFree)(context, memory);
    end_call(call, CL_SUCCESS);
}

WRAPPER(cl_int, clEnqueueSVMFree, handle queue, cl_uint count, void **pointers, void *release,
        void *release_data, EVENTS) {
    struct command command = BEGIN_COMMAND(clEnqueueSVMFree, KIND_COMMAND);
    for (cl_uint index = 0; pointers && !release && index < count; index++)
        if (pointers[index]) {
            APPEND(KIND_RELEASE, .flags = FLAG_ADDRESS | FLAG_PART, .a = WORD(pointers[index]));
            forget_svm(pointers[index]);
        }
    return ENQUEUE(clEnqueueSVMFree, queue, count, pointers, release, release_data);
}

WRAPPER(cl_int, clEnqueueMigrateMemObjects, handle queue, cl_uint count, const handle *buffers,
        cl_bitfield flags, EVENTS) {
    struct command command = BEGIN_COMMAND(clEnqueueMigrateMemObjects, KIND_COMMAND);
    for (cl_uint index = 0; buffers && index < count; index++)
        command.breakpoints |= breakpoints_on(buffers[index]);
    return ENQUEUE(clEnqueueMigrateMemObjects, queue, count, buffers, flags);
}
