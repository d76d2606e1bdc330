/* tagged.c over Doorbell's installed C API, with default settings and receives that name their source.
 * -DIGNORE=BITS gives every receive that ignore mask, as an MPI does.
 * -DIDLE_PEERS=N connects each process to N more endpoints, which then stay silent.
 * Build with pkg-config's `doorbell`. */
#include "pair.h"
#include <doorbell.h>

#ifndef IGNORE
#define IGNORE 0
#endif
#ifndef IDLE_PEERS
#define IDLE_PEERS 0
#endif
#define MUST(call) require(!(call), #call)

static doorbell_domain *domain;
static doorbell_endpoint *endpoint;
static uint32_t peer;
static doorbell_request requests[MAX_DEPTH];

static void add_idle_peer(const doorbell_address *address) {
    doorbell_endpoint *idle;
    doorbell_request greeting;
    uint32_t us;
    MUST(doorbell_endpoint_new(domain, &idle));
    MUST(doorbell_peer_add(idle, address, &us));
    MUST(doorbell_post_send(idle, us, 0, 0, 0, &greeting));
    while (greeting.handle) MUST(doorbell_progress(endpoint, 0) || doorbell_test(idle, &greeting));
    MUST(greeting.status.error || doorbell_recv(endpoint, DOORBELL_ANY_PEER, 0, 0, 0, 0, 0));
}
static void start(void) {
    fork_pair();
    doorbell_address address;
    MUST(doorbell_domain_new(0, &domain));
    MUST(doorbell_endpoint_new(domain, &endpoint));
    MUST(doorbell_endpoint_address(endpoint, &address));
    for (int added = 0; added != IDLE_PEERS; added++) add_idle_peer(&address);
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
