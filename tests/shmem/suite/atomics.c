#include "suite.h"

/* Each step checks what the one before has left. The word after the target must never change. */
#define NBI(CALL, name, operation, ...) (CALL(name, operation, &old, __VA_ARGS__), shmem_quiet(), shmem_ctx_quiet(reversed), old)
#define THEN(step) (step, shmem_fence(), shmem_ctx_fence(reversed))
#define END(T, last)                                                                                         \
    settle();                                                                                                \
    CHECK(word[0] == (T)(last) && word[1] == 0);

#define EXTENDED_STEPS(CALL, name, T)                                                                        \
    {                                                                                                        \
        static T word[2];                                                                                    \
        T old;                                                                                               \
        THEN(CALL(name, atomic_set, word, (T)1.5));                                                          \
        CHECK(CALL(name, atomic_fetch, (const T *)word) == (T)1.5);                                          \
        CHECK(CALL(name, atomic_swap, word, (T)-2) == (T)1.5);                                               \
        CHECK(NBI(CALL, name, atomic_swap_nbi, word, (T)3) == (T)-2);                                        \
        CHECK(NBI(CALL, name, atomic_fetch_nbi, word) == 3);                                                 \
        END(T, 3)                                                                                            \
    }
#define X(name, T) TEST(swaps_of_##name){EVERY_WAY(EXTENDED_STEPS, name, T)}
AMO_TYPES(X) FLOATS(X)
#undef X

#define STANDARD_STEPS(CALL, name, T)                                                                        \
    {                                                                                                        \
        static T word[2];                                                                                    \
        T old;                                                                                               \
        THEN(CALL(name, atomic_add, word, (T)-2));                                                           \
        CHECK(CALL(name, atomic_compare_swap, word, 5, 9) == (T)-2);                                         \
        CHECK(CALL(name, atomic_compare_swap, word, (T)-2, (T)-1) == (T)-2);                                 \
        THEN(CALL(name, atomic_inc, word));                                                                  \
        CHECK(CALL(name, atomic_fetch_inc, word) == 0);                                                      \
        CHECK(CALL(name, atomic_fetch_add, word, 10) == 1);                                                  \
        CHECK(NBI(CALL, name, atomic_fetch_inc_nbi, word) == 11);                                            \
        CHECK(NBI(CALL, name, atomic_fetch_add_nbi, word, 8) == 12);                                         \
        CHECK(NBI(CALL, name, atomic_compare_swap_nbi, word, 20, 30) == 20);                                 \
        END(T, 30)                                                                                           \
    }
#define X(name, T) TEST(arithmetic_on_##name){EVERY_WAY(STANDARD_STEPS, name, T)}
AMO_TYPES(X)
#undef X

#define BITWISE_STEPS(CALL, name, T)                                                                         \
    {                                                                                                        \
        static T word[2] = {0x0F};                                                                           \
        T old;                                                                                               \
        THEN(CALL(name, atomic_or, word, 0x3C));                                                             \
        THEN(CALL(name, atomic_and, word, 0xF6));                                                            \
        THEN(CALL(name, atomic_xor, word, 0x55));                                                            \
        CHECK(CALL(name, atomic_fetch_or, word, 0x0A) == 0x63);                                              \
        CHECK(CALL(name, atomic_fetch_and, word, 0x3E) == 0x6B);                                             \
        CHECK(CALL(name, atomic_fetch_xor, word, 0x0F) == 0x2A);                                             \
        CHECK(NBI(CALL, name, atomic_fetch_or_nbi, word, 0x44) == 0x25);                                     \
        CHECK(NBI(CALL, name, atomic_fetch_and_nbi, word, 0xCF) == 0x65);                                    \
        CHECK(NBI(CALL, name, atomic_fetch_xor_nbi, word, (T)-1) == 0x45);                                   \
        END(T, ~0x45)                                                                                        \
    }
#define X(name, T) TEST(bitwise_on_##name){EVERY_WAY(BITWISE_STEPS, name, T)}
BITWISE_TYPES(X)
#undef X

#define OLD_SWAPS(CALL, name, T)                                                                             \
    {                                                                                                        \
        static T word[2];                                                                                    \
        THEN(CALL(name, set, word, 4));                                                                      \
        CHECK(CALL(name, swap, word, 6) == 4 && CALL(name, fetch, word) == 6);                               \
        END(T, 6)                                                                                            \
    }
#define X(name, T) TEST(deprecated_swaps_of_##name){OLD_SWAPS(TYPED, name, T) OLD_SWAPS(GENERIC, name, T)}
AMO_TYPES(X) FLOATS(X)
#undef X

#define OLD_SUMS(CALL, name, T)                                                                              \
    {                                                                                                        \
        static T word[2];                                                                                    \
        THEN(CALL(name, add, word, 4)), THEN(CALL(name, inc, word));                                         \
        CHECK(CALL(name, finc, word) == 5 && CALL(name, fadd, word, 3) == 6);                                \
        CHECK(CALL(name, cswap, word, 9, -1) == 9);                                                          \
        END(T, -1)                                                                                           \
    }
#define X(name, T) TEST(deprecated_arithmetic_on_##name){OLD_SUMS(TYPED, name, T) OLD_SUMS(GENERIC, name, T)}
AMO_TYPES(X)

/* The owner, its neighbours and other hosts draw tickets from one word. The owner goes on until all are done. */
TEST(no_ticket_is_drawn_twice) {
    static long word, finished, totals[2];
    static unsigned long sum;
    long drawn = 0;
    for (; me == 0 ? shmem_atomic_fetch(&finished, 0) < pes - 1 : drawn < rounds; drawn++)
        sum += (unsigned long)shmem_atomic_fetch_inc(&word, 0);
    shmem_atomic_inc(&finished, 0);
    totals[0] = drawn, totals[1] = (long)sum;
    shmem_sum_reduce(SHMEM_TEAM_WORLD, totals, totals, 2);
    CHECK(shmem_g(&word, 0) == totals[0] && totals[1] == totals[0] * (totals[0] - 1) / 2);
}
