#include "suite.h"

#define WATCHED_TYPES(X) AMO_TYPES(X) X(short, short) X(ushort, unsigned short)
#define BY_TYPE(name, operation, ...) shmem_##name##_##operation(__VA_ARGS__)
#define BY_SELECTION(name, operation, ...) shmem_##operation(__VA_ARGS__)

/* With -1, which is the least or the greatest value. */
#define SINGLE_STEPS(CALL, name, T)                                                                          \
    {                                                                                                        \
        static T word;                                                                                       \
        const int is_signed = (T)-1 < (T)1;                                                                  \
        shmem_p(&word, (T)-1, next);                                                                         \
        CALL(name, wait_until, &word, is_signed ? SHMEM_CMP_LT : SHMEM_CMP_GT, 0);                           \
        for (int equal = 0; equal < 2; equal++) {                                                            \
            const T value = equal ? (T)-1 : 1;                                                               \
            const int less = !equal && is_signed, greater = !equal && !is_signed;                            \
            CHECK(CALL(name, test, &word, SHMEM_CMP_EQ, value) == equal);                                    \
            CHECK(CALL(name, test, &word, SHMEM_CMP_NE, value) == !equal);                                   \
            CHECK(CALL(name, test, &word, SHMEM_CMP_LT, value) == less);                                     \
            CHECK(CALL(name, test, &word, SHMEM_CMP_GE, value) == !less);                                    \
            CHECK(CALL(name, test, &word, SHMEM_CMP_GT, value) == greater);                                  \
            CHECK(CALL(name, test, &word, SHMEM_CMP_LE, value) == !greater);                                 \
        }                                                                                                    \
    }
#define X(name, T) TEST(waiting_for_one_##name){SINGLE_STEPS(BY_TYPE, name, T) SINGLE_STEPS(BY_SELECTION, name, T)}
WATCHED_TYPES(X)
#undef X

/* Words 1 and 3 come to meet the condition, and word 3 is left out. */
#define ARRAY_STEPS(CALL, name, T, V, wanted)                                                                \
    {                                                                                                        \
        static T words[4];                                                                                   \
        T sevens[] = {9, 7, 9, 7};                                                                           \
        const int last_out[] = {0, 0, 0, 1}, only_second[] = {1, 0, 1, 1}, none[] = {1, 1, 1, 1};            \
        size_t found[4];                                                                                     \
        CHECK(CALL(name, test_any##V, words, 4, NULL, SHMEM_CMP_EQ, wanted) == SIZE_MAX);                    \
        CHECK(CALL(name, test_some##V, words, 4, found, NULL, SHMEM_CMP_EQ, wanted) == 0);                   \
        CHECK(CALL(name, wait_until_any##V, words, 4, none, SHMEM_CMP_EQ, wanted) == SIZE_MAX);              \
        CHECK(CALL(name, wait_until_some##V, words, 0, found, NULL, SHMEM_CMP_EQ, wanted) == 0);             \
        CHECK(CALL(name, test_all##V, words, 0, NULL, SHMEM_CMP_EQ, wanted) == 1);                           \
        settle();                                                                                            \
        shmem_p(&words[3], sevens[3], next), shmem_fence(), shmem_p(&words[1], sevens[1], next);             \
        CHECK(CALL(name, wait_until_any##V, words, 4, last_out, SHMEM_CMP_EQ, wanted) == 1);                 \
        CALL(name, wait_until_all##V, words, 4, only_second, SHMEM_CMP_EQ, wanted);                          \
        CHECK(CALL(name, wait_until_some##V, words, 4, found, NULL, SHMEM_CMP_EQ, wanted) == 2);             \
        CHECK(found[0] + found[1] == 4 && found[0] * found[1] == 3);                                         \
        CHECK(CALL(name, test_some##V, words, 4, found, last_out, SHMEM_CMP_EQ, wanted) == 1 && *found == 1); \
        CHECK(CALL(name, test_any##V, words, 4, last_out, SHMEM_CMP_EQ, wanted) == 1);                       \
        CHECK(CALL(name, test_all##V, words, 4, only_second, SHMEM_CMP_EQ, wanted) == 1);                    \
        CHECK(CALL(name, test_all##V, words, 4, last_out, SHMEM_CMP_EQ, wanted) == 0);                       \
    }
#define BOTH_FORMS(CALL, name, T) ARRAY_STEPS(CALL, name, T, , 7) ARRAY_STEPS(CALL, name, T, _vector, sevens)
#define X(name, T) TEST(waiting_for_several_##name){BOTH_FORMS(BY_TYPE, name, T) BOTH_FORMS(BY_SELECTION, name, T)}
WATCHED_TYPES(X)
#undef X

TEST(waiting_for_all_outlasts_the_last) {
    static int words[3];
    for (int i = 0; i < 3; i++) usleep(me % 2 * 3000), shmem_atomic_set(&words[2 - i], 1, next);
    shmem_wait_until_all(words, 3, NULL, SHMEM_CMP_EQ, 1);
    CHECK(words[0] + words[1] + words[2] == 3);
}

TEST(a_series_of_waits_for_any_finds_every_word) {
    static int words[5];
    unsigned seen = 0;
    for (int i = 0; i < 1000; i++) seen |= 1u << shmem_wait_until_any(words, 5, NULL, SHMEM_CMP_EQ, 0);
    CHECK(seen == 31);
}

TEST(deprecated_waits) {
#define WAIT(T, ...)                                                                                         \
    {                                                                                                        \
        static T word = 1;                                                                                   \
        shmem_p(&word, 2, next);                                                                             \
        __VA_ARGS__;                                                                                         \
        CHECK(word == 2);                                                                                    \
    }
#define X(name, T) WAIT(T, shmem_##name##_wait(&word, 1))
    WATCHED_TYPES(X)
    WAIT(long, shmem_wait(&word, 1))
    WAIT(long, (shmem_wait_until)(&word, _SHMEM_CMP_EQ, 2))
}
