/* The symmetric heap, the program's variables, and fork. */
#include "suite.h"

#include <signal.h>
#include <sys/wait.h>

/* Checks that a block is the same object everywhere. */
static void check_symmetric(long *block) {
    shmem_barrier_all();
    shmem_p(block, me, next);
    shmem_barrier_all();
    CHECK(*block == previous);
    shmem_barrier_all();
}

TEST(blocks_are_aligned_as_asked) {
    for (size_t alignment = 8; alignment <= 1 << 22; alignment *= 8) {
        long *odd = shmalloc(1), *block = alignment & 8 ? shmemalign(alignment, 8) : shmem_align(alignment, 8);
        CHECK((uintptr_t)block % alignment == 0 && (uintptr_t)odd % _Alignof(max_align_t) == 0);
        check_symmetric(block);
        shmem_free(block), shfree(odd);
    }
}

TEST(calloc_clears_what_was_used) {
    unsigned char *block = shmem_malloc_with_hints(5000, SHMEM_MALLOC_ATOMICS_REMOTE | SHMEM_MALLOC_SIGNAL_REMOTE);
    shmem_free(memset(block, 1, 5000));
    unsigned char *again = shmem_calloc(1000, 5);
    CHECK(again == block);
    for (int i = 0; i < 5000; i++) CHECK(again[i] == 0);
    shmem_free(again);
}

TEST(realloc_keeps_the_bytes_whether_or_not_it_moves) {
    unsigned char *block = shmem_realloc(NULL, 1000), *first = block;
    fill(block, 1000, me);
    CHECK((block = shmem_realloc(block, 3000)) == first && has_pattern(block, 1000, me));
    void *obstacle = shmem_malloc(1);
    CHECK((block = shrealloc(block, 100000)) != first && has_pattern(block, 1000, me));
    CHECK(shmem_realloc(block, SIZE_MAX / 2) == NULL && shmem_realloc(block, 500) == block && has_pattern(block, 500, me));
    check_symmetric((long *)block);
    CHECK(shmem_realloc(block, 0) == NULL);
    shmem_free(obstacle);
    CHECK((block = shmem_malloc(200000)) == first);
    shmem_free(block);
}

TEST(an_exhausted_heap_returns_null) {
    CHECK(!shmem_malloc((size_t)1 << 45) && !shmem_malloc(SIZE_MAX) && !shmem_calloc(SIZE_MAX / 2 + 2, 2));
    CHECK(!shmem_align((size_t)1 << 50, 1) && !shmem_malloc(0) && !shmem_calloc(0, 1));
    shmem_free(NULL);
}

static long initialised = 42, set_by_constructor;
__attribute__((constructor)) static void construct(void) { set_by_constructor = 43; }

TEST(variables_keep_what_they_held_before_init) { CHECK(shmem_g(&initialised, next) == 42 && shmem_g(&set_by_constructor, next) == 43); }

static int status_of(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status));
    return WEXITSTATUS(status);
}

TEST(a_forked_child_has_its_own_variables_as_they_were) {
    static volatile long variable, far_away[1 << 17];
    volatile long *block = shmem_malloc(sizeof *block);
    for (long round = 1; round <= 5; round++) {
        variable = far_away[100000] = *block = round;
        pid_t child = fork();
        if (child == 0) {
            usleep(1000);
            const int is_as_it_was = variable == round && far_away[100000] == round && far_away[50000] == 0;
            variable = far_away[100000] = far_away[50000] = *block = -1;
            exit(!is_as_it_was);
        }
        variable = 0;
        CHECK(status_of(child) == 0 && variable == 0 && far_away[100000] == round && *block == round);
    }
    check_symmetric((long *)&variable);
    shmem_free((void *)block);
}

TEST(a_forked_child_cannot_make_calls) {
    pid_t child = fork();
    if (child == 0) {
        close(STDERR_FILENO);
        shmem_p(&initialised, 0, next);
        _exit(0);
    }
    CHECK(status_of(child) == 1);
    shmem_barrier_all();
    CHECK(initialised == 42);
}

TEST(no_signal_is_handled_by_the_library) {
    const int signals[] = {SIGSEGV, SIGBUS, SIGTERM, SIGCHLD, SIGUSR1};
    struct sigaction action;
    sigset_t wanted;
    for (int i = 0; i < 5; i++) CHECK(sigaction(signals[i], NULL, &action) == 0 && action.sa_handler == SIG_DFL);
    /* If our thread took it, it would kill the process. */
    int taken;
    sigemptyset(&wanted), sigaddset(&wanted, SIGUSR1);
    CHECK(getenv("PMIX_RANK") || (sigprocmask(SIG_BLOCK, &wanted, NULL) == 0 && kill(getpid(), SIGUSR1) == 0 &&
                                  usleep(2000) == 0 && sigwait(&wanted, &taken) == 0));
}
