/* Appending to the run's file of records. It is mapped, so records outlive a killed process. */
#include "recorder.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SLOT_BYTES = sizeof(struct record), GROWTH_SLOTS = 4096, MAX_PROBES = 32 };
enum { PREFETCH_SLOTS = 8, MAX_PREPARED_SLOTS = 1 << 18 };
enum { FIELDS_OFFSET = offsetof(struct record, call) };

static char path[PATH_MAX];
static struct header *header;
static bool sites_only;
static uint32_t process_flags, forked_from;
static _Atomic uint32_t process_number;
static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint64_t seen_keys[1 << 14];
static _Thread_local uint32_t thread_number;
static _Thread_local struct record scratch;

uint64_t host_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

bool is_recording(void) {
    return header && !sites_only && !atomic_load_explicit(&header->stopped, memory_order_relaxed);
}

void record_only_sites(void) {
    sites_only = true;
}

static struct record *stop(enum stop reason) {
    uint32_t none = STOP_NONE;
    atomic_compare_exchange_strong(&header->stopped, &none, reason);
    return NULL;
}

/* A store into a hole of a full disk would kill the program with SIGBUS. The file is opened
 * each time because the program may close descriptors that it does not know of. */
static bool allocate_disk_space(uint64_t from, uint64_t to) {
    int saved_errno = errno, result = -1;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file >= 0) {
        do
            result = fallocate(file, 0, from * SLOT_BYTES, (to - from) * SLOT_BYTES);
        while (result && errno == EINTR);
        if (result && errno == EOPNOTSUPP)
            result = 0;
        close(file);
    }
    errno = saved_errno;
    return result == 0;
}

static bool ensure_disk_space(uint64_t end) {
    uint64_t backed = atomic_load(&header->backed);
    while (end > backed) {
        uint64_t wanted = end + GROWTH_SLOTS + end / 16;
        if (wanted > header->capacity)
            wanted = header->capacity;
        if (!allocate_disk_space(backed, wanted))
            return false;
        if (atomic_compare_exchange_strong(&header->backed, &backed, wanted))
            break;
    }
    return true;
}

static struct record *reserve(uint64_t slots) {
    uint64_t first = atomic_fetch_add_explicit(&header->next_slot, slots, memory_order_relaxed);
    uint64_t end = first + slots;
    if (end > header->capacity)
        return stop(STOP_LIMIT);
    if (!ensure_disk_space(end))
        return stop(STOP_NO_SPACE);
    /* Each record is a new cache line, and the next atomic operation would wait for it. */
    __builtin_prefetch((struct record *)header + end + PREFETCH_SLOTS, 1);
    return (struct record *)header + first;
}

void prepare_pages(void) {
    /* MADV_POPULATE_WRITE, which older headers lack. Kernels before 5.14 refuse it. */
    enum { POPULATE_WRITE = 23 };
    static uint64_t previous;
    uint64_t next = header->next_slot, expected = 3 * (next - previous);
    uint64_t end = next + (expected < MAX_PREPARED_SLOTS ? expected : MAX_PREPARED_SLOTS);
    uint64_t offset = next * SLOT_BYTES / getpagesize() * getpagesize();
    previous = next;
    if (expected && is_recording() && end <= header->capacity && ensure_disk_space(end))
        madvise((char *)header + offset, end * SLOT_BYTES - offset, POPULATE_WRITE);
}

static void copy_text(struct text *part, const char *text, size_t length) {
    for (; length; part++) {
        part->length = length < sizeof part->bytes ? length : sizeof part->bytes;
        memcpy(part->bytes, text, part->length);
        part->kind = KIND_TEXT;
        text += part->length;
        length -= part->length;
    }
}

