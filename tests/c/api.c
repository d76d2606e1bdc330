/* Calls every function of the installed C API, between two threads, and checks the conventions. */
#include <doorbell.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void check(bool holds, int line, const char *what) {
    if (holds) return;
    fprintf(stderr, "api.c:%d: %s\n", line, what);
    exit(1);
}
#define CHECK(condition) check(condition, __LINE__, #condition)
#define FAILS(code, call) CHECK((call) == (code))
#define OK(call) FAILS(DOORBELL_OK, call)
#define MESSAGE(...) (&(doorbell_message){.struct_size = sizeof(doorbell_message), __VA_ARGS__})

enum { PORT = 80, LONG = 1 << 20, MAPPED = 1, REGISTERED = 2, STOP = 99, FOREVER = -1 };

static doorbell_domain *domain;
static doorbell_address server_address;

static void settings_and_domain(void) {
    doorbell_settings *settings;
    OK(doorbell_settings_new(&settings));
    FAILS(DOORBELL_INVALID_SETTING, doorbell_settings_set(settings, "eager_limit", "lots"));
    CHECK(strstr(doorbell_last_error(), "must be a size from 0 to 16MiB") != NULL);
    OK(doorbell_settings_set(settings, "eager_limit", "16k"));
    OK(doorbell_domain_new(settings, &domain));
    doorbell_settings_free(settings);
    CHECK(!strcmp(doorbell_strerror(DOORBELL_PEER_LOST), "the peer was lost"));
    CHECK(!strcmp(doorbell_strerror(-1), "unknown error"));
}

/* Rejects one caller, accepts the next, and sends each of its messages back. */
static void *serve(void *endpoint) {
    doorbell_caller caller;
    doorbell_status status;
    uint32_t peer;
    void *buffer;
    OK(doorbell_next_caller(endpoint, FOREVER, &caller));
    OK(doorbell_reject(endpoint, caller.handle, "no", 2));
    OK(doorbell_next_caller(endpoint, FOREVER, &caller));
    CHECK(caller.port == PORT && caller.private_data.length == 2 && !memcmp(caller.private_data.bytes, "hi", 2));
    OK(doorbell_accept(endpoint, caller.handle, DOORBELL_OWN_QUEUE, "yes", 3, &peer));
    OK(doorbell_stop_listening(endpoint, PORT));
    OK(doorbell_buffer_new(domain, LONG, &buffer));
    do {
        OK(doorbell_recv(endpoint, peer, buffer, LONG, 0, UINT64_MAX, &status));
        OK(doorbell_send(endpoint, peer, buffer, status.length, status.has_data ? status.data : status.tag));
    } while (status.tag != STOP);
    OK(doorbell_peer_watch(endpoint, peer, NULL));
    OK(doorbell_buffer_free(domain, buffer));
    return NULL;
}

static uint32_t connect_twice(doorbell_endpoint *endpoint) {
    doorbell_private_data answer;
    uint32_t peer;
    const char *link;
    OK(doorbell_address_remove_secret(&server_address));
    OK(doorbell_connect(endpoint, &server_address, PORT, 0, NULL, 0, &peer));
    FAILS(DOORBELL_REJECTED, doorbell_peer_connected(endpoint, peer, NULL));
    OK(doorbell_peer_remove(endpoint, peer));
    OK(doorbell_connect(endpoint, &server_address, PORT, 0, "hi", 2, &peer));
    OK(doorbell_peer_connected(endpoint, peer, NULL));
    OK(doorbell_peer_private_data(endpoint, peer, &answer));
    CHECK(answer.length == 3);
    CHECK(!doorbell_peer_path(endpoint, peer, 0, &link) && !strcmp(link, "shm"));
    CHECK(!doorbell_peer_path(endpoint, peer, 1, &link) && !link);
    return peer;
}

static void plain_messages(doorbell_endpoint *endpoint, uint32_t peer) {
    char *out = malloc(LONG), *in = calloc(LONG, 1), text[4];
    doorbell_request requests[3];
    size_t index;
    CHECK(out && in);
    memset(out, 'x', LONG);
    OK(doorbell_post_recv(endpoint, DOORBELL_ANY_PEER, in, LONG, 1, 0, &requests[0]));
    OK(doorbell_post_recv(endpoint, peer, text, sizeof text, 2, 0, &requests[1]));
    FAILS(DOORBELL_TIMED_OUT, doorbell_wait_any(endpoint, requests, 2, 0, &index));
    OK(doorbell_send(endpoint, peer, "too long", 8, 2));
    CHECK(!doorbell_wait_any(endpoint, requests, 2, FOREVER, &index) && index == 1);
    OK(doorbell_post_send(endpoint, peer, out, LONG, 1, &requests[2]));
    FAILS(DOORBELL_TRUNCATED, doorbell_wait_all(endpoint, requests, 3));
    CHECK(!requests[0].status.error && requests[0].status.peer == peer && !memcmp(in, out, LONG));
    CHECK(requests[1].status.length == 8 && !memcmp(text, "too ", 4));

    OK(doorbell_post_recv(endpoint, peer, NULL, 0, 3, 0, &requests[0]));
    doorbell_request stale = requests[0];
    OK(doorbell_cancel(endpoint, &requests[0]));
    CHECK(!doorbell_test(endpoint, &requests[0]) && !requests[0].handle);
    FAILS(DOORBELL_CANCELLED, doorbell_wait(endpoint, &requests[0]));
    FAILS(DOORBELL_UNKNOWN_REQUEST, doorbell_wait(endpoint, &stale));
    free(out);
    free(in);
}

