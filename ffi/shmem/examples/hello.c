#include <shmem.h>
#include <stdio.h>

static int from; /* Globals are symmetric, like blocks from shmem_malloc. */

int main(void) {
    shmem_init();
    int me = shmem_my_pe(), pes = shmem_n_pes();
    shmem_p(&from, me, (me + 1) % pes);
    shmem_barrier_all();
    printf("PE %d of %d heard from PE %d\n", me, pes, from);
    shmem_finalize();
}
