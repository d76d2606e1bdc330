/* What Rust cannot say: long double, and a variable list of arguments. */
#include <pshmem.h>
#include <string.h>

#define ALIAS(name) extern __typeof__(p##name) name __attribute__((weak, alias("p" #name)))

void pshmem_pcontrol(int level, ...) { (void)level; }
ALIAS(shmem_pcontrol);

/* LongDouble in Rust. */
typedef struct {
    uint64_t words[2];
} bits;
_Static_assert(sizeof(bits) == sizeof(long double), "a long double has 16 bytes");

static bits to_bits(long double value) {
    bits result;
    memcpy(&result, &value, sizeof result);
    return result;
}

static long double from_bits(bits value) {
    long double result;
    memcpy(&result, &value, sizeof result);
    return result;
}

void doorbell_shmem_longdouble_p(long double *, bits, int);
void doorbell_shmem_ctx_longdouble_p(shmem_ctx_t, long double *, bits, int);
bits doorbell_shmem_longdouble_g(const long double *, int);
bits doorbell_shmem_ctx_longdouble_g(shmem_ctx_t, const long double *, int);

void pshmem_longdouble_p(long double *dest, long double value, int pe) {
    doorbell_shmem_longdouble_p(dest, to_bits(value), pe);
}
void pshmem_ctx_longdouble_p(shmem_ctx_t ctx, long double *dest, long double value, int pe) {
    doorbell_shmem_ctx_longdouble_p(ctx, dest, to_bits(value), pe);
}
long double pshmem_longdouble_g(const long double *source, int pe) {
    return from_bits(doorbell_shmem_longdouble_g(source, pe));
}
long double pshmem_ctx_longdouble_g(shmem_ctx_t ctx, const long double *source, int pe) {
    return from_bits(doorbell_shmem_ctx_longdouble_g(ctx, source, pe));
}
ALIAS(shmem_longdouble_p);
ALIAS(shmem_ctx_longdouble_p);
ALIAS(shmem_longdouble_g);
ALIAS(shmem_ctx_longdouble_g);

bits doorbell_long_double_sum(bits a, bits b) { return to_bits(from_bits(a) + from_bits(b)); }
bits doorbell_long_double_product(bits a, bits b) { return to_bits(from_bits(a) * from_bits(b)); }
_Bool doorbell_long_double_is_less(bits a, bits b) { return from_bits(a) < from_bits(b); }
