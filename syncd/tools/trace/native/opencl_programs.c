/* Records of programs, and of the logs of builds that fail. */
#include <stdio.h>
#include <stdlib.h>

#include "opencl.h"

enum { MAX_SOURCE_BYTES = 1 << 20, MAX_LOG_BYTES = 1 << 16, MAX_DEVICES = 256 };

char *source_of(handle program) {
    size_t size = 0;
    OWN(clGetProgramInfo)(program, CL_PROGRAM_SOURCE, 0, NULL, &size);
    char *source = size && size <= MAX_SOURCE_BYTES ? calloc(size + 1, 1) : NULL;
    if (source)
        ask(SLOT_clGetProgramInfo, program, CL_PROGRAM_SOURCE, source, size);
    return source;
}

void describe_program(handle program, void *caller) {
    if (!is_recording())
        return;
    char *source = source_of(program);
    APPEND_TEXT(KIND_PROGRAM, source, .a = WORD(program), .d = record_site(caller));
    free(source);
}

static void record_log(handle program, handle device) {
    __auto_type query = OWN(clGetProgramBuildInfo);
    size_t size = 0;
    query(program, device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *log = calloc(size + 1, 1);
    if (log && query(program, device, CL_PROGRAM_BUILD_LOG, size, log, NULL) == CL_SUCCESS) {
        log[size < MAX_LOG_BYTES ? size : MAX_LOG_BYTES] = '\0';
        APPEND_TEXT(KIND_BUILD_LOG, log, .a = WORD(program));
    }
    free(log);
}

/* Records the log of the first device on which the build failed. */
static cl_int end_build(struct record *call, handle program, cl_int status) {
    if (end_call(call, status) == CL_SUCCESS || !program || !is_recording())
        return status;
    __auto_type query = OWN(clGetProgramBuildInfo);
    handle devices[MAX_DEVICES] = {0};
    ASK(clGetProgramInfo, program, CL_PROGRAM_DEVICES, devices);
    for (size_t index = 0; index < COUNT_OF(devices) && devices[index]; index++) {
        cl_int outcome = CL_SUCCESS;
        query(program, devices[index], CL_PROGRAM_BUILD_STATUS, sizeof outcome, &outcome, NULL);
        if (outcome == CL_BUILD_ERROR) {
            record_log(program, devices[index]);
            break;
        }
    }
    return status;
}

/* The inspector needs the types of a kernel's parameters, which some drivers give only if it was
 * built with this option. NULL in an ordinary trace. */
static char *with_types(const char *options) {
    char *extended;
    if (!syncd_inspector.rules || asprintf(&extended, "%s -cl-kernel-arg-info", options ?: "") < 0)
        return NULL;
    return extended;
}

WRAPPER(cl_int, clBuildProgram, handle program, cl_uint count, const handle *devices,
        const char *options, void *notify, void *data) {
    struct record *call = BEGIN(clBuildProgram, KIND_CALL);
    char *source = syncd_inspector.rules ? source_of(program) : NULL;
    char *extended = source ? with_types(options) : NULL;
    cl_int status =
        NEXT(clBuildProgram)(program, count, devices, extended ?: options, notify, data);
    /* A second attempt would call the program's callback twice. */
    if (extended && !notify && status == CL_INVALID_BUILD_OPTIONS)
        status = NEXT(clBuildProgram)(program, count, devices, options, notify, data);
    free(extended);
    free(source);
    return end_build(call, program, status);
}

/* Every driver that has this call has the option too. */
WRAPPER(cl_int, clCompileProgram, handle program, cl_uint count, const handle *devices,
        const char *options, cl_uint header_count, const handle *headers, const char **names,
        void *notify, void *data) {
    struct record *call = BEGIN(clCompileProgram, KIND_CALL);
    char *extended = with_types(options);
    cl_int status = NEXT(clCompileProgram)(program, count, devices, extended ?: options,
                                           header_count, headers, names, notify, data);
    free(extended);
    return end_build(call, program, status);
}

/* It is no linker option in the standard, but PoCL needs it here too. */
WRAPPER(handle, clLinkProgram, handle context, cl_uint count, const handle *devices,
        const char *options, cl_uint input_count, const handle *inputs, void *notify, void *data,
        cl_int *status_out) {
    cl_int own_status = CL_SUCCESS, *status = status_out ?: &own_status;
    struct record *call = BEGIN(clLinkProgram, KIND_CALL);
    char *extended = notify ? NULL : with_types(options);
    handle program = NEXT(clLinkProgram)(context, count, devices, extended ?: options, input_count,
                                         inputs, notify, data, status);
    if (extended && *status != CL_SUCCESS) {
        if (program)
            OWN(clReleaseProgram)(program);
        program = NEXT(clLinkProgram)(context, count, devices, options, input_count, inputs, notify,
                                      data, status);
    }
    free(extended);
    end_build(call, program, *status);
    if (program)
        describe_program(program, CALLER);
    return program;
}
