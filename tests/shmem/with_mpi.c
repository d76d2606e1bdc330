/* Usage: with_mpi ORDER   MPI and OpenSHMEM in one program. Bit 0 of ORDER starts MPI first, and bit 1 ends it first. */
#include <mpi.h>
#include <shmem.h>
#include <stdlib.h>

static int one = 1, by_shmem;

int main(int argc, char **argv) {
    const int order = atoi(argv[1]);
    int rank, size, by_mpi;
    if (order & 1) MPI_Init(&argc, &argv);
    shmem_init();
    if (!(order & 1)) MPI_Init(&argc, &argv);

    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    shmem_atomic_add(&by_shmem, 1, 0);
    shmem_quiet();
    MPI_Allreduce(&one, &by_mpi, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    const int agree = size > 1 && rank == shmem_my_pe() && by_mpi == shmem_n_pes() && shmem_g(&by_shmem, 0) == size;

    if (order & 2) MPI_Finalize();
    shmem_finalize();
    if (!(order & 2)) MPI_Finalize();
    return !agree;
}
