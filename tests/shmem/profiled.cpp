// A C++ program with the old header folder, generic names, a static object that outlives main, and a profiler.
#include <mpp/pshmem.h>
#include <mpp/shmemx.h>

#include <cstdlib>

static int puts_seen;

extern "C" void shmem_long_p(long *dest, long value, int pe) {
    puts_seen++;
    pshmem_long_p(dest, value, pe);
}

static struct Block {
    long *word;
    ~Block() { shmem_free(word); }
} block;

int main() {
    static long double sum;
    shmem_init();
    const int me = shmem_my_pe(), pes = pshmem_n_pes();
    block.word = static_cast<long *>(shmem_calloc(1, sizeof(long)));
    shmem_p(block.word, 5L, (me + 1) % pes);
    shmem_wait_until(block.word, SHMEM_CMP_EQ, 5L);
    shmem_p(SHMEM_CTX_DEFAULT, &sum, 0.5L, me);
    shmem_sync(SHMEM_TEAM_WORLD);
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &sum, &sum, 1);
    return puts_seen == 1 && sum == 0.5L * pes ? EXIT_SUCCESS : EXIT_FAILURE;
}
