/* Puts, gets, signals and their order. */
#include "suite.h"

/* PUT, GET and the others name one family's calls. The array's last element must never change. */
#define BLOCKS(CALL, name, T, PUT, PUT_NBI, GET, GET_NBI, SIGNAL, SIGNAL_NBI)                                \
    {                                                                                                        \
        static T theirs[9];                                                                                  \
        static uint64_t arrived;                                                                             \
        const T ours[] = {(T)(me + 1), 2, 3, 4, 5, 6, 7, 8};                                                 \
        T back[5] = {0};                                                                                     \
        CALL(name, PUT, theirs, ours, 2);                                                                    \
        CALL(name, PUT_NBI, theirs + 2, ours + 2, 2);                                                        \
        CALL(name, SIGNAL, theirs + 4, ours + 4, 2, &arrived, 5, SHMEM_SIGNAL_SET);                          \
        shmem_fence(), shmem_ctx_fence(reversed);                                                            \
        CALL(name, SIGNAL_NBI, theirs + 6, ours + 6, 2, &arrived, 2, SHMEM_SIGNAL_ADD);                      \
        CHECK(shmem_signal_wait_until(&arrived, SHMEM_CMP_GT, 5) == 7 && shmem_signal_fetch(&arrived) == 7); \
        for (int i = 0; i < 9; i++) CHECK(theirs[i] == (T)(i == 0 ? previous + 1 : (i + 1) % 9));            \
        settle();                                                                                            \
        CALL(name, GET, back, theirs, 2);                                                                    \
        CHECK(back[0] == (T)(me + 1) && back[1] == 2 && back[2] == 0);                                       \
        CALL(name, GET_NBI, back + 2, theirs + 5, 2);                                                        \
        shmem_quiet(), shmem_ctx_quiet(reversed);                                                            \
        CHECK(back[2] == 6 && back[3] == 7 && back[4] == 0);                                                 \
    }

#define STRIDES(CALL, name, T, IPUT, IGET)                                                                   \
    {                                                                                                        \
        static T theirs[8];                                                                                  \
        T ours[] = {1, 2, 3, 4, 5}, back[5] = {0};                                                           \
        CALL(name, IPUT, theirs, ours, 3, 2, 3);                                                             \
        ours[4] = 0;                                                                                         \
        settle();                                                                                            \
        for (int i = 0; i < 8; i++) CHECK(theirs[i] == (T)(i % 3 ? 0 : i / 3 * 2 + 1));                      \
        CALL(name, IGET, back, theirs, 2, 3, 3);                                                             \
        for (int i = 0; i < 5; i++) CHECK(back[i] == (T)(i % 2 ? 0 : i + 1));                                \
    }

#define TYPED_STEPS(CALL, name, T)                                                                           \
    BLOCKS(CALL, name, T, put, put_nbi, get, get_nbi, put_signal, put_signal_nbi)                            \
    STRIDES(CALL, name, T, iput, iget) {                                                                     \
        static T theirs[2];                                                                                  \
        CALL(name, p, theirs, (T)(-100.25L / 3 + 70 + me));                                                  \
        settle();                                                                                            \
        CHECK(theirs[0] == (T)(-100.25L / 3 + 70 + previous) && theirs[1] == 0);                             \
        CHECK(CALL(name, g, (const T *)theirs) == (T)(-100.25L / 3 + 70 + me));                              \
    }
#define X(name, T) TEST(rma_of_##name){EVERY_WAY(TYPED_STEPS, name, T)}
RMA_TYPES(X)
#undef X

