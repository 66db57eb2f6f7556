/* The inspector's table of live queues, kernels and buffers. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "opencl.h"

enum { BUCKETS = 1 << 12 };

EXPORTED struct inspector syncd_inspector = {.lock = PTHREAD_MUTEX_INITIALIZER};
static struct object *buckets[BUCKETS];
static size_t svm_count;

static struct rules *map_rules(const char *path) {
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return NULL;
    void *mapped =
        mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return mapped == MAP_FAILED ? NULL : mapped;
}

static void lock_table(void) {
    pthread_mutex_lock(&syncd_inspector.lock);
}

static void unlock_table(void) {
    pthread_mutex_unlock(&syncd_inspector.lock);
}

void start_inspector(void) {
    const char *path = secure_getenv("SYNCD_TRACE_RULES");
    if (path && (syncd_inspector.path = strdup(path)) && (syncd_inspector.rules = map_rules(path)))
        pthread_atfork(lock_table, unlock_table, unlock_table);
}

static struct object **link_to(const void *object) {
    struct object **link = &buckets[hash_bytes(&object, sizeof object, 0) % BUCKETS];
    while (*link && (*link)->handle != object)
        link = &(*link)->next_in_bucket;
    return link;
}

struct object *find_object(handle object) {
    return *link_to(object);
}

struct object *find_memory(const void *address) {
    struct object *found = *link_to(address);
    if (found || !svm_count)
        return found && found->id ? found : NULL;
    for (found = syncd_inspector.objects; found; found = found->next)
        if (found->kind == OBJECT_SVM && WORD(address) - WORD(found->handle) < found->size)
            break;
    return found;
}

struct object *find_argument(const struct argument *argument) {
    struct object *memory = argument->id ? find_object(argument->memory) : NULL;
    return memory && memory->id == argument->id ? memory : NULL;
}

static void remove_object(struct object *object) {
    *link_to(object->handle) = object->next_in_bucket;
    *(object->previous ? &object->previous->next : &syncd_inspector.objects) = object->next;
    if (object->next)
        object->next->previous = object->previous;
    svm_count -= object->kind == OBJECT_SVM;
    free(object->arguments);
    free(object);
}

void track_object(struct object fields, handle parent) {
    struct object *object = syncd_inspector.rules ? malloc(sizeof *object) : NULL;
    if (!object)
        return;
    *object = fields;
    object->references = 1;
    lock_table();
    struct object *stale = find_object(fields.handle), *whole = parent ? find_object(parent) : NULL;
    if (fields.kind >= OBJECT_BUFFER)
        object->root = object->id = ++syncd_inspector.last_id;
    if (whole) {
        object->root = whole->root;
        object->offset += whole->offset;
        /* A sub-buffer inherits this restriction, though not every driver reports that. */
        object->flags |= whole->flags & (CL_MEM_HOST_WRITE_ONLY | CL_MEM_HOST_NO_ACCESS);
    }
    if (stale)
        remove_object(stale);
    svm_count += fields.kind == OBJECT_SVM;
    *link_to(fields.handle) = object;
    object->next = syncd_inspector.objects;
    if (object->next)
        object->next->previous = object;
    syncd_inspector.objects = object;
    unlock_table();
}

void count_reference(handle held, int change) {
    if (!syncd_inspector.rules)
        return;
    lock_table();
    struct object *object = find_object(held);
    if (object && (object->references += change) <= 0)
        remove_object(object);
    unlock_table();
}

/* The kernels of one program share one copy of its source. */
static struct definition *define(const char *text, const char *source, uint64_t site) {
    uint64_t hash = hash_bytes(source, strlen(source), 0);
    struct definition fields = {.next = syncd_inspector.definitions, .hash = hash, .site = site};
    size_t name_length = strcspn(text, "\n");
    for (struct definition *known = fields.next; known; known = known->next) {
        if (known->hash == hash && known->site == site && !strcmp(known->declarations, text))
            return known;
        if (known->hash == hash)
            fields.source = known->source;
        if (!strncmp(known->name, text, name_length) && !known->name[name_length])
            fields.first_of_name = known->first_of_name;
    }
    fields.name = strndup(text, name_length);
    fields.declarations = strdup(text);
    fields.source = fields.source ?: strdup(source);
    struct definition *added =
        fields.name && fields.declarations && fields.source ? malloc(sizeof *added) : NULL;
    if (!added)
        return NULL;
    fields.first_of_name = fields.first_of_name ?: added;
    *added = fields;
    return syncd_inspector.definitions = added;
}

void track_kernel(struct object fields, const char *declarations, handle program, handle original) {
    if (!syncd_inspector.rules ||
        !(fields.arguments = calloc(fields.argument_count + 1, sizeof *fields.arguments)))
        return;
    char *source = is_debugging() ? source_of(program) : NULL;
    lock_table();
    fields.definition = define(declarations, source ?: "", fields.site);
    struct object *from = find_object(original);
    if (from && from->argument_count == fields.argument_count)
        memcpy(fields.arguments, from->arguments, from->argument_count * sizeof *from->arguments);
    unlock_table();
    free(source);
    if (fields.definition)
        track_object(fields, NULL);
    else
        free(fields.arguments);
}

void set_argument(handle held, cl_uint index, size_t size, const void *value, bool is_svm) {
    if (!syncd_inspector.rules)
        return;
    struct argument argument = {.is_set = true, .has_value = value != NULL, .size = size};
    void *address = NULL;
    if (value && size <= sizeof argument.value)
        memcpy(argument.value, value, size);
    if (size == sizeof address)
        memcpy(&address, argument.value, sizeof address);
    lock_table();
    struct object *kernel = find_object(held);
    struct object *memory = !address ? NULL : is_svm ? find_memory(address) : find_object(address);
    if (kernel && index < kernel->argument_count) {
        if (memory && memory->id && is_svm == (memory->kind == OBJECT_SVM)) {
            argument.memory = memory->handle;
            argument.id = memory->id;
            argument.offset = WORD(address) - WORD(memory->handle);
            memory->definition = kernel->definition;
            memory->position = index;
        }
        kernel->arguments[index] = argument;
    }
    unlock_table();
}
