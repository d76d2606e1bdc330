#include "suite.h"

#include <complex.h>

enum { MAX_PES = 64 };
static long sync_array[SHMEM_SYNC_SIZE];

/* The ways to call a collective on all PEs. */
#define ON_TYPE(name, operation, ...) CHECK(shmem_##name##_##operation(SHMEM_TEAM_WORLD, __VA_ARGS__) == 0)
#define ON_SELECTION(name, operation, ...) CHECK(shmem_##operation(SHMEM_TEAM_WORLD, __VA_ARGS__) == 0)
#define ON_BYTES(name, operation, ...) CHECK(shmem_##operation##mem(SHMEM_TEAM_WORLD, __VA_ARGS__) == 0)
#define ON_SET(bits, operation, ...) shmem_##operation##bits(__VA_ARGS__, 0, 0, pes, sync_array)

#define MOVES(CALL, name, T, fills_root)                                                                     \
    {                                                                                                        \
        static T from[3 * MAX_PES], to[3 * MAX_PES];                                                         \
        for (int i = 0; i < 3 * pes; i++) from[i] = (T)((me * 7 + i) % 100 + 1);                             \
        CALL(name, broadcast, to, from, 2, pes - 1);                                                         \
        CHECK(to[1] == (T)(fills_root || me != pes - 1 ? ((pes - 1) * 7 + 1) % 100 + 1 : 0) && to[2] == 0);  \
        CALL(name, fcollect, to, from, 2);                                                                   \
        for (int i = 0; i < 2 * pes; i++) CHECK(to[i] == (T)((i / 2 * 7 + i % 2) % 100 + 1));                \
        CALL(name, collect, to, from, (size_t)me % 3);                                                       \
        for (int pe = 0, at = 0; pe < pes; pe++)                                                             \
            for (int i = 0; i < pe % 3; i++) CHECK(to[at++] == (T)((pe * 7 + i) % 100 + 1));                 \
        CALL(name, alltoall, to, from, 2);                                                                   \
        for (int i = 0; i < 2 * pes; i++) CHECK(to[i] == (T)((i / 2 * 7 + 2 * me + i % 2) % 100 + 1));       \
        memset(to, 0, sizeof to);                                                                            \
        CALL(name, alltoalls, to, from, 3, 2, 1);                                                            \
        for (int i = 0; i < 3 * pes; i++) CHECK(to[i] == (T)(i % 3 ? 0 : (i / 3 * 7 + 2 * me) % 100 + 1));   \
    }
#define X(name, T) TEST(collectives_of_##name){MOVES(ON_TYPE, name, T, 1) MOVES(ON_SELECTION, name, T, 1)}
RMA_TYPES(X)
#undef X
TEST(collectives_of_bytes){MOVES(ON_BYTES, , char, 1)}
TEST(deprecated_collectives){MOVES(ON_SET, 32, int32_t, 0) MOVES(ON_SET, 64, int64_t, 0)}

#define REDUCE_TYPE(name, operation) ON_TYPE(name, operation##_reduce, to, from, 19)
#define REDUCE_SELECTION(name, operation) ON_SELECTION(name, operation##_reduce, to, from, 19)
#define REDUCE_SET(name, operation) shmem_##name##_##operation##_to_all(to, from, 19, 0, 0, pes, work, sync_array)

/* `value` is what `pe` gives to element `i`, and `step` combines `a` and `b`. */
#define REDUCES(CALL, name, T, operation, value, step)                                                       \
    {                                                                                                        \
        __attribute__((unused)) static T from[19], to[20], work[19];                                         \
        for (int pe = me, i = 0; i < 19; i++) from[i] = (T)(value);                                          \
        CALL(name, operation);                                                                               \
        for (int i = 0; i < 19; i++) {                                                                       \
            T a = 0;                                                                                         \
            for (int pe = 0; pe < pes; pe++) {                                                               \
                const T b = (T)(value);                                                                      \
                a = pe == 0 ? b : (T)(step);                                                                 \
            }                                                                                                \
            CHECK(to[i] == a && to[19] == 0);                                                                \
        }                                                                                                    \
    }
#define MIXED (pe * 5 + i * 3) % 11 - 4
#define BITS(CALL, name, T)                                                                                  \
    REDUCES(CALL, name, T, and, MIXED, a & b) REDUCES(CALL, name, T, or, MIXED, a | b) REDUCES(CALL, name, T, xor, MIXED, a ^ b)
#define SUMS(CALL, name, T, unit)                                                                            \
    REDUCES(CALL, name, T, sum, (MIXED + 4) * unit, a + b) REDUCES(CALL, name, T, prod, (pe < 3 ? 2 + i % 3 : 1) * unit, a * b)
#define ORDERED(CALL, name, T)                                                                               \
    SUMS(CALL, name, T, 1) REDUCES(CALL, name, T, max, MIXED, a > b ? a : b) REDUCES(CALL, name, T, min, MIXED, a < b ? a : b)

