/* The driver calls that allocate, copy, launch or wait, as records of the common model.
 * Other work on the device is known from its activity record alone. */
#include <cupti.h>
#include <stdatomic.h>
#include <string.h>

#include "cuda_tracing.h"

/* A call's twin for per-thread default streams has the same parameters. */
#define CASE(name) case CUPTI_DRIVER_TRACE_CBID_##name
#define CASES(name, twin) CASE(name) : CASE(name##_##twin)
#define WITH(name) const name##_params *p = step->data->functionParams

/* An upload of at most this size may be a table of pointers. */
enum { MAX_POINTER_TABLE_BYTES = 16384 };

/* Work that is captured into a graph does not run until the graph is launched. */
static _Atomic int captures;
static _Atomic uint64_t destroyed_streams;

/* A part's times are both its call's start, which saves half of the readings of the clock. */
static struct record *begin_part(const struct step *step, enum kind kind, struct record *fields) {
    fields->call = step->call->call;
    fields->flags |= FLAG_PART;
    fields->start = step->call->start;
    struct record *part = append(kind, fields, NULL);
    if (kind == KIND_LAUNCH || kind == KIND_TRANSFER)
        expect_activity(step->data->correlationId, part);
    return part;
}

static void describe_device(uint32_t device) {
    enum { TYPE_GPU = 1 << 2 };
    char name[256] = "";
    CUuuid uuid = {0};
    if (!first_time(hash_bytes(&device, sizeof device, KIND_DEVICE)))
        return;
    if (driver.device_name && driver.device_uuid) {
        driver.device_name(name, sizeof name - 1, device);
        driver.device_uuid(&uuid, device);
    }
    APPEND_TEXT(KIND_DEVICE, name, .a = device, .b = TYPE_GPU,
                .c = hash_bytes(&uuid, sizeof uuid, 0), .d = 1);
}

static uint64_t query_queue(const struct step *step, CUstream stream, bool per_thread) {
    uint32_t device = 0, number = 0;
    if (!step->data->context || cuptiGetDeviceId(step->data->context, &device) ||
        cuptiGetStreamIdEx(step->data->context, stream, per_thread, &number))
        return UINT64_MAX;
    describe_device(device);
    return queue_of_stream(device, number);
}

void forget_streams(void) {
    destroyed_streams++;
}

/* Asking CUPTI takes 0.3 us, and a thread mostly keeps to one stream. */
static uint64_t queue_for(const struct step *step, CUstream stream) {
    static _Thread_local uint64_t last_identity[4], last_queue;
    bool per_thread = step->traits & TRAIT_PER_THREAD_STREAM;
    uint64_t identity[] = {step->data->contextUid, WORD(stream), per_thread, destroyed_streams};
    if (!last_queue || last_queue == UINT64_MAX ||
        memcmp(identity, last_identity, sizeof identity)) {
        memcpy(last_identity, identity, sizeof identity);
        last_queue = query_queue(step, stream, per_thread);
    }
    return last_queue;
}

/* `stream` is NULL for a call that blocks. */
static struct record *begin_transfer(const struct step *step, enum direction direction,
                                     CUdeviceptr from, CUdeviceptr to, size_t size,
                                     const CUstream *stream) {
    if (!size || captures > 0)
        return NULL;
    bool blocks = !stream && direction != DIRECTION_FILL && direction != DIRECTION_DEVICE_TO_DEVICE;
    struct record *part = begin_part(step, KIND_TRANSFER,
                                     &(struct record){.flags = blocks ? FLAG_BLOCKING : 0,
                                                      .a = queue_for(step, stream ? *stream : NULL),
                                                      .b = direction,
                                                      .c = size});
    if (from)
        APPEND(KIND_ACCESS, .flags = FLAG_ADDRESS | FLAG_READS, .a = from, .c = size);
    if (to)
        APPEND(KIND_ACCESS, .flags = FLAG_ADDRESS | FLAG_WRITES, .a = to, .c = size);
    return part;
}

