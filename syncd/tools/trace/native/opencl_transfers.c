/* Reads, writes, copies, fills and maps: how many bytes, which way, and of which buffers. */
#include "opencl.h"

#define BEGIN_TRANSFER(name, direction, bytes, blocking)                                           \
    BEGIN_COMMAND(name, KIND_TRANSFER, .flags = (blocking) ? FLAG_BLOCKING : 0,                    \
                  .b = DIRECTION_##direction, .c = (bytes))

static uint64_t volume_of(const size_t *region) {
    return region ? region[0] * region[1] * region[2] : 0;
}

static uint64_t image_bytes(handle image, const size_t *region) {
    size_t pixel = 0;
    ASK(clGetImageInfo, image, CL_IMAGE_ELEMENT_SIZE, pixel);
    return pixel * volume_of(region);
}

static uint32_t access_through_map(cl_bitfield flags) {
    if (flags & CL_MAP_WRITE_INVALIDATE_REGION)
        return FLAG_WRITES;
    return flags == CL_MAP_READ ? FLAG_READS : FLAG_READS | FLAG_WRITES | FLAG_INEXACT;
}

WRAPPER(cl_int, clEnqueueReadBuffer, handle queue, handle buffer, cl_uint blocking, size_t offset,
        size_t size, void *host, EVENTS) {
    struct command command = BEGIN_TRANSFER(clEnqueueReadBuffer, DEVICE_TO_HOST, size, blocking);
    note_access(&command, buffer, FLAG_READS, offset, size);
    return ENQUEUE(clEnqueueReadBuffer, queue, buffer, blocking, offset, size, host);
}

WRAPPER(cl_int, clEnqueueWriteBuffer, handle queue, handle buffer, cl_uint blocking, size_t offset,
        size_t size, const void *host, EVENTS) {
    struct command command = BEGIN_TRANSFER(clEnqueueWriteBuffer, HOST_TO_DEVICE, size, blocking);
    note_access(&command, buffer, FLAG_WRITES, offset, size);
    return ENQUEUE(clEnqueueWriteBuffer, queue, buffer, blocking, offset, size, host);
}

WRAPPER(cl_int, clEnqueueCopyBuffer, handle queue, handle from, handle to, size_t from_offset,
        size_t to_offset, size_t size, EVENTS) {
    struct command command = BEGIN_TRANSFER(clEnqueueCopyBuffer, DEVICE_TO_DEVICE, size, false);
    note_access(&command, from, FLAG_READS, from_offset, size);
    note_access(&command, to, FLAG_WRITES, to_offset, size);
    return ENQUEUE(clEnqueueCopyBuffer, queue, from, to, from_offset, to_offset, size);
}

WRAPPER(cl_int, clEnqueueFillBuffer, handle queue, handle buffer, const void *pattern,
        size_t pattern_size, size_t offset, size_t size, EVENTS) {
    struct command command = BEGIN_TRANSFER(clEnqueueFillBuffer, FILL, size, false);
    note_access(&command, buffer, FLAG_WRITES, offset, size);
    return ENQUEUE(clEnqueueFillBuffer, queue, buffer, pattern, pattern_size, offset, size);
}

WRAPPER(void *, clEnqueueMapBuffer, handle queue, handle buffer, cl_uint blocking,
        cl_bitfield flags, size_t offset, size_t size, EVENTS, cl_int *status_out) {
    cl_int own_status = CL_SUCCESS, *status = status_out ?: &own_status;
    struct command command = BEGIN_TRANSFER(clEnqueueMapBuffer, MAP, size, blocking);
    note_access(&command, buffer, access_through_map(flags), offset, size);
    stop_before("clEnqueueMapBuffer", command.breakpoints);
    void *mapped = NEXT(clEnqueueMapBuffer)(queue, buffer, blocking, flags, offset, size,
                                            wait_count, wait_list, event_for(&command), status);
    end_command(&command, *status);
    return mapped;
}

WRAPPER(cl_int, clEnqueueReadBufferRect, handle queue, handle buffer, cl_uint blocking,
        const size_t *origin, const size_t *host_origin, const size_t *region, size_t row,
        size_t slice, size_t host_row, size_t host_slice, void *host, EVENTS) {
    struct command command =
        BEGIN_TRANSFER(clEnqueueReadBufferRect, DEVICE_TO_HOST, volume_of(region), blocking);
    note_region(&command, buffer, FLAG_READS);
    return ENQUEUE(clEnqueueReadBufferRect, queue, buffer, blocking, origin, host_origin, region,
                   row, slice, host_row, host_slice, host);
}

WRAPPER(cl_int, clEnqueueWriteBufferRect, handle queue, handle buffer, cl_uint blocking,
        const size_t *origin, const size_t *host_origin, const size_t *region, size_t row,
        size_t slice, size_t host_row, size_t host_slice, const void *host, EVENTS) {
    struct command command =
        BEGIN_TRANSFER(clEnqueueWriteBufferRect, HOST_TO_DEVICE, volume_of(region), blocking);
    note_region(&command, buffer, FLAG_WRITES);
    return ENQUEUE(clEnqueueWriteBufferRect, queue, buffer, blocking, origin, host_origin, region,
                   row, slice, host_row, host_slice, host);
}

WRAPPER(cl_int, clEnqueueCopyBufferRect, handle queue, handle from, handle to,
        const size_t *from_origin, const size_t *to_origin, const size_t *region, size_t from_row,
        size_t from_slice, size_t to_row, size_t to_slice, EVENTS) {
    struct command command =
        BEGIN_TRANSFER(clEnqueueCopyBufferRect, DEVICE_TO_DEVICE, volume_of(region), false);
    note_region(&command, from, FLAG_READS);
    note_region(&command, to, FLAG_WRITES);
    return ENQUEUE(clEnqueueCopyBufferRect, queue, from, to, from_origin, to_origin, region,
                   from_row, from_slice, to_row, to_slice);
}

WRAPPER(cl_int, clEnqueueReadImage, handle queue, handle image, cl_uint blocking,
        const size_t *origin, const size_t *region, size_t row, size_t slice, void *host, EVENTS) {
    struct command command =
        BEGIN_TRANSFER(clEnqueueReadImage, DEVICE_TO_HOST, image_bytes(image, region), blocking);
    note_region(&command, image, FLAG_READS);
    return ENQUEUE(clEnqueueReadImage, queue, image, blocking, origin, region, row, slice, host);
}

WRAPPER(cl_int, clEnqueueWriteImage, handle queue, handle image, cl_uint blocking,
        const size_t *origin, const size_t *region, size_t row, size_t slice, const void *host,
        EVENTS) {
    struct command command =
        BEGIN_TRANSFER(clEnqueueWriteImage, HOST_TO_DEVICE, image_bytes(image, region), blocking);
    note_region(&command, image, FLAG_WRITES);
    return ENQUEUE(clEnqueueWriteImage, queue, image, blocking, origin, region, row, slice, host);
}

WRAPPER(cl_int, clEnqueueCopyImage, handle queue, handle from, handle to, const size_t *from_origin,
        const size_t *to_origin, const size_t *region, EVENTS) {
    struct command command =
        BEGIN_TRANSFER(clEnqueueCopyImage, DEVICE_TO_DEVICE, image_bytes(from, region), false);
    note_region(&command, from, FLAG_READS);
    note_region(&command, to, FLAG_WRITES);
    return ENQUEUE(clEnqueueCopyImage, queue, from, to, from_origin, to_origin, region);
}

WRAPPER(cl_int, clEnqueueCopyImageToBuffer, handle queue, handle image, handle buffer,
        const size_t *origin, const size_t *region, size_t offset, EVENTS) {
    uint64_t size = image_bytes(image, region);
    struct command command =
        BEGIN_TRANSFER(clEnqueueCopyImageToBuffer, DEVICE_TO_DEVICE, size, false);
    note_region(&command, image, FLAG_READS);
    note_access(&command, buffer, FLAG_WRITES, offset, size);
    return ENQUEUE(clEnqueueCopyImageToBuffer, queue, image, buffer, origin, region, offset);
}

WRAPPER(cl_int, clEnqueueCopyBufferToImage, handle queue, handle buffer, handle image,
        size_t offset, const size_t *origin, const size_t *region, EVENTS) {
    uint64_t size = image_bytes(image, region);
    struct command command =
        BEGIN_TRANSFER(clEnqueueCopyBufferToImage, DEVICE_TO_DEVICE, size, false);
    note_access(&command, buffer, FLAG_READS, offset, size);
    note_region(&command, image, FLAG_WRITES);
    return ENQUEUE(clEnqueueCopyBufferToImage, queue, buffer, image, offset, origin, region);
}

WRAPPER(cl_int, clEnqueueFillImage, handle queue, handle image, const void *colour,
        const size_t *origin, const size_t *region, EVENTS) {
    struct command command =
        BEGIN_TRANSFER(clEnqueueFillImage, FILL, image_bytes(image, region), false);
    note_region(&command, image, FLAG_WRITES);
    return ENQUEUE(clEnqueueFillImage, queue, image, colour, origin, region);
}

WRAPPER(void *, clEnqueueMapImage, handle queue, handle image, cl_uint blocking, cl_bitfield flags,
        const size_t *origin, const size_t *region, size_t *row, size_t *slice, EVENTS,
        cl_int *status_out) {
    cl_int own_status = CL_SUCCESS, *status = status_out ?: &own_status;
    struct command command =
        BEGIN_TRANSFER(clEnqueueMapImage, MAP, image_bytes(image, region), blocking);
    note_region(&command, image, access_through_map(flags));
    stop_before("clEnqueueMapImage", command.breakpoints);
    void *mapped =
        NEXT(clEnqueueMapImage)(queue, image, blocking, flags, origin, region, row, slice,
                                wait_count, wait_list, event_for(&command), status);
    end_command(&command, *status);
    return mapped;
}

/* Python tells the direction from which of the two addresses lie in known allocations. */
WRAPPER(cl_int, clEnqueueSVMMemcpy, handle queue, cl_uint blocking, void *to, const void *from,
        size_t size, EVENTS) {
    struct command command = BEGIN_TRANSFER(clEnqueueSVMMemcpy, UNKNOWN, size, blocking);
    note_access(&command, from, FLAG_ADDRESS | FLAG_READS, 0, size);
    note_access(&command, to, FLAG_ADDRESS | FLAG_WRITES, 0, size);
    return ENQUEUE(clEnqueueSVMMemcpy, queue, blocking, to, from, size);
}

WRAPPER(cl_int, clEnqueueSVMMemFill, handle queue, void *pointer, const void *pattern,
        size_t pattern_size, size_t size, EVENTS) {
    struct command command = BEGIN_TRANSFER(clEnqueueSVMMemFill, FILL, size, false);
    note_access(&command, pointer, FLAG_ADDRESS | FLAG_WRITES, 0, size);
    return ENQUEUE(clEnqueueSVMMemFill, queue, pointer, pattern, pattern_size, size);
}

WRAPPER(cl_int, clEnqueueSVMMap, handle queue, cl_uint blocking, cl_bitfield flags, void *pointer,
        size_t size, EVENTS) {
    struct command command = BEGIN_TRANSFER(clEnqueueSVMMap, MAP, size, blocking);
    note_access(&command, pointer, FLAG_ADDRESS | access_through_map(flags), 0, size);
    return ENQUEUE(clEnqueueSVMMap, queue, blocking, flags, pointer, size);
}
