// Memory is read in tiles of four vectors for each of SHARERS work-items, laid out so that
// neighbours touch neighbouring addresses. They take one tile in each round, and go back to the
// first after the last. `length` counts vectors, and is a whole number of tiles.
#define T VECTOR(float)
// With four STREAMS, each of the four vectors comes from its own quarter of the memory.
#define STREAM_LENGTH (length / STREAMS)
#define STEP (4 * SHARERS / STREAMS)
#define APART (STREAMS == 1 ? SHARERS : STREAM_LENGTH)

#define FOR_EACH_ROUND(first) \
    UNROLL(ROUNDS_UNROLLED) \
    for (uint round = 0, at = (first); round < rounds; \
         round++, at = at + STEP == STREAM_LENGTH ? 0 : at + STEP)

#define READ_TILES(data, first) \
    T a = 0, b = 0, c = 0, d = 0; \
    FOR_EACH_ROUND(first) { \
        a += (data)[at]; \
        b += (data + APART)[at]; \
        c += (data + 2 * APART)[at]; \
        d += (data + 3 * APART)[at]; \
    } \
    hand_in(sums, ADD_LANES(AS_COUNTS(a + b + c + d)))

#if defined(IN_GLOBAL)

// Each work-group starts where the one before it ends.
#define OWN_TILE ((uint)get_group_id(0) * rounds % (STREAM_LENGTH / STEP) * STEP)

KERNEL(read_global)(global uint *sums, global const T *restrict data, uint length, uint rounds)
{
    READ_TILES(data + get_local_id(0), OWN_TILE);
}

KERNEL(write_global)(global uint *sums, global T *restrict data, uint length, uint rounds,
                     float value)
{
    FOR_EACH_ROUND(OWN_TILE) {
        UNROLL(4)
        for (int i = 0; i < 4; i++)
            (data + get_local_id(0) + i * APART)[at] = value + i;
    }
}

#elif defined(IN_LOCAL)

KERNEL(read_local)(global uint *sums, global const T *source, uint length, uint rounds,
                   local T *data)
{
    for (uint i = get_local_id(0); i < length; i += SHARERS)
        data[i] = source[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    READ_TILES(data + get_local_id(0), 0);
}

#else

// The index is not known when compiling, so the array is real memory and not a set of registers.
KERNEL(read_private)(global uint *sums, global const T *source, uint length, uint rounds)
{
    T data[LENGTH];
    for (uint i = 0; i < length; i++)
        data[i] = source[i] + (float)(get_global_id(0) & 1);
    READ_TILES(data, 0);
}

#endif
