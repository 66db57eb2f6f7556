/* Allocations, and which of them a kernel's arguments point into. */
#include <cupti.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_tracing.h"

/* A kernel's parameters take at most 32,764 bytes in all. */
enum { MAX_PARAMETERS = 32764 };

/* What a function's handle stands for. Asking at each launch slowed training by a quarter.
 * Layouts are never freed, so that launches read them without a lock. */
struct layout {
    const struct layout *next;
    uint64_t key, kernel;
    size_t count;
    uint16_t sizes[]; /* of its parameters */
};

static _Atomic(const struct layout *) layouts[1 << 12];
static _Atomic uint64_t unloads;
static _Atomic uint64_t lowest_address = UINT64_MAX, highest_address;

void note_allocation(CUdeviceptr address, size_t size, uint32_t flags) {
    if (!address || !is_recording())
        return;
    uint64_t low = lowest_address, high = highest_address;
    while (address < low && !atomic_compare_exchange_weak(&lowest_address, &low, address))
        continue;
    while (address + size > high &&
           !atomic_compare_exchange_weak(&highest_address, &high, address + size))
        continue;
    APPEND(KIND_BUFFER, .flags = flags | FLAG_ADDRESS | FLAG_READS | FLAG_WRITES, .a = address,
           .b = size, .d = record_native_site(NULL));
}

void note_addresses(enum kind kind, const void *bytes, size_t size, uint64_t argument) {
    uint64_t word, low = lowest_address, high = highest_address, span = high > low ? high - low : 0;
    for (size_t offset = 0; offset + sizeof word <= size; offset += sizeof word) {
        memcpy(&word, (const char *)bytes + offset, sizeof word);
        if (__builtin_expect(word - low < span, false))
            APPEND(kind, .a = word, .b = argument);
    }
}

void forget_layouts(void) {
    unloads++;
}

/* NULL if the driver does not give the layout. */
static struct layout *query_layout(CUfunction function) {
    if (!function || !driver.function_parameter || !driver.kernel_parameter)
        return NULL;
    struct layout *layout = malloc(sizeof *layout + MAX_PARAMETERS * sizeof *layout->sizes);
    if (!layout)
        return NULL;
    /* A launch takes either sort of handle; only an index past the last is an invalid value. */
    __typeof__(driver.function_parameter) ask = driver.function_parameter;
    size_t count = 0, offset, size;
    CUresult result = ask(function, count, &offset, &size);
    if (result != CUDA_SUCCESS) {
        ask = driver.kernel_parameter;
        result = ask(function, count, &offset, &size);
    }
    while (result == CUDA_SUCCESS && count < MAX_PARAMETERS) {
        layout->sizes[count++] = size;
        result = ask(function, count, &offset, &size);
    }
    if (result != CUDA_ERROR_INVALID_VALUE) {
        free(layout);
        return NULL;
    }
    layout->count = count;
    return realloc(layout, sizeof *layout + count * sizeof *layout->sizes) ?: layout;
}

static const struct layout *layout_of(CUfunction function, const char *name) {
    uint64_t key = hash_bytes(&function, sizeof function, unloads);
    __auto_type chain = &layouts[key % COUNT_OF(layouts)];
    for (const struct layout *known = *chain; known; known = known->next)
        if (known->key == key)
            return known;
    struct layout *layout = query_layout(function);
    if (!layout)
        return NULL;
    layout->key = key;
    layout->kernel = kernel_named(name);
    /* Another thread's new entry may be lost here, and is then asked for again. */
    layout->next = *chain;
    return *chain = layout;
}

uint64_t note_arguments(CUfunction function, const char *name, void **arguments) {
    const struct layout *layout = layout_of(function, name);
    if (!layout || !arguments)
        APPEND(KIND_ESCAPE);
    else
        for (size_t index = 0; index < layout->count; index++)
            if (arguments[index])
                note_addresses(KIND_POINTER, arguments[index], layout->sizes[index], index);
    return layout ? layout->kernel : kernel_named(name);
}
