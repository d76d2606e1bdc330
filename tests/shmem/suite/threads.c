#include "suite.h"

#include <pthread.h>

enum { THREADS = 3 };
static shmem_team_t teams[THREADS];
static long total;

/* The first thread has a context of its own, and the others share the default one. */
static void *access_and_meet(void *number) {
    static long values[THREADS], sums[THREADS], syncs[THREADS][SHMEM_BARRIER_SYNC_SIZE];
    const intptr_t thread = (intptr_t)number;
    shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;
    if (thread == 0) CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) == 0);
    for (long round = 1; round <= rounds / 3; round++) {
        long old = -1;
        shmem_atomic_fetch_inc_nbi(ctx, &old, &total, 0);
        shmem_p(ctx, &values[thread], round * (thread + 1), next);
        shmem_ctx_quiet(ctx);
        CHECK(old >= 0);
        round % 2 ? (void)shmem_team_sync(teams[thread]) : shmem_sync(0, 0, pes, syncs[thread]);
        shmem_sum_reduce(teams[thread], &sums[thread], &values[thread], 1);
        CHECK(sums[thread] == round * (thread + 1) * pes);
        shmem_team_sync(teams[thread]);
    }
    if (thread == 0) shmem_ctx_destroy(ctx);
    return NULL;
}

TEST(threads_access_and_run_collectives_at_once) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &teams[i]) == 0);
    for (intptr_t i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, access_and_meet, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    for (int i = 0; i < THREADS; i++) shmem_team_destroy(teams[i]);
    shmem_barrier_all();
    CHECK(me != 0 || total == (long)(rounds / 3) * THREADS * pes);
}