static void record_thread(void) {
    char name[17] = "";
    thread_number = ++header->last_number;
    pthread_mutex_lock(&process_lock);
    if (!process_number) {
        process_number = ++header->last_number;
        APPEND_TEXT(KIND_PROCESS, program_invocation_short_name, .flags = process_flags,
                    .a = process_number, .b = getpid(), .c = forked_from);
    }
    pthread_mutex_unlock(&process_lock);
    prctl(PR_GET_NAME, name);
    APPEND_TEXT(KIND_THREAD, name, .a = process_number, .b = syscall(SYS_gettid));
}

struct record *append(enum kind kind, const struct record *fields, const char *text) {
    if (!is_recording() && !(sites_only && kind == KIND_SITE))
        return &scratch;
    if (!thread_number)
        record_thread();
    size_t length = text ? strlen(text) : 0, room = sizeof((struct text *)0)->bytes;
    struct record *record = reserve(1 + (length + room - 1) / room);
    if (!record)
        return &scratch;
    memcpy((char *)record + FIELDS_OFFSET, (const char *)fields + FIELDS_OFFSET,
           SLOT_BYTES - FIELDS_OFFSET);
    if (!record->thread)
        record->thread = thread_number;
    copy_text((struct text *)(record + 1), text, length);
    atomic_store_explicit(&record->kind, kind, memory_order_release);
    return record;
}

uint64_t slot_of(const struct record *record) {
    return record == &scratch ? 0 : (uint64_t)(record - (struct record *)header);
}

struct record *record_in(uint64_t slot) {
    return slot && is_recording() && slot < header->backed ? (struct record *)header + slot : NULL;
}

bool first_time(uint64_t key) {
    for (unsigned probe = 0; probe < MAX_PROBES; probe++) {
        _Atomic uint64_t *place = &seen_keys[(key + probe) % COUNT_OF(seen_keys)];
        uint64_t found = atomic_load_explicit(place, memory_order_relaxed);
        if (!found && atomic_compare_exchange_strong(place, &found, key))
            return true;
        if (found == key)
            return false;
    }
    return true;
}

uint64_t hash_bytes(const void *bytes, size_t length, uint64_t seed) {
    uint64_t hash = (seed + 1) * 0x9e3779b97f4a7c15u;
    for (size_t done = 0; done < length; done += sizeof hash) {
        uint64_t word = 0;
        /* A copy of constant size compiles to one load. */
        if (length - done >= sizeof word)
            memcpy(&word, (const char *)bytes + done, sizeof word);
        else
            memcpy(&word, (const char *)bytes + done, length - done);
        hash = (hash ^ word) * 0xff51afd7ed558ccdu;
        hash ^= hash >> 32;
    }
    return hash;
}

/* A forked child is recorded only at its first call, since most just call exec. */
static void reset_after_fork(void) {
    if (process_number)
        forked_from = process_number;
    process_number = thread_number = 0;
    pthread_mutex_init(&process_lock, NULL);
}

static void record_exit(void) {
    if (process_number)
        APPEND(KIND_EXIT, .start = host_time());
}

static struct header *map_records(int file) {
    struct header found;
    if (read(file, &found, sizeof found) != sizeof found || found.version != FORMAT_VERSION ||
        memcmp(found.magic, FORMAT_MAGIC, sizeof found.magic))
        return NULL;
    void *mapped =
        mmap(NULL, found.capacity * SLOT_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return mapped == MAP_FAILED ? NULL : mapped;
}

static bool open_records(uint32_t flags) {
    const char *named = secure_getenv("SYNCD_TRACE_RECORDS");
    int file = named ? open(named, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0)
        return false;
    header = map_records(file);
    close(file);
    if (!is_recording())
        return false;
    snprintf(path, sizeof path, "%s", named);
    process_flags = flags;
    pthread_atfork(NULL, NULL, reset_after_fork);
    atexit(record_exit);
    record_thread();
    return true;
}

bool start_recording(uint32_t flags) {
    static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&starting);
    bool started = header ? is_recording() : open_records(flags);
    pthread_mutex_unlock(&starting);
    return started;
}
