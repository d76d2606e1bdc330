/* Usage: suite [PART...]   Runs the tests whose names contain a PART, or all.
 * SUITE_HOSTS is the number of hosts that the PEs must find themselves on. */
#include "suite.h"

int me, pes, next, previous, rounds, next_reversed;
shmem_ctx_t reversed;

static struct {
    const char *name;
    void (*run)(void);
} tests[256];
static int count;

void add_test(const char *name, void (*test)(void)) {
    if (count == sizeof tests / sizeof *tests) abort();
    tests[count].name = name;
    tests[count++].run = test;
}

static void check_hosts(void) {
    static int leads, hosts;
    leads = shmem_team_my_pe(SHMEM_TEAM_SHARED) == 0;
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &hosts, &leads, 1);
    CHECK(hosts == (getenv("SUITE_HOSTS") ? atoi(getenv("SUITE_HOSTS")) : 1));
}

int main(int argc, char **argv) {
    int provided, ran = 0;
    CHECK(shmem_init_thread(SHMEM_THREAD_MULTIPLE, &provided) == 0 && provided == SHMEM_THREAD_MULTIPLE);
    me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes, previous = (me + pes - 1) % pes;
    rounds = getenv("SUITE_ROUNDS") ? atoi(getenv("SUITE_ROUNDS")) : 300;
    check_hosts();

    shmem_team_t backwards;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &backwards) == 0);
    CHECK(shmem_team_create_ctx(backwards, 0, &reversed) == 0);
    next_reversed = pes - 1 - next;

    for (int test = 0; test < count; test++) {
        int is_wanted = argc == 1;
        for (int i = 1; i < argc; i++) is_wanted |= strstr(tests[test].name, argv[i]) != NULL;
        if (!is_wanted) continue;
        if (me == 0 && getenv("SUITE_VERBOSE")) fprintf(stderr, "%s\n", tests[test].name);
        tests[test].run();
        settle();
        ran++;
    }
    CHECK(ran != 0);
    shmem_finalize();
    if (me == 0) printf("%d tests passed on %d PEs\n", ran, pes);
}
