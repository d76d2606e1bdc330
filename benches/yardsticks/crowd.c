/* Barriers among more PEs than there are CPUs, for any OpenSHMEM. Output: one "name value unit" line. */
#include <shmem.h>
#include <stdio.h>
#include <time.h>

int main(void) {
    struct timespec before, after;
    shmem_init();
    for (int i = 0; i < 100; i++) shmem_barrier_all();
    clock_gettime(CLOCK_MONOTONIC, &before);
    for (int i = 0; i < 5000; i++) shmem_barrier_all();
    clock_gettime(CLOCK_MONOTONIC, &after);
    if (!shmem_my_pe()) printf("barriers_5000 %.4g ms\n", (after.tv_sec - before.tv_sec) * 1e3 + (after.tv_nsec - before.tv_nsec) * 1e-6);
    fflush(stdout);
    shmem_finalize();
}
