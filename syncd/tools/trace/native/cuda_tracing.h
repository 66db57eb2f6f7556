/* What the files of the CUDA injection library share. */
#pragma once

#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <vector_types.h>

#include "calls.h"
#include "sites.h"

/* Added to the id of a runtime call, to tell it from the driver call with that id. */
enum { RUNTIME_CALL = 0x8000 };

/* The driver's own functions. Those that an older driver lacks are NULL. */
extern struct driver {
    CUresult (*version)(int *version);
    CUresult (*device_name)(char *name, int room, CUdevice device);
    CUresult (*device_uuid)(CUuuid *uuid, CUdevice device);
    CUresult (*function_parameter)(CUfunction function, size_t index, size_t *offset, size_t *size);
    CUresult (*kernel_parameter)(CUfunction kernel, size_t index, size_t *offset, size_t *size);
} driver;
void find_driver(void);

/* What a call's name says about it. */
enum trait {
    TRAIT_KNOWN = 1 << 0, /* the name has been read */
    TRAIT_IGNORED = 1 << 1,
    TRAIT_RESETS = 1 << 2,
    TRAIT_UNLOADS = 1 << 3,
    TRAIT_PER_THREAD_STREAM = 1 << 4,
    TRAIT_FINISHES_ALL = 1 << 5,
    TRAIT_HIDES_ACCESS = 1 << 6,
    TRAIT_BEGINS_CAPTURE = 1 << 7,
    TRAIT_ENDS_CAPTURE = 1 << 8,
};

/* A driver call, and the call of the program's that it serves: itself or a runtime call. */
struct step {
    const CUpti_CallbackData *data;
    CUpti_CallbackId id;
    unsigned traits;
    const struct record *call;
};

/* Returns the record that the step's end completes, or NULL. */
struct record *begin_step(const struct step *step);
void end_step(const struct step *step, struct record *part, CUresult status);
/* Call when a stream is destroyed, since its handle can then be reused. */
void forget_streams(void);
/* For a failed runtime call that never reached the driver. Does nothing unless it is a launch. */
void record_refused_launch(const struct step *step, int32_t status);

/* Records the allocations that they may point into, and returns the kernel's id. */
uint64_t note_arguments(CUfunction function, const char *name, void **arguments);
/* Call when kernels are unloaded, since their handles can then be reused. */
void forget_layouts(void);
void note_allocation(CUdeviceptr address, size_t size, uint32_t flags);
/* Appends a record of `kind` for each word that may point into an allocation. */
void note_addresses(enum kind kind, const void *bytes, size_t size, uint64_t argument);

/* The device's work under this correlation id belongs to `origin`: a command or a call. */
void expect_activity(uint32_t correlation, struct record *origin);
uint64_t queue_of_stream(uint32_t device, uint32_t stream);
uint64_t kernel_named(const char *name);
/* The record of a launch, without its queue. */
struct record describe_launch(uint64_t kernel, dim3 grid, dim3 block);
CUptiResult start_activity(void);
void collect_all_activity(void);
