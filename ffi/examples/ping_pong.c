/* Two processes play ping-pong.
 *
 *     cc ping_pong.c $(pkg-config --cflags --libs doorbell) -o ping_pong && ./ping_pong
 */
#include <doorbell.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TAG = 7, ROUNDS = 1000 };

static void check(int code) {
    if (code) {
        fprintf(stderr, "%s %s\n", doorbell_strerror(code), doorbell_last_error());
        exit(1);
    }
}

int main(void) {
    /* Any channel will do for the addresses. A launcher usually provides one. */
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets)) return 1;
    int is_child = fork() == 0;
    close(sockets[!is_child]);

    doorbell_endpoint *endpoint;
    doorbell_address address;
    uint32_t peer;
    check(doorbell_endpoint_new(NULL, &endpoint));
    check(doorbell_endpoint_address(endpoint, &address));
    if (write(sockets[is_child], &address, sizeof address) < 0) return 1;
    if (read(sockets[is_child], &address, sizeof address) <= 0) return 1;
    check(doorbell_peer_add(endpoint, &address, &peer));

    int ball = 0;
    while (ball < ROUNDS) {
        if (is_child) check(doorbell_send(endpoint, peer, &ball, sizeof ball, TAG));
        check(doorbell_recv(endpoint, peer, &ball, sizeof ball, TAG, 0, NULL));
        if (is_child) continue;
        ball++;
        check(doorbell_send(endpoint, peer, &ball, sizeof ball, TAG));
    }
    check(doorbell_endpoint_free(endpoint));

    int status = 0;
    if (!is_child && wait(&status) > 0) printf("%d round trips\n", ball);
    return status != 0;
}