static void pack_letters(void *context, size_t offset, uint8_t *bytes, size_t length) {
    memcpy(bytes, (const char *)context + offset, length);
}

static void described_messages(doorbell_endpoint *endpoint, uint32_t peer) {
    char letters[] = "abcdef", head[2], tail[4];
    struct iovec pieces[] = {{head, 2}, {tail, 4}};
    doorbell_request request;
    doorbell_status status;
    uint64_t claim;
    OK(doorbell_post_send_message(endpoint, MESSAGE(.peer = peer, .flags = DOORBELL_WITH_DATA | DOORBELL_UNTIL_MATCHED, .data = 5, .packer = pack_letters, .buffer = letters, .length = 6), &request));
    OK(doorbell_wait(endpoint, &request));
    OK(doorbell_probe(endpoint, MESSAGE(.tag = 4, .ignore = 1), FOREVER, &status, NULL));
    OK(doorbell_probe(endpoint, MESSAGE(.tag = 5), 0, &status, &claim));
    FAILS(DOORBELL_TIMED_OUT, doorbell_probe(endpoint, MESSAGE(.tag = 5), 0, &status, NULL));
    OK(doorbell_post_recv_claimed(endpoint, claim, MESSAGE(.pieces = pieces, .piece_count = 2), &request));
    CHECK(!doorbell_wait(endpoint, &request) && !memcmp(head, "ab", 2) && !memcmp(tail, "cdef", 4));
    FAILS(DOORBELL_UNKNOWN_REQUEST, doorbell_post_recv_claimed(endpoint, claim, MESSAGE(.length = 0), &request));
}

static void completion_queue(doorbell_endpoint *endpoint) {
    doorbell_address address;
    doorbell_request request;
    doorbell_completion entries[4] = {0};
    uint32_t me;
    char buffer[16];
    size_t count = 0, more;
    OK(doorbell_endpoint_address(endpoint, &address));
    OK(doorbell_peer_add(endpoint, &address, &me));
    OK(doorbell_post_recv_many(endpoint, MESSAGE(.flags = DOORBELL_UNTAGGED, .buffer = buffer, .length = 16), 8, 10, &request));
    OK(doorbell_post_recv_message(endpoint, MESSAGE(.flags = DOORBELL_UNTAGGED, .peer = me), &request));
    OK(doorbell_notify(endpoint, &request, 11));
    for (size_t length = 3; length-- > 0;) {
        OK(doorbell_post_send_message(endpoint, MESSAGE(.flags = DOORBELL_UNTAGGED, .peer = me, .buffer = "ab", .length = length), &request));
        OK(doorbell_wait(endpoint, &request));
    }
    for (; count < 4; count += more) OK(doorbell_completions(endpoint, entries + count, 4 - count, FOREVER, &more));
    CHECK(entries[0].part == buffer && entries[0].status.length == 2 && entries[1].part == buffer + 8);
    CHECK(entries[2].context == 10 && !entries[2].part && entries[3].context == 11);
}

static bool is_three(void *word) { return __atomic_load_n((uint64_t *)word, __ATOMIC_ACQUIRE) == 3; }

static void remote_access(doorbell_endpoint *endpoint, uint32_t peer) {
    uint64_t words[2] = {0}, keys[] = {MAPPED, REGISTERED}, old;
    doorbell_region *regions[2];
    doorbell_remote *remotes[2];
    doorbell_request request;
    char text[8];
    OK(doorbell_region_new(domain, 16, DOORBELL_READ | DOORBELL_WRITE, &keys[0], &regions[0]));
    FAILS(DOORBELL_IN_USE, doorbell_region_register(domain, words, 16, DOORBELL_READ, &keys[0], &regions[1]));
    OK(doorbell_region_register(domain, words, 16, DOORBELL_READ | DOORBELL_WRITE, &keys[1], &regions[1]));
    OK(doorbell_remote_attach(endpoint, peer, doorbell_region_key(regions[0]), &remotes[0]));
    OK(doorbell_remote_new(peer, REGISTERED, &remotes[1]));
    for (int way = 0; way < 2; way++) {
        doorbell_atomic add = {.remote = remotes[way], .size = 8, .operation = DOORBELL_ATOMIC_ADD, .operand = 1};
        CHECK(doorbell_remote_is_direct(remotes[way]) == !way);
        OK(doorbell_put(endpoint, remotes[way], 8, "door", 4, NULL));
        OK(doorbell_put_signal(endpoint, remotes[way], 12, "bell", 4, &add, NULL));
        OK(doorbell_update(endpoint, &add, NULL));
        OK(doorbell_fence(endpoint, peer));
        CHECK(!doorbell_fetch(endpoint, &add, &old) && old == 2);
        OK(doorbell_wait_until(endpoint, is_three, doorbell_region_start(regions[way]), FOREVER));
        OK(doorbell_post_fetch(endpoint, &add, &request));
        CHECK(!doorbell_wait(endpoint, &request) && request.status.data == 3);
        OK(doorbell_get(endpoint, remotes[way], 8, text, 8, &request));
        CHECK(!doorbell_wait(endpoint, &request) && !memcmp(text, "doorbell", 8));
        FAILS(DOORBELL_OUT_OF_BOUNDS, doorbell_get(endpoint, remotes[way], 9, text, 8, NULL));
        add.operation = 7;
        FAILS(DOORBELL_INVALID_ARGUMENT, doorbell_update(endpoint, &add, NULL));
        OK(doorbell_flush(endpoint, peer, NULL));
        doorbell_remote_free(remotes[way]);
        doorbell_region_free(regions[way]);
    }
}

