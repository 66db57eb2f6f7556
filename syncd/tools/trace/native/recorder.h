/* Appending to the run's file of records, from any thread of any process. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "format.h"

#define EXPORTED __attribute__((visibility("default")))
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define WORD(pointer) ((uint64_t)(uintptr_t)(pointer))
#define APPEND(kind, ...) APPEND_TEXT(kind, NULL, __VA_ARGS__)
#define APPEND_TEXT(kind, text, ...) append(kind, &(struct record){.thread = 0, __VA_ARGS__}, text)

/* False when this process is not being traced. */
bool start_recording(uint32_t process_flags);
bool is_recording(void);
/* Stops this process's recording, except of call sites. */
void record_only_sites(void);
uint64_t host_time(void);

/* Never fails: once recording has stopped, the result is a scratch record in slot 0. */
struct record *append(enum kind kind, const struct record *fields, const char *text);
uint64_t slot_of(const struct record *record);
/* NULL for slot 0, for a slot that the file lacks, and once recording has stopped. */
struct record *record_in(uint64_t slot);
/* Takes the page faults of the coming records. Call it regularly, from one background thread. */
void prepare_pages(void);

/* True the first time that this process sees the key, and always once the table is full. */
bool first_time(uint64_t key);
uint64_t hash_bytes(const void *bytes, size_t length, uint64_t seed);
