/* The library that the CUDA driver loads through CUDA_INJECTION64_PATH: it records the calls. */
#include <cupti_driver_cbid.h>
#include <cupti_runtime_cbid.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_tracing.h"

static const struct {
    const char *part_of_name;
    enum trait trait;
} name_traits[] = {
    {"__cu", TRAIT_IGNORED}, /* the compiler's own calls */
    {"cudaDeviceReset", TRAIT_RESETS | TRAIT_UNLOADS},
    {"cuCtxDestroy", TRAIT_RESETS | TRAIT_UNLOADS},
    {"cuDevicePrimaryCtxReset", TRAIT_RESETS | TRAIT_UNLOADS},
    {"Unload", TRAIT_UNLOADS},
    {"_pt", TRAIT_PER_THREAD_STREAM},
    {"CtxSynchronize", TRAIT_FINISHES_ALL},
    /* Pitched, batched and peer copies, and memory lent to another process. */
    {"Memcpy", TRAIT_HIDES_ACCESS},
    {"Memset", TRAIT_HIDES_ACCESS},
    {"IpcGetMem", TRAIT_HIDES_ACCESS},
    {"BeginCapture", TRAIT_BEGINS_CAPTURE},
    {"EndCapture", TRAIT_ENDS_CAPTURE},
};

/* These return no status, or an earlier call's. */
static const char without_status[] =
    " cudaGetLastError cudaPeekAtLastError cudaGetErrorName cudaGetErrorString"
    " cudaCreateChannelDesc ";
/* These only ask about the device, the context, a stream or a kernel. PyTorch makes 5,000 of them
 * in a training step of 300 launches, and recording them slows it by a third. */
static const char queries[] =
    " cudaGetDevice cuCtxGetDevice cuCtxGetCurrent cuDevicePrimaryCtxGetState"
    " cudaDeviceGetAttribute cuDeviceGetAttribute cudaStreamIsCapturing cuStreamIsCapturing"
    " cuKernelGetName cuKernelGetAttribute cuKernelGetFunction ";

static bool wants_queries;
static CUpti_SubscriberHandle subscriber;
/* Until then, another thread could enter a call whose callback is switched off before it leaves. */
static atomic_bool are_calls_chosen;
static _Thread_local struct caller {
    unsigned depth;
    bool in_callback, has_part;
    struct record *call;
} this_thread;

/* Each name is searched only once: PyTorch makes thousands of calls in one training step. */
static unsigned traits_of(uint16_t call, const char *name) {
    static _Atomic uint16_t known[UINT16_MAX + 1];
    unsigned traits = known[call];
    if (traits)
        return traits;
    for (size_t index = 0; index < COUNT_OF(name_traits); index++)
        if (strstr(name, name_traits[index].part_of_name))
            traits |= name_traits[index].trait;
    return known[call] = traits | TRAIT_KNOWN;
}

static struct record *begin_program_call(const struct step *step) {
    if (step->traits & TRAIT_IGNORED)
        return NULL;
    if (step->traits & TRAIT_RESETS)
        collect_all_activity();
    struct record *call =
        begin_call(step->traits & TRAIT_RESETS ? KIND_RELEASE : KIND_CALL, step->data->functionName,
                   &(struct record){.call = step->id, .flags = FLAG_ADDRESS});
    expect_activity(step->data->correlationId, call);
    return call;
}

static void enter(struct caller *thread, struct step *step) {
    if (thread->depth++ == 0) {
        step->call = thread->call = begin_program_call(step);
        thread->has_part = false;
    }
    if (!(step->id & RUNTIME_CALL)) {
        struct record *part = thread->call ? begin_step(step) : NULL;
        *step->data->correlationData = WORD(part);
        thread->has_part |= part != NULL;
    }
}

static void leave(struct caller *thread, const struct step *step) {
    /* The call that loaded this library was entered before it. */
    if (!thread->depth)
        return;
    thread->depth--;
    if (!thread->call)
        return;
    CUresult status = *(const CUresult *)step->data->functionReturnValue;
    if (!(step->id & RUNTIME_CALL))
        end_step(step, (void *)*step->data->correlationData, status);
    else if (status && !thread->has_part)
        record_refused_launch(step, status);
    /* "Not ready" is a query's answer, and has one number in both APIs. */
    if (!thread->depth)
        end_call(thread->call, status == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : status);
}

static void CUPTIAPI on_event(void *unused, CUpti_CallbackDomain domain, CUpti_CallbackId id,
                              const void *details) {
    (void)unused;
    if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
        if (id == CUPTI_CBID_RESOURCE_STREAM_DESTROY_STARTING)
            forget_streams();
        else
            forget_layouts();
        return;
    }
    struct caller *thread = &this_thread;
    if (thread->in_callback || !are_calls_chosen)
        return;
    const CUpti_CallbackData *data = details;
    uint16_t call = domain == CUPTI_CB_DOMAIN_DRIVER_API ? id : id | RUNTIME_CALL;
    struct step step = {data, call, traits_of(call, data->functionName), thread->call};
    if (step.traits & TRAIT_UNLOADS)
        forget_layouts();
    thread->in_callback = true;
    if (data->callbackSite == CUPTI_API_ENTER)
        enter(thread, &step);
    else
        leave(thread, &step);
    thread->in_callback = false;
}

/* Calls are chosen by name, since older headers lack some of their ids. */
static CUptiResult enable_calls(CUpti_CallbackDomain domain, CUpti_CallbackId count) {
    CUptiResult result = cuptiEnableDomain(1, subscriber, domain);
    for (CUpti_CallbackId id = 1; !result && id < count; id++) {
        const char *name = NULL;
        char word[128];
        if (cuptiGetCallbackName(domain, id, &name) || !name)
            continue;
        /* A version or a variant follows the first underscore. */
        snprintf(word, sizeof word, " %.*s ", (int)strcspn(name, "_"), name);
        if (strstr(without_status, word) || (!wants_queries && strstr(queries, word)))
            result = cuptiEnableCallback(0, subscriber, domain, id);
    }
    return result;
}

static CUptiResult subscribe(void) {
    return cuptiSubscribe(&subscriber, on_event, NULL)
               ?: start_activity()
               ?: cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE,
                                      CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING)
               ?: cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE,
                                      CUPTI_CBID_RESOURCE_STREAM_DESTROY_STARTING)
               ?: enable_calls(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_SIZE)
               ?: enable_calls(CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_RUNTIME_TRACE_CBID_SIZE);
}

/* Reports success whatever happens, so that the program runs as it would untraced. */
EXPORTED int InitializeInjection(void) {
    static bool started;
    if (started || !start_recording(FLAG_CUDA))
        return 1;
    started = true;
    find_driver();
    wants_queries = *(secure_getenv("SYNCD_TRACE_ALL_CALLS") ?: "");
    if (!wants_queries)
        APPEND_TEXT(KIND_UNTRACED,
                    "queries such as cudaGetDevice are left out, even those that failed; "
                    "--all-calls records them",
                    .flags = FLAG_QUERY);
    CUptiResult result = subscribe();
    are_calls_chosen = true;
    if (result != CUPTI_SUCCESS) {
        const char *cause = "an unknown error";
        char text[256];
        cuptiGetResultString(result, &cause);
        snprintf(text, sizeof text, "CUDA was not traced: CUPTI failed to start with %s", cause);
        APPEND_TEXT(KIND_UNTRACED, text);
    }
    return 1;
}