#define SIZED_BLOCKS(CALL, N, T) BLOCKS(CALL, , T, put##N, put##N##_nbi, get##N, get##N##_nbi, put##N##_signal, put##N##_signal_nbi)
#define WITH_CTX(name, operation, ...) shmem_ctx_##operation(reversed, __VA_ARGS__, next_reversed)
#define X(N, T)                                                                                              \
    TEST(rma_of_size_##N){SIZED_BLOCKS(GENERIC, N, T) SIZED_BLOCKS(WITH_CTX, N, T)                           \
                              STRIDES(GENERIC, , T, iput##N, iget##N) STRIDES(WITH_CTX, , T, iput##N, iget##N)}
SIZES(X)

TEST(rma_of_bytes){SIZED_BLOCKS(GENERIC, mem, char) SIZED_BLOCKS(WITH_CTX, mem, char)}

static void round_trip(unsigned char *theirs, size_t len) {
    static uint64_t arrived;
    unsigned char *ours = malloc(len + 1);
    fill(ours, len, me);
    memset(theirs - 1, 0, len + 2), arrived = 0;
    settle();
    shmem_putmem_signal(theirs, ours, len, &arrived, 1, SHMEM_SIGNAL_SET, next);
    memset(ours, 0, len + 1);
    shmem_signal_wait_until(&arrived, SHMEM_CMP_EQ, 1);
    CHECK(has_pattern(theirs, len, previous) && theirs[-1] == 0 && theirs[len] == 0);
    settle();
    shmem_getmem(ours, theirs, len, next);
    CHECK(has_pattern(ours, len, me) && ours[len] == 0);
    free(ours);
    settle();
}

/* The longest crosses two of the boundaries at which memory is registered. */
TEST(every_length_arrives_in_the_heap_and_in_globals) {
    static unsigned char global[5 << 20];
    const size_t lengths[] = {0, 1, 3, 8, 95, 96, 97, 8191, 8193, 70001, sizeof global - 4};
    unsigned char *heap = shmem_malloc(sizeof global);
    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        round_trip(heap + 3, lengths[i]);
        round_trip(global + 3, lengths[i]);
    }
    shmem_free(heap);
}

TEST(a_symmetric_buffer_can_be_the_local_side) {
    enum { LEN = 300000 };
    unsigned char *first = shmem_malloc(LEN), *second = shmem_malloc(LEN);
    fill(first, LEN, me);
    shmem_putmem_nbi(second, first, LEN, next);
    settle();
    shmem_getmem_nbi(first, second, LEN, previous);
    shmem_quiet();
    CHECK(has_pattern(first, LEN, (previous + pes - 1) % pes));
    shmem_free(first), shmem_free(second);
}

TEST(nothing_needs_no_address) {
    shmem_putmem(NULL, NULL, 0, next);
    shmem_long_get_nbi(NULL, NULL, 0, next);
    shmem_int_iput(NULL, NULL, 2, 2, 0, next);
    CHECK(shmem_int_sum_reduce(SHMEM_TEAM_WORLD, NULL, NULL, 0) == 0);
    CHECK(shmem_broadcastmem(SHMEM_TEAM_WORLD, NULL, NULL, 0, 0) == 0);
    CHECK(shmem_collectmem(SHMEM_TEAM_WORLD, NULL, NULL, 0) == 0);
    CHECK(shmem_alltoallmem(SHMEM_TEAM_WORLD, NULL, NULL, 0) == 0);
}

TEST(a_constant_can_be_read) {
    static const long table[] = {11, 22};
    static long sum;
    CHECK(shmem_g(&table[1], next) == 22 && shmem_addr_accessible(table, next));
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &sum, table, 1);
    CHECK(sum == 11 * pes);
}

TEST(more_short_puts_than_can_be_under_way_all_arrive) {
    enum { COUNT = 10000 };
    long *words = shmem_calloc(COUNT, sizeof *words), *back = calloc(COUNT, sizeof *back);
    for (long i = 0; i < COUNT; i++) shmem_p(&words[i], i + me, next);
    settle();
    for (long i = 0; i < COUNT; i++) shmem_get_nbi(&back[i], &words[i], 1, next);
    shmem_quiet();
    for (long i = 0; i < COUNT; i++) CHECK(words[i] == i + previous && back[i] == i + me);
    free(back), shmem_free(words);
}

/* The flag is cleared at once, so a store that is made twice would show too. */
TEST(a_flag_after_a_fence_implies_the_payload) {
    static unsigned char payload[20000];
    static long flag, credit;
    unsigned char ours[sizeof payload];
    for (long round = 1; round <= rounds; round++) {
        size_t len = (size_t)round * 997 % sizeof payload;
        fill(ours, len, (int)round);
        shmem_putmem_nbi(payload, ours, len, next);
        shmem_fence();
        round % 2 ? shmem_putmem(&flag, &round, sizeof round, next) : shmem_atomic_set(&flag, round, next);
        shmem_wait_until(&flag, SHMEM_CMP_NE, 0);
        CHECK(flag == round);
        flag = 0;
        CHECK(has_pattern(payload, len, (int)round));
        shmem_quiet();
        shmem_atomic_inc(&credit, previous);
        shmem_wait_until(&credit, SHMEM_CMP_GE, round);
    }
}

TEST(quiet_makes_a_put_visible_to_a_third_pe) {
    static long value, told;
    for (long round = 1; round <= rounds; round++) {
        shmem_p(&value, round, (me + 2) % pes);
        shmem_quiet();
        shmem_p(&told, round, next);
        shmem_wait_until(&told, SHMEM_CMP_GE, round);
        CHECK(shmem_atomic_fetch(&value, next) >= round);
    }
}

/* The odd PEs make no call at all, and neither do the even ones after their last put. */
TEST(accesses_complete_while_both_sides_compute) {
    static volatile long stage;
    static long counter, secret = 77;
    if (me % 2 == 1) {
        while (stage == 0) usleep(100);
        CHECK(counter == 100);
        shmem_long_p((long *)&stage, 1, previous);
    } else if (me + 1 < pes) {
        for (long i = 0; i < 100; i++) CHECK(shmem_atomic_fetch_inc(&counter, next) == i && shmem_g(&secret, next) == 77);
        for (long i = 0; i < 100; i++) shmem_p(&secret, i, next);
        shmem_long_p((long *)&stage, 1, next);
        while (stage == 0) usleep(100);
    }
}