#define X(name, T) TEST(reductions_of_##name){ORDERED(REDUCE_TYPE, name, T) ORDERED(REDUCE_SELECTION, name, T)}
RMA_TYPES(X)
#undef X
#define X(name, T) TEST(bitwise_reductions_of_##name){BITS(REDUCE_TYPE, name, T) BITS(REDUCE_SELECTION, name, T)}
BITWISE_TYPES(X) SMALL_BITWISE_TYPES(X) X(size, size_t)
#undef X
#define X(name, T)                                                                                           \
    TEST(reductions_of_##name){SUMS(REDUCE_TYPE, name, T, I) SUMS(REDUCE_SELECTION, name, T, I) SUMS(REDUCE_SET, name, T, I)}
X(complexf, float complex) X(complexd, double complex)
#undef X
#define X(name, T) TEST(deprecated_reductions_of_##name){ORDERED(REDUCE_SET, name, T) BITS(REDUCE_SET, name, T)}
SIGNED_TYPES(X) UNSIGNED_TYPES(X) X(short, short) X(uchar, unsigned char) X(ushort, unsigned short)
#undef X
#define X(name, T) TEST(deprecated_reductions_of_##name){ORDERED(REDUCE_SET, name, T)}
FLOATS(X) X(longdouble, long double)

TEST(long_reductions_work_in_place_too) {
    const size_t counts[] = {2047, 2049, 200003};
    long *from = shmem_malloc(200003 * sizeof *from), *to = shmem_malloc(200004 * sizeof *to);
    for (int c = 0; c < 3; c++) {
        for (size_t i = 0; i < counts[c]; i++) from[i] = (long)i * (me + 1);
        to[counts[c]] = -1;
        shmem_sum_reduce(SHMEM_TEAM_WORLD, to, from, counts[c]);
        shmem_max_reduce(SHMEM_TEAM_WORLD, from, from, counts[c]);
        for (size_t i = 0; i < counts[c]; i++) CHECK(to[i] == (long)i * pes * (pes + 1) / 2 && from[i] == (long)i * pes);
        CHECK(to[counts[c]] == -1);
    }
    shmem_free(from), shmem_free(to);
}

TEST(every_pe_gets_the_same_bits_from_a_reduction) {
    static double values[3], results[2][3], theirs[2][3];
    values[0] = 1.0 / (3 + me * me * me), values[1] = me % 2 ? 0.0 : -0.0, values[2] = me % 2 ? __builtin_nan("") : me;
    shmem_sum_reduce(SHMEM_TEAM_WORLD, results[0], values, 2);
    shmem_max_reduce(SHMEM_TEAM_WORLD, results[1], values, 3);
    shmem_sync_all();
    shmem_getmem(theirs, results, sizeof results, next);
    CHECK(memcmp(theirs, results, sizeof results) == 0);
}

TEST(long_blocks_reach_every_pe_from_every_root) {
    const size_t lengths[] = {257, 300001};
    unsigned char *from = shmem_malloc(300001 * (size_t)pes), *to = shmem_malloc(300001 * (size_t)pes);
    for (int l = 0; l < 2; l++) {
        const size_t len = lengths[l];
        for (int pe = 0; pe < pes; pe++) fill(from + pe * len, len, me + 3 * pe);
        for (int root = 0; root < pes; root++) {
            shmem_broadcastmem(SHMEM_TEAM_WORLD, to, from, len, root);
            CHECK(has_pattern(to, len, root));
        }
        shmem_alltoallmem(SHMEM_TEAM_WORLD, to, from, len);
        for (int pe = 0; pe < pes; pe++) CHECK(has_pattern(to + pe * len, len, pe + 3 * me));
        shmem_collectmem(SHMEM_TEAM_WORLD, to, from, len - (size_t)me);
        for (size_t pe = 0, at = 0; pe < (size_t)pes; at += len - pe++) CHECK(has_pattern(to + at, len - pe, (int)pe));
    }
    shmem_free(from), shmem_free(to);
}

/* Each round, another PE is late. */
TEST(nobody_leaves_a_barrier_early) {
    static int arrivals[2];
    for (int round = 0; round < rounds; round++) {
        if (round % pes == me && round < 5 * pes) usleep(300);
        for (int pe = 0; pe < pes; pe++) shmem_atomic_inc(&arrivals[round % 2], pe);
        switch (round % 5) {
        case 0: shmem_barrier_all(); break;
        case 1: shmem_barrier(0, 0, pes, sync_array); break;
        case 2: shmem_quiet(), shmem_sync(0, 0, pes, sync_array); break;
        case 3: shmem_quiet(), shmem_sync(SHMEM_TEAM_WORLD); break;
        default: shmem_quiet(), shmem_sync_all();
        }
        CHECK(shmem_atomic_fetch(&arrivals[round % 2], me) == (round / 2 + 1) * pes);
    }
    for (int i = 0; i < SHMEM_SYNC_SIZE; i++) CHECK(sync_array[i] == SHMEM_SYNC_VALUE);
}

TEST(two_active_sets_work_side_by_side) {
    static int value, sum, work[SHMEM_REDUCE_MIN_WRKDATA_SIZE], from_root = -1;
    const int start = me % 2, size = (pes - start + 1) / 2;
    value = me;
    shmem_int_sum_to_all(&sum, &value, 1, start, 1, size, work, sync_array);
    shmem_broadcast32(&from_root, &value, 1, size - 1, start, 1, size, sync_array);
    const int root = start + 2 * (size - 1);
    CHECK(sum == size * (start + root) / 2 && from_root == (me == root ? -1 : root));
}
