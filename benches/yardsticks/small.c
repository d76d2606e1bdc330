/* What small messages cost on Soft-RoCE, over any interface that tagged.c runs over: the rate of a stream, its
 * packets, and the work requests of a ping-pong. The counts are the kernel's, for both processes on rxe0. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WINDOW = 64, MAX_DEPTH = WINDOW, ROUNDS = 200, TRIPS = 2000 };
static void require(int holds, const char *what) { if (!holds) fprintf(stderr, "failed: %s\n", what), exit(1); }
#include OVER

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

/* The kernel keeps a value for some milliseconds. */
static double counter(const char *name) {
    char path[128];
    double value;
    usleep(50000);
    snprintf(path, sizeof path, "/sys/class/infiniband/rxe0/ports/1/hw_counters/%s", name);
    FILE *file = fopen(path, "r");
    require(file && fscanf(file, "%lf", &value) == 1, path);
    fclose(file);
    return value;
}

static void stream(int rounds) {
    uint64_t words[WINDOW];
    for (int round = 0; round < rounds; round++) {
        for (int k = 0; k < WINDOW; k++) {
            words[k] = me ? 0 : round + k;
            if (me) post_recv(k, (char *)&words[k], 8, 1);
            else post_send(k, (char *)&words[k], 8, 1);
        }
        wait_all(WINDOW);
        for (int k = 0; k < WINDOW; k++) require(words[k] == (uint64_t)round + k, "payload");
        if (me) send_now((char *)words, 0, 2);
        else recv_now((char *)words, 0, 2);
    }
}

static void ping_pong(int trips) {
    for (uint64_t trip = 0, word = 0; trip < (uint64_t)trips; trip++) {
        if (!me) send_now((char *)&trip, 8, 3);
        recv_now((char *)&word, 8, 3);
        if (me) send_now((char *)&word, 8, 3);
        require(word == trip, "payload");
    }
}

int main(void) {
    start();
    stream(ROUNDS / 4);
    double packets = me ? 0 : counter("sent_pkts"), seconds = now();
    stream(ROUNDS);
    seconds = now() - seconds;
    if (!me) {
        printf("rate_8 %.4g kmsg/s\n", ROUNDS * WINDOW / seconds / 1e3);
        printf("packets_8 %.4g per-msg\n", (counter("sent_pkts") - packets) / (ROUNDS * WINDOW));
    }
    double requests = me ? 0 : counter("rdma_recvs");
    ping_pong(TRIPS);
    if (!me) printf("requests_8 %.3g per-leg\n", (counter("rdma_recvs") - requests) / (2 * TRIPS));
    fflush(stdout);
    finish();
}
