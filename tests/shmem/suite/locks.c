#include "suite.h"

/* A locked PE sometimes dawdles, so that the others queue up. */
TEST(a_lock_guards_a_plain_counter) {
    static long locks[3], counters[3];
    for (int round = 0; round < rounds; round++) {
        long *lock = &locks[round % 3], *counter = &counters[round % 3];
        if (round % 4 != 0 || shmem_test_lock(lock) != 0) shmem_set_lock(lock);
        const long seen = shmem_g(counter, pes - 1);
        if (round % 37 == me) usleep(200);
        shmem_p(counter, seen + 1, pes - 1);
        shmem_clear_lock(lock);
    }
    shmem_barrier_all();
    CHECK(me != pes - 1 || counters[0] + counters[1] + counters[2] == (long)rounds * pes);
    CHECK(locks[0] == 0 && locks[1] == 0 && locks[2] == 0);
}

TEST(a_held_lock_cannot_be_had_by_testing) {
    long *lock = shmem_calloc(1, sizeof *lock);
    if (me == 0) CHECK(shmem_test_lock(lock) == 0);
    shmem_barrier_all();
    CHECK(shmem_test_lock(lock) == 1);
    shmem_barrier_all();
    if (me == 0) shmem_clear_lock(lock);
    shmem_free(lock);
}

/* The queue's tail is the first half of the lock on one PE, and holds the last asker's number plus one. */
static void wait_until_queued(long *lock, int asker) {
    for (int tail = 0; tail != asker + 1; usleep(100)) {
        tail = 0;
        for (int pe = 0; pe < pes; pe++) tail |= shmem_atomic_fetch((int *)(void *)lock, pe);
    }
}

/* The last PE holds the lock until the others have asked, in falling order. */
TEST(a_lock_is_granted_in_the_order_of_asking) {
    static long lock;
    static int turn;
    if (me != pes - 1) wait_until_queued(&lock, me + 1);
    shmem_set_lock(&lock);
    if (me == pes - 1) wait_until_queued(&lock, 0);
    CHECK(shmem_atomic_fetch_inc(&turn, 0) == pes - 1 - me);
    shmem_clear_lock(&lock);
}
