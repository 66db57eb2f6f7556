/* The part of OpenCL's interface that the layer needs, so that it builds without the headers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef void *handle;
typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef uint64_t cl_bitfield;

#define EVENTS cl_uint wait_count, const handle *wait_list, handle *event
#define ANSWER cl_uint query, size_t room, void *value, size_t *size_out

/* The calls that the layer makes for itself. Only their types are used. */
cl_int clGetPlatformIDs(cl_uint room, handle *platforms, cl_uint *count);
cl_int clGetCommandQueueInfo(handle queue, ANSWER);
cl_int clGetProgramInfo(handle program, ANSWER);
cl_int clGetProgramBuildInfo(handle program, handle device, ANSWER);
cl_int clGetKernelArgInfo(handle kernel, cl_uint index, ANSWER);
handle clCreateCommandQueue(handle context, handle device, cl_bitfield properties, cl_int *status);
handle clCreateCommandQueueWithProperties(handle context, handle device, const cl_bitfield *list,
                                          cl_int *status);
handle clCreateBuffer(handle context, cl_bitfield flags, size_t size, void *host, cl_int *status);
handle clCreateUserEvent(handle context, cl_int *status);
cl_int clSetUserEventStatus(handle event, cl_int status);
cl_int clSetEventCallback(handle event, cl_int status, void (*)(handle, cl_int, void *),
                          void *data);
cl_int clEnqueueMarker(handle queue, handle *event);
cl_int clEnqueueTask(handle queue, handle kernel, EVENTS);
cl_int clEnqueueNDRangeKernel(handle queue, handle kernel, cl_uint dimensions, const size_t *offset,
                              const size_t *global, const size_t *local, EVENTS);
cl_int clEnqueueReadBuffer(handle queue, handle buffer, cl_uint blocking, size_t offset,
                           size_t size, void *host, EVENTS);
cl_int clEnqueueCopyBuffer(handle queue, handle from, handle to, size_t from_offset,
                           size_t to_offset, size_t size, EVENTS);
cl_int clEnqueueSVMMemcpy(handle queue, cl_uint blocking, void *to, const void *from, size_t size,
                          EVENTS);
typedef cl_int object_call(handle object);
object_call clFlush, clFinish, clRetainCommandQueue, clRetainMemObject, clRetainEvent;
object_call clReleaseCommandQueue, clReleaseMemObject, clReleaseEvent, clReleaseProgram;

enum slot {
#define CUSTOM(slot, name) SLOT_##name = slot,
#define PLAIN(slot, name, ...) CUSTOM(slot, name)
#define QUERY PLAIN
#define COMMAND PLAIN
#define CREATING PLAIN
#define COUNTING PLAIN
#include "opencl_calls.h"
    SLOT_COUNT
};

enum {
    CL_SUCCESS = 0,
    CL_COMPLETE = 0,
    CL_OUT_OF_HOST_MEMORY = -6,
    CL_DEVICE_NOT_FOUND = -1,
    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
    CL_PROFILING_INFO_NOT_AVAILABLE = -7,
    CL_KERNEL_ARG_INFO_NOT_AVAILABLE = -19,
    CL_INVALID_VALUE = -30,
    CL_INVALID_BUILD_OPTIONS = -43,

    CL_LAYER_API_VERSION = 0x4240,
    CL_LAYER_NAME = 0x4241,
    CL_LAYER_API_VERSION_100 = 100,

    CL_PLATFORM_VERSION = 0x0901,
    CL_PLATFORM_NAME = 0x0902,
    CL_DEVICE_TYPE_CPU = 1 << 1,
    CL_DEVICE_TYPE_GPU = 1 << 2,
    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_PROFILING_TIMER_RESOLUTION = 0x1025,
    CL_DEVICE_NAME = 0x102B,
    CL_DEVICE_PLATFORM = 0x1031,
    CL_DEVICE_UUID_KHR = 0x106A,

    CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE = 1 << 0,
    CL_QUEUE_PROFILING_ENABLE = 1 << 1,
    CL_QUEUE_ON_DEVICE = 1 << 2,
    CL_CONTEXT_DEVICES = 0x1081,
    CL_QUEUE_DEVICE = 0x1091,
    CL_QUEUE_PROPERTIES = 0x1093,
    CL_QUEUE_PROPERTIES_ARRAY = 0x1098,

    CL_MEM_WRITE_ONLY = 1 << 1,
    CL_MEM_READ_ONLY = 1 << 2,
    CL_MEM_USE_HOST_PTR = 1 << 3,
    CL_MEM_COPY_HOST_PTR = 1 << 5,
    CL_MEM_HOST_WRITE_ONLY = 1 << 7,
    CL_MEM_HOST_NO_ACCESS = 1 << 9,
    CL_MEM_OBJECT_BUFFER = 0x10F0,
    CL_MEM_TYPE = 0x1100,
    CL_MEM_FLAGS = 0x1101,
    CL_MEM_SIZE = 0x1102,
    CL_MEM_CONTEXT = 0x1106,
    CL_MEM_ASSOCIATED_MEMOBJECT = 0x1107,
    CL_MEM_OFFSET = 0x1108,
    CL_IMAGE_ELEMENT_SIZE = 0x1111,
    CL_MAP_READ = 1 << 0,
    CL_MAP_WRITE_INVALIDATE_REGION = 1 << 2,

    CL_PROGRAM_DEVICES = 0x1163,
    CL_PROGRAM_SOURCE = 0x1164,
    CL_PROGRAM_BUILD_STATUS = 0x1181,
    CL_PROGRAM_BUILD_LOG = 0x1183,
    CL_BUILD_ERROR = -2,
    CL_KERNEL_FUNCTION_NAME = 0x1190,
    CL_KERNEL_NUM_ARGS = 0x1191,
    CL_KERNEL_PROGRAM = 0x1194,
    CL_KERNEL_ARG_ADDRESS_QUALIFIER = 0x1196,
    CL_KERNEL_ARG_ACCESS_QUALIFIER = 0x1197,
    CL_KERNEL_ARG_TYPE_NAME = 0x1198,
    CL_KERNEL_ARG_TYPE_QUALIFIER = 0x1199,
    CL_KERNEL_ARG_NAME = 0x119A,
    CL_KERNEL_ARG_ADDRESS_LOCAL = 0x119C,
    CL_KERNEL_ARG_ADDRESS_CONSTANT = 0x119D,
    CL_KERNEL_ARG_ACCESS_READ_ONLY = 0x11A0,
    CL_KERNEL_ARG_ACCESS_WRITE_ONLY = 0x11A1,
    CL_KERNEL_ARG_TYPE_CONST = 1 << 0,
    CL_KERNEL_EXEC_INFO_SVM_PTRS = 0x11B6,

    CL_EVENT_COMMAND_QUEUE = 0x11D0,
    CL_EVENT_COMMAND_TYPE = 0x11D1,
    CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3,
    CL_PROFILING_COMMAND_QUEUED = 0x1280,
    CL_PROFILING_COMMAND_START = 0x1282,
    CL_PROFILING_COMMAND_END = 0x1283,
};