static void misuse(doorbell_endpoint *endpoint, uint32_t peer) {
    doorbell_request request;
    doorbell_address junk = {{0}};
    uint32_t untouched = 7;
    FAILS(DOORBELL_INVALID_ARGUMENT, doorbell_send(NULL, peer, "x", 1, 0));
    FAILS(DOORBELL_INVALID_ARGUMENT, doorbell_send(endpoint, peer, NULL, 1, 0));
    FAILS(DOORBELL_INVALID_ARGUMENT, doorbell_send(endpoint, peer, "x", SIZE_MAX, 0));
    FAILS(DOORBELL_INVALID_ARGUMENT, doorbell_post_recv(endpoint, peer, &junk, 1, 0, 0, NULL));
    FAILS(DOORBELL_INVALID_ARGUMENT, doorbell_post_send_message(endpoint, &(doorbell_message){.peer = peer}, &request));
    FAILS(DOORBELL_INVALID_ARGUMENT, doorbell_post_send_message(endpoint, MESSAGE(.peer = peer, .flags = 64), &request));
    FAILS(DOORBELL_INVALID_ARGUMENT, doorbell_buffer_free(domain, &junk));
    const uint32_t strangers[] = {DOORBELL_ANY_PEER, 1000, peer ^ 1 << 20, UINT32_MAX};
    for (int i = 0; i < 4; i++) FAILS(DOORBELL_UNKNOWN_PEER, doorbell_send(endpoint, strangers[i], "x", 1, 0));
    for (int i = 1; i < 4; i++) FAILS(DOORBELL_UNKNOWN_PEER, doorbell_post_recv(endpoint, strangers[i], &junk, 1, 0, 0, &request));
    FAILS(DOORBELL_INVALID_ADDRESS, doorbell_peer_add(endpoint, &junk, &untouched));
    CHECK(untouched == 7);

    int status;
    pid_t child = fork();
    if (!child) execlp(doorbell_send(endpoint, peer, "x", 1, 0) == DOORBELL_FORKED ? "true" : "false", "child", NULL);
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static void event_loop(doorbell_endpoint *endpoint, uint32_t peer) {
    doorbell_request request;
    OK(doorbell_post_recv(endpoint, peer, NULL, 0, STOP, 0, &request));
    OK(doorbell_send(endpoint, peer, NULL, 0, STOP));
    for (bool worked; OK(doorbell_progress(endpoint, &worked)), OK(doorbell_test(endpoint, &request)), request.handle;) {
        struct pollfd news = {.events = POLLIN};
        int64_t timeout;
        if (worked) continue;
        OK(doorbell_prepare_to_sleep(endpoint, &news.fd, &timeout));
        poll(&news, 1, timeout < 0 ? -1 : (int)(timeout / 1000000));
    }
}

int main(void) {
    doorbell_endpoint *client, *server;
    doorbell_counters *counters;
    pthread_t thread;
    uint64_t sent;
    settings_and_domain();
    OK(doorbell_endpoint_new(domain, &server));
    OK(doorbell_endpoint_new(NULL, &client));
    OK(doorbell_endpoint_address(server, &server_address));
    OK(doorbell_listen(server, PORT, true));
    OK(doorbell_counters_new(client, &counters));
    OK(pthread_create(&thread, NULL, serve, server));

    uint32_t peer = connect_twice(client);
    plain_messages(client, peer);
    described_messages(client, peer);
    completion_queue(client);
    remote_access(client, peer);
    misuse(client, peer);
    event_loop(client, peer);
    OK(doorbell_peer_disconnect(client, peer, NULL));
    OK(pthread_join(thread, NULL));

    OK(doorbell_endpoint_close(client));
    OK(doorbell_endpoint_free(client));
    OK(doorbell_endpoint_free(server));
    CHECK(!doorbell_counters_read(counters, "messages_sent", &sent) && sent == 7);
    doorbell_counters_free(counters);
    doorbell_domain_free(domain);
    return 0;
}