static struct record *begin_launch(const struct step *step, CUfunction function, CUstream stream,
                                   dim3 grid, dim3 block, void **arguments) {
    if (!is_recording())
        return NULL;
    uint64_t kernel = note_arguments(function, step->data->symbolName, arguments);
    struct record launch = describe_launch(kernel, grid, block);
    launch.a = queue_for(step, stream);
    return begin_part(step, KIND_LAUNCH, &launch);
}

void record_refused_launch(const struct step *step, int32_t status) {
    dim3 grid, block;
    switch (step->id & ~RUNTIME_CALL) {
    case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000:
    case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_ptsz_v7000:
    case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchCooperativeKernel_v9000:
    case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchCooperativeKernel_ptsz_v9000: {
        const cudaLaunchKernel_v7000_params *p = step->data->functionParams;
        grid = p->gridDim, block = p->blockDim;
        break;
    }
    case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernelExC_v11060:
    case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernelExC_ptsz_v11060: {
        const cudaLaunchKernelExC_v11060_params *p = step->data->functionParams;
        if (!p->config)
            return;
        grid = p->config->gridDim, block = p->config->blockDim;
        break;
    }
    default:
        return;
    }
    struct record launch = describe_launch(kernel_named(step->data->symbolName), grid, block);
    launch.status = status;
    launch.end = step->call->start;
    begin_part(step, KIND_LAUNCH, &launch);
}

