/* Says whether CPUs 0 and 1 share a cache right now, by how long a cache line takes between them.
 * The cores of a virtual machine can move between dies at any time. For `compare --by`. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

enum { WARM_UP = 1000, TRIPS = 20000, FAR_NS = 100 };
static void require(int holds, const char *what) { if (!holds) fprintf(stderr, "failed: %s\n", what), exit(1); }
#include "pair.h"

int main(void) {
    _Atomic long *line = mmap(0, sizeof *line, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct timespec from = {0}, to;
    require(line != MAP_FAILED, "mmap");
    fork_pair();
    swap("", 1);
    for (long trip = 0; trip < WARM_UP + TRIPS; trip++) {
        if (trip == WARM_UP) clock_gettime(CLOCK_MONOTONIC, &from);
        while (atomic_load(line) != 2 * trip + me) {}
        atomic_store_explicit(line, 2 * trip + me + 1, memory_order_release);
    }
    clock_gettime(CLOCK_MONOTONIC, &to);
    double ns = ((to.tv_sec - from.tv_sec) * 1e9 + (to.tv_nsec - from.tv_nsec)) / TRIPS / 2;
    if (!me) puts(ns < FAR_NS ? "cores near" : "cores far");
    join_pair();
}
