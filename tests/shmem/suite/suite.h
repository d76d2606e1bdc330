/* Every test runs on all PEs, for any number of them, with a barrier before and after. */
#define _GNU_SOURCE
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern int me, pes, next, previous;

/* How often races are repeated, which SUITE_ROUNDS sets. */
extern int rounds;

/* A context on a team of all PEs in reverse, and the next PE's number there. */
extern shmem_ctx_t reversed;
extern int next_reversed;

void add_test(const char *name, void (*test)(void));

#define TEST(name)                                                                                           \
    static void name(void);                                                                                  \
    __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); }                     \
    static void name(void)

#define CHECK(condition)                                                                                     \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            fprintf(stderr, "%s:%d: PE %d in %s: %s\n", __FILE__, __LINE__, me, __func__, #condition);       \
            exit(1);                                                                                         \
        }                                                                                                    \
    } while (0)

/* The standard's tables, copied apart from the library's. */
#define FLOATS(X) X(float, float) X(double, double)
#define SIGNED_TYPES(X) X(int, int) X(long, long) X(longlong, long long)
#define UNSIGNED_TYPES(X) X(uint, unsigned) X(ulong, unsigned long) X(ulonglong, unsigned long long)
#define BITWISE_TYPES(X) UNSIGNED_TYPES(X) X(int32, int32_t) X(int64, int64_t) X(uint32, uint32_t) X(uint64, uint64_t)
#define AMO_TYPES(X) SIGNED_TYPES(X) BITWISE_TYPES(X) X(size, size_t) X(ptrdiff, ptrdiff_t)
#define SMALL_BITWISE_TYPES(X)                                                                               \
    X(uchar, unsigned char) X(ushort, unsigned short)                                                        \
    X(int8, int8_t) X(int16, int16_t) X(uint8, uint8_t) X(uint16, uint16_t)
#define RMA_TYPES(X)                                                                                         \
    AMO_TYPES(X) SMALL_BITWISE_TYPES(X) FLOATS(X)                                                            \
    X(longdouble, long double) X(char, char) X(schar, signed char) X(short, short)
#define SIZES(X) X(8, uint8_t) X(16, uint16_t) X(32, uint32_t) X(64, uint64_t) X(128, long double)

/* The four ways to call an operation on the next PE. */
#define TYPED(name, operation, ...) shmem_##name##_##operation(__VA_ARGS__, next)
#define TYPED_CTX(name, operation, ...) shmem_ctx_##name##_##operation(reversed, __VA_ARGS__, next_reversed)
#define GENERIC(name, operation, ...) shmem_##operation(__VA_ARGS__, next)
#define GENERIC_CTX(name, operation, ...) shmem_##operation(reversed, __VA_ARGS__, next_reversed)
#define EVERY_WAY(steps, name, T)                                                                            \
    steps(TYPED, name, T) steps(TYPED_CTX, name, T) steps(GENERIC, name, T) steps(GENERIC_CTX, name, T)

static inline void settle(void) {
    shmem_ctx_quiet(reversed);
    shmem_barrier_all();
}

/* A byte that depends on a PE and on every bit of an offset. */
static inline unsigned char pattern(int pe, size_t offset) {
    return (unsigned char)(((offset + 1) * 0x9E3779B97F4A7C15u >> 56) + 37u * (unsigned)pe);
}

static inline void fill(unsigned char *bytes, size_t len, int pe) {
    for (size_t i = 0; i < len; i++) bytes[i] = pattern(pe, i);
}

static inline int has_pattern(const unsigned char *bytes, size_t len, int pe) {
    for (size_t i = 0; i < len; i++)
        if (bytes[i] != pattern(pe, i)) return 0;
    return 1;
}