#define COPY(name, twin, direction, from, to, stream)                                              \
    CASES(name, twin) : {                                                                          \
        WITH(name);                                                                                \
        return begin_transfer(step, DIRECTION_##direction, from, to, p->ByteCount, stream);        \
    }
#define FILL(name, twin, value, stream)                                                            \
    CASES(name, twin) : {                                                                          \
        WITH(name);                                                                                \
        return begin_transfer(step, DIRECTION_FILL, 0, p->dstDevice, p->N * sizeof p->value,       \
                              stream);                                                             \
    }
#define LAUNCH(name, shape)                                                                        \
    CASES(name, ptsz) : {                                                                          \
        WITH(name);                                                                                \
        if (!(shape) || captures > 0)                                                              \
            return NULL;                                                                           \
        dim3 grid = {(shape)->gridDimX, (shape)->gridDimY, (shape)->gridDimZ};                     \
        dim3 block = {(shape)->blockDimX, (shape)->blockDimY, (shape)->blockDimZ};                 \
        return begin_launch(step, p->f, (shape)->hStream, grid, block, p->kernelParams);           \
    }
#define FREE(name, field)                                                                          \
    CASE(name) : {                                                                                 \
        WITH(name);                                                                                \
        struct record fields = {.flags = FLAG_ADDRESS, .a = p->field};                             \
        return p->field ? begin_part(step, KIND_RELEASE, &fields) : NULL;                          \
    }

struct record *begin_step(const struct step *step) {
    switch (step->id) {
        /* clang-format off */
    LAUNCH(cuLaunchKernel, p)
    LAUNCH(cuLaunchCooperativeKernel, p)
    LAUNCH(cuLaunchKernelEx, p->config)
    COPY(cuMemcpyHtoD_v2, ptds, HOST_TO_DEVICE, 0, p->dstDevice, NULL)
    COPY(cuMemcpyDtoH_v2, ptds, DEVICE_TO_HOST, p->srcDevice, 0, NULL)
    COPY(cuMemcpyDtoD_v2, ptds, DEVICE_TO_DEVICE, p->srcDevice, p->dstDevice, NULL)
    COPY(cuMemcpy, ptds, UNKNOWN, p->src, p->dst, NULL)
    COPY(cuMemcpyHtoDAsync_v2, ptsz, HOST_TO_DEVICE, 0, p->dstDevice, &p->hStream)
    COPY(cuMemcpyDtoHAsync_v2, ptsz, DEVICE_TO_HOST, p->srcDevice, 0, &p->hStream)
    COPY(cuMemcpyDtoDAsync_v2, ptsz, DEVICE_TO_DEVICE, p->srcDevice, p->dstDevice, &p->hStream)
    COPY(cuMemcpyAsync, ptsz, UNKNOWN, p->src, p->dst, &p->hStream)
    FILL(cuMemsetD8_v2, ptds, uc, NULL)
    FILL(cuMemsetD16_v2, ptds, us, NULL)
    FILL(cuMemsetD32_v2, ptds, ui, NULL)
    FILL(cuMemsetD8Async, ptsz, uc, &p->hStream)
    FILL(cuMemsetD16Async, ptsz, us, &p->hStream)
    FILL(cuMemsetD32Async, ptsz, ui, &p->hStream)
    FREE(cuMemFree_v2, dptr)
    FREE(cuMemFreeAsync, dptr)
    FREE(cuMemFreeAsync_ptsz, dptr)
    FREE(cuMemUnmap, ptr)
    CASES(cuStreamSynchronize, ptsz): {
        WITH(cuStreamSynchronize);
        return begin_part(step, KIND_FINISH, &(struct record){.a = queue_for(step, p->hStream)});
    }
    CASES(cuGraphLaunch, ptsz): {
        WITH(cuGraphLaunch);
        queue_for(step, p->hStream);
        APPEND(KIND_ESCAPE);
        return NULL;
    }
        /* clang-format on */
    }
    if (step->traits & TRAIT_FINISHES_ALL)
        return begin_part(step, KIND_FINISH, &(struct record){0});
    if (step->traits & TRAIT_HIDES_ACCESS)
        APPEND(KIND_ESCAPE);
    return NULL;
}

#define ALLOCATE(name, address, size, flags)                                                       \
    CASE(name) : {                                                                                 \
        WITH(name);                                                                                \
        note_allocation(address, size, flags);                                                     \
        return;                                                                                    \
    }
#define UPLOAD(name, twin)                                                                         \
    CASES(name, twin) : {                                                                          \
        WITH(name);                                                                                \
        if (p->ByteCount <= MAX_POINTER_TABLE_BYTES)                                               \
            note_addresses(KIND_ESCAPE, p->srcHost, p->ByteCount, 0);                              \
        return;                                                                                    \
    }

static void note_success(const struct step *step) {
    switch (step->id) {
        /* clang-format off */
    ALLOCATE(cuMemAlloc_v2, *p->dptr, p->bytesize, 0)
    ALLOCATE(cuMemAllocPitch_v2, *p->dptr, *p->pPitch * p->Height, 0)
    ALLOCATE(cuMemAllocManaged, *p->dptr, p->bytesize, FLAG_SHARED)
    ALLOCATE(cuMemAllocAsync, *p->dptr, p->bytesize, 0)
    ALLOCATE(cuMemAllocAsync_ptsz, *p->dptr, p->bytesize, 0)
    ALLOCATE(cuMemAllocFromPoolAsync, *p->dptr, p->bytesize, 0)
    ALLOCATE(cuMemAllocFromPoolAsync_ptsz, *p->dptr, p->bytesize, 0)
    ALLOCATE(cuMemMap, p->ptr, p->size, FLAG_SHARED)
    UPLOAD(cuMemcpyHtoD_v2, ptds)
    UPLOAD(cuMemcpyHtoDAsync_v2, ptsz)
        /* clang-format on */
    }
    if (step->traits & TRAIT_BEGINS_CAPTURE)
        captures++;
}

void end_step(const struct step *step, struct record *part, CUresult status) {
    if (part) {
        part->status = status;
        part->end = part->start;
    }
    if (status == CUDA_SUCCESS)
        note_success(step);
    /* A capture ends even if it has failed. */
    if (step->traits & TRAIT_ENDS_CAPTURE && captures > 0)
        captures--;
}
