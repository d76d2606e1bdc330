/* tagged.c over Doorbell's installed C API, with default settings and receives that name their source.
 * -DIGNORE=BITS gives every receive that ignore mask, as an MPI does. Build with pkg-config's `doorbell`. */
#include "pair.h"
#include <doorbell.h>

#ifndef IGNORE
#define IGNORE 0
#endif
#define MUST(call) require(!(call), #call)

static doorbell_domain *domain;
static doorbell_endpoint *endpoint;
static uint32_t peer;
static doorbell_request requests[MAX_DEPTH];

static void start(void) {
    fork_pair();
    doorbell_address address;
    MUST(doorbell_domain_new(0, &domain));
    MUST(doorbell_endpoint_new(domain, &endpoint));
    MUST(doorbell_endpoint_address(endpoint, &address));
    MUST(doorbell_peer_add(endpoint, swap(&address, sizeof address), &peer));
}
static inline void *own_buffer(size_t len) {
    void *buffer;
    MUST(doorbell_buffer_new(domain, len, &buffer));
    return buffer;
}
static void finish(void) { swap("", 1); MUST(doorbell_endpoint_free(endpoint)); join_pair(); }
static void send_now(char *p, int len, int tag) { MUST(doorbell_send(endpoint, peer, p, len, tag)); }
static void recv_now(char *p, int len, int tag) { MUST(doorbell_recv(endpoint, peer, p, len, tag, IGNORE, 0)); }
static void post_send(int k, char *p, int len, int tag) { MUST(doorbell_post_send(endpoint, peer, p, len, tag, &requests[k])); }
static void post_recv(int k, char *p, int len, int tag) { MUST(doorbell_post_recv(endpoint, peer, p, len, tag, IGNORE, &requests[k])); }
static void wait_all(int n) { MUST(doorbell_wait_all(endpoint, requests, n)); }
