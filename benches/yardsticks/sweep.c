/* What one_sided.c leaves out, for any OpenSHMEM 1.4+ on two PEs: blocks, strides and collectives, with checked results.
 * Each figure runs for a fixed time, so it suits slow links too. Output: one "name value unit" line per figure. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST = 1 << 20, WINDOW = 64 };
static int me;
static long *from, *to, *work, *syncs, *verdict, *own, words, turn;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}
static void require(int holds, const char *what) { if (!holds) { fprintf(stderr, "wrong result: %s\n", what); shmem_global_exit(1); } }

/* Two collectives in a row synchronise two PEs, but for a broadcast, so four work arrays in turn will do. */
static long *sync_array(void) { return syncs + ++turn % 4 * SHMEM_SYNC_SIZE; }

static void put(void) { if (!me) shmem_long_put(to, own, words, 1), shmem_quiet(); }
static void get(void) { if (!me) shmem_long_get(own, from, words, 1); }
static void put_stream(void) { for (int i = 0; !me && i < WINDOW; i++) shmem_long_put_nbi(to + i * words, own, words, 1); shmem_quiet(); }
static void get_stream(void) { for (int i = 0; !me && i < WINDOW; i++) shmem_long_get_nbi(own + i * words, from, words, 1); shmem_quiet(); }
static void iput(void) { if (!me) shmem_long_iput(to, own, 2, 1, words, 1), shmem_quiet(); }
static void iget(void) { if (!me) shmem_long_iget(own, from, 1, 2, words, 1); }
static void fetch_add(void) { if (!me) shmem_long_atomic_fetch_add(to, 1, 1); }
static void add_stream(void) { for (int i = 0; !me && i < WINDOW; i++) shmem_long_atomic_add(to + i, 1, 1); shmem_quiet(); }
static void ping_pong(void) {
    if (me) shmem_long_wait_until(to, SHMEM_CMP_EQ, ++turn), shmem_long_p(to, turn, 0);
    else shmem_long_p(to, ++turn, 1), shmem_long_wait_until(to, SHMEM_CMP_EQ, turn);
}
static void barrier(void) { shmem_barrier_all(); }
static void set_barrier(void) { shmem_barrier(0, 0, 2, sync_array()); }
static void broadcast(void) { long *sync = sync_array(); shmem_broadcast64(to, from, words, turn % 2, 0, 0, 2, sync); }
static void sum(void) { shmem_long_sum_to_all(to, from, words, 0, 0, 2, work, sync_array()); }
static void fcollect(void) { shmem_fcollect64(to, from, words, 0, 0, 2, sync_array()); }
static void alltoall(void) { shmem_alltoall64(to, from, words, 0, 0, 2, sync_array()); }
static void allocate(void) { shmem_free(shmem_malloc(words * sizeof(long))); }

/* Doubles the calls until they take 20 ms. Afterwards `*result` is `expected` on PE `judge`, unless that is -1. */
static void measure(const char *name, void (*call)(void), long length, int judge, const long *result, long expected) {
    words = length;
    double time = 0;
    long calls = 2;
    memset(to, 0, 2 * MOST * sizeof *to);
    for (long i = 0; i < MOST; i++) own[i] = 7;
    for (*verdict = 0; shmem_barrier_all(), !*verdict; calls *= 2) {
        shmem_barrier_all();
        time = now();
        for (long i = 0; i < calls; i++) call();
        shmem_barrier_all();
        time = (now() - time) / calls;
        if (!me && calls > 4 && time * calls > 0.02) *verdict = 1, shmem_long_p(verdict, 1, 1);
    }
    require(me != judge || *result == expected, name);
    if (!me) printf("%s_%ld %.4g ns\n", name, length * 8, time * 1e9);
    shmem_barrier_all();
}

int main(void) {
    shmem_init();
    me = shmem_my_pe();
    from = shmem_malloc(2 * MOST * sizeof(long)), to = shmem_malloc(2 * MOST * sizeof(long)), own = malloc(MOST * sizeof(long));
    work = shmem_malloc(MOST * sizeof(long)), syncs = shmem_malloc(4 * SHMEM_SYNC_SIZE * sizeof(long)), verdict = shmem_malloc(sizeof(long));
    for (long i = 0; i < 2 * MOST; i++) from[i] = me + 1;
    for (long i = 0; i < 4 * SHMEM_SYNC_SIZE; i++) syncs[i] = SHMEM_SYNC_VALUE;

    const long lengths[] = {1, 37, 1500, 70001, MOST - 3};
    for (int i = 0; i < 5; i++) {
        const long n = lengths[i];
        measure("put", put, n, 1, &to[n - 1], 7);
        measure("get", get, n, 0, &own[n - 1], 2);
        if (n * WINDOW <= MOST) measure("put_stream", put_stream, n, 1, &to[WINDOW * n - 1], 7);
        if (n * WINDOW <= MOST) measure("get_stream", get_stream, n, 0, &own[WINDOW * n - 1], 2);
        measure("broadcast", broadcast, n, 0, &to[n - 1], 2);
        measure("sum", sum, n, 0, &to[n - 1], 3);
        measure("fcollect", fcollect, n, 0, &to[2 * n - 1], 2);
        measure("alltoall", alltoall, n, 0, &to[2 * n - 1], 2);
    }
    measure("iput", iput, 500, 1, &to[998], 7);
    measure("iget", iget, 500, 0, &own[499], 2);
    measure("fetch_add", fetch_add, 1, -1, NULL, 0);
    measure("add_stream", add_stream, 1, -1, NULL, 0);
    measure("ping_pong", ping_pong, 1, -1, NULL, 0);
    measure("barrier", barrier, 0, -1, NULL, 0);
    measure("set_barrier", set_barrier, 0, -1, NULL, 0);
    measure("malloc_free", allocate, 100, -1, NULL, 0);
    fflush(stdout);
    shmem_finalize();
}
