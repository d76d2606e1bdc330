/* Small messages between two endpoints of one thread, for callgrind to count.
 * Usage: instructions stream|ping-pong MESSAGES */
#include <doorbell.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <valgrind/callgrind.h>

enum { WINDOW = 64 };
#define MUST(call) ((call) ? fprintf(stderr, "failed: %s\n", #call), exit(1) : (void)0)

static doorbell_endpoint *ends[2];
static uint32_t peers[2];

/* Each side in turn sends one message, and the other receives it. */
static void ping_pong(long messages) {
    for (long number = 0, word; number < messages; number++) {
        int from = number & 1;
        MUST(doorbell_send(ends[from], peers[from], &number, 8, 1));
        MUST(doorbell_recv(ends[!from], peers[!from], &word, 8, 1, 0, 0));
        MUST(word != number);
    }
}

/* A window of posted sends meets a window of posted receives, and is answered. */
static void stream(long messages) {
    doorbell_request sends[WINDOW], receives[WINDOW];
    long out[WINDOW], in[WINDOW];
    for (long number = 0; number < messages; number += WINDOW) {
        for (int k = 0; k < WINDOW; k++) out[k] = number + k;
        for (int k = 0; k < WINDOW; k++) MUST(doorbell_post_recv(ends[1], peers[1], &in[k], 8, 1, 0, &receives[k]));
        for (int k = 0; k < WINDOW; k++) MUST(doorbell_post_send(ends[0], peers[0], &out[k], 8, 1, &sends[k]));
        MUST(doorbell_wait_all(ends[0], sends, WINDOW) || doorbell_wait_all(ends[1], receives, WINDOW));
        MUST(memcmp(in, out, sizeof in));
        MUST(doorbell_send(ends[1], peers[1], out, 0, 2) || doorbell_recv(ends[0], peers[0], in, 0, 2, 0, 0));
    }
}

int main(int count, char **arguments) {
    MUST(count != 3);
    void (*work)(long) = strcmp(arguments[1], "stream") ? ping_pong : stream;
    doorbell_domain *domain;
    doorbell_address address;
    doorbell_request greetings[2];
    MUST(doorbell_domain_new(0, &domain) || doorbell_endpoint_new(domain, &ends[0]) || doorbell_endpoint_new(domain, &ends[1]));
    for (int side = 0; side < 2; side++) {
        MUST(doorbell_endpoint_address(ends[!side], &address) || doorbell_peer_add(ends[side], &address, &peers[side]));
        MUST(doorbell_post_send(ends[side], peers[side], &address, 0, 0, &greetings[side]));
    }
    while (greetings[0].handle || greetings[1].handle)
        for (int side = 0; side < 2; side++) MUST(doorbell_progress(ends[side], 0) || doorbell_test(ends[side], &greetings[side]));
    for (int side = 0; side < 2; side++) MUST(doorbell_recv(ends[side], peers[side], &address, 0, 0, 0, 0));
    work(atol(arguments[2]));
    CALLGRIND_START_INSTRUMENTATION;
    work(atol(arguments[2]));
}
