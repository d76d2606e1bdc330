/* Doorbell: tagged messages and remote memory between processes.
 *
 * Calls return zero or a doorbell_code, and write their outputs only on success.
 * A timeout is in nanoseconds: -1 waits for ever, and 0 only looks.
 * A buffer belongs to its operation until that is over.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef DOORBELL_H
#define DOORBELL_H

/* Generated from ffi/src by `make header`. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

/**
 * In place of the number of a shared receive queue: only receives that name the peer match its messages.
 */
#define DOORBELL_OWN_QUEUE 4294967295

/**
 * Peers may get from the region.
 */
#define DOORBELL_READ 1

/**
 * Peers may put into the region. Atomics that change a word need both rights.
 */
#define DOORBELL_WRITE 2

/**
 * In place of a peer: a receive from any source.
 */
#define DOORBELL_ANY_PEER 0

/**
 * The message is untagged. For a receive from any source, `tag` is then the number of the shared queue.
 */
#define DOORBELL_UNTAGGED 1

/**
 * The message carries `data`.
 */
#define DOORBELL_WITH_DATA 2

/**
 * The send is over only when the peer's endpoint has the whole message.
 */
#define DOORBELL_UNTIL_DELIVERED 4

/**
 * The send is over only when a receive has matched it.
 */
#define DOORBELL_UNTIL_MATCHED 8

/**
 * What every fallible call returns, as an `int`. The numbers never change.
 */
typedef enum doorbell_code {
    /**
     * Success.
     */
    DOORBELL_OK = 0,
    /**
     * The message was longer than the buffer. The status has its true length.
     */
    DOORBELL_TRUNCATED = 1,
    /**
     * The operation was cancelled.
     */
    DOORBELL_CANCELLED = 2,
    /**
     * The peer died, or a path to it broke.
     */
    DOORBELL_PEER_LOST = 3,
    /**
     * One side ended the connection.
     */
    DOORBELL_DISCONNECTED = 4,
    /**
     * No link leads to the address, or nobody is there.
     */
    DOORBELL_UNREACHABLE = 5,
    /**
     * The listener's owner refused the connection.
     */
    DOORBELL_REJECTED = 6,
    /**
     * Nobody listens on the port.
     */
    DOORBELL_NO_LISTENER = 7,
    /**
     * The address does not hold the peer's secret.
     */
    DOORBELL_WRONG_SECRET = 8,
    /**
     * The peer speaks another version of the protocol.
     */
    DOORBELL_WRONG_VERSION = 9,
    /**
     * The peer broke the protocol.
     */
    DOORBELL_PROTOCOL = 10,
    /**
     * No region has the key, or the region does not allow the access.
     */
    DOORBELL_ACCESS_DENIED = 11,
    /**
     * The access reaches outside the region.
     */
    DOORBELL_OUT_OF_BOUNDS = 12,
    /**
     * An atomic word is not aligned to its size.
     */
    DOORBELL_MISALIGNED = 13,
    /**
     * The peer handle is stale or was never issued.
     */
    DOORBELL_UNKNOWN_PEER = 14,
    /**
     * The request or claim is stale or was never issued.
     */
    DOORBELL_UNKNOWN_REQUEST = 15,
    /**
     * `max_requests` is reached.
     */
    DOORBELL_TOO_MANY_REQUESTS = 16,
    /**
     * `max_peers` is reached, here or at the peer.
     */
    DOORBELL_TOO_MANY_PEERS = 17,
    /**
     * `max_regions` is reached.
     */
    DOORBELL_TOO_MANY_REGIONS = 18,
    /**
     * `max_listeners` is reached.
     */
    DOORBELL_TOO_MANY_LISTENERS = 19,
    /**
     * The key or port is taken.
     */
    DOORBELL_IN_USE = 20,
    /**
     * A pointer is null, or an argument is outside what the call accepts.
     */
    DOORBELL_INVALID_ARGUMENT = 21,
    /**
     * The bytes are not an address.
     */
    DOORBELL_INVALID_ADDRESS = 22,
    /**
     * Lent memory is too small.
     */
    DOORBELL_MEMORY_TOO_SMALL = 23,
    /**
     * A link cannot do that right now.
     */
    DOORBELL_BUSY = 24,
    /**
     * The time ran out first.
     */
    DOORBELL_TIMED_OUT = 25,
    /**
     * The operating system refused a resource.
     */
    DOORBELL_SYSTEM = 26,
    /**
     * A setting has a value that it does not accept.
     */
    DOORBELL_INVALID_SETTING = 27,
    /**
     * The handle was inherited through `fork`.
     */
    DOORBELL_FORKED = 28,
    /**
     * The library found a bug in itself. The endpoint can only be freed.
     */
    DOORBELL_PANICKED = 29,
} doorbell_code;

/**
 * What an atomic does to its word.
 */
typedef enum doorbell_operation {
    /**
     * Leaves it as it is.
     */
    DOORBELL_ATOMIC_LOAD = 0,
    /**
     * Replaces it with the operand.
     */
    DOORBELL_ATOMIC_SWAP = 1,
    /**
     * Replaces it with the operand, if it equals `expected`.
     */
    DOORBELL_ATOMIC_COMPARE_SWAP = 2,
    /**
     * Adds the operand, wrapping.
     */
    DOORBELL_ATOMIC_ADD = 3,
    /**
     * Bitwise and.
     */
    DOORBELL_ATOMIC_AND = 4,
    /**
     * Bitwise or.
     */
    DOORBELL_ATOMIC_OR = 5,
    /**
     * Bitwise exclusive or.
     */
    DOORBELL_ATOMIC_XOR = 6,
} doorbell_operation;

/**
 * An endpoint's counters. Any thread may read them, even after the endpoint is freed.
 */
typedef struct doorbell_counters doorbell_counters;

/**
 * Settings, regions and shared buffers, for any number of endpoints. Any thread may use it.
 */
typedef struct doorbell_domain doorbell_domain;

/**
 * One party to messages and remote accesses. One thread at a time may use it.
 */
typedef struct doorbell_endpoint doorbell_endpoint;

/**
 * Memory that peers can reach by its key. Any thread may use it.
 */
typedef struct doorbell_region doorbell_region;

/**
 * A peer's region, for use with the endpoint that made it.
 */
typedef struct doorbell_remote doorbell_remote;

/**
 * A value for every setting.
 */
typedef struct doorbell_settings doorbell_settings;

/**
 * All that a peer needs to reach an endpoint. It contains the endpoint's secret.
 */
typedef struct doorbell_address {
    /**
     * The same on every architecture.
     */
    uint8_t bytes[64];
} doorbell_address;

/**
 * What travels with a request for a connection, or with the answer.
 */
typedef struct doorbell_private_data {
    /**
     * How many of the bytes count.
     */
    size_t length;
    /**
     * The bytes.
     */
    uint8_t bytes[96];
} doorbell_private_data;

/**
 * How an operation ended. All but `error` are set only for a message that was received or probed, and
 * `data` for an atomic.
 */
typedef struct doorbell_status {
    /**
     * Zero, or a `doorbell_code`.
     */
    int error;
    /**
     * The sender.
     */
    uint32_t peer;
    /**
     * The tag, or for an untagged message the number of its receive queue.
     */
    uint64_t tag;
    /**
     * The message's true length, even if it was truncated.
     */
    uint64_t length;
    /**
     * The immediate data, or the value that an atomic fetched.
     */
    uint64_t data;
    /**
     * Whether `data` is set.
     */
    bool has_data;
} doorbell_status;

/**
 * A posted operation. It is the caller's plain data, and may be moved.
 */
typedef struct doorbell_request {
    /**
     * Zero once the operation is over, which it may be as soon as it is posted.
     */
    uint64_t handle;
    /**
     * Valid when `handle` is zero.
     */
    struct doorbell_status status;
} doorbell_request;

/**
 * Someone who has asked a listener for a connection, and waits to be accepted or rejected.
 */
typedef struct doorbell_caller {
    /**
     * For `doorbell_accept` or `doorbell_reject`.
     */
    uint32_t handle;
    /**
     * The port that it called.
     */
    uint32_t port;
    /**
     * What it sent along.
     */
    struct doorbell_private_data private_data;
} doorbell_caller;

/**
 * Packs or unpacks exactly the `length` bytes from `offset` in a message, at `bytes`. Fragments may be
 * unpacked in any order. It must not call into the endpoint.
 */
typedef void (*doorbell_packer)(void *context, size_t offset, uint8_t *bytes, size_t length);

/**
 * Everything about a send, a receive or a probe. Zero is the default of each field.
 */
typedef struct doorbell_message {
    /**
     * `sizeof(doorbell_message)`.
     */
    size_t struct_size;
    /**
     * The other side, or for a receive `DOORBELL_ANY_PEER`.
     */
    uint32_t peer;
    /**
     * `DOORBELL_UNTAGGED` and, for a send, its siblings.
     */
    uint32_t flags;
    /**
     * The tag.
     */
    uint64_t tag;
    /**
     * The bits of the tag that a receive does not compare.
     */
    uint64_t ignore;
    /**
     * A send's immediate data.
     */
    uint64_t data;
    /**
     * The bytes, or the context of `packer`.
     */
    void *buffer;
    /**
     * Their length.
     */
    size_t length;
    /**
     * If set, the pieces of the message, in place of `buffer` and `length`. The array must stay valid
     * until the operation is over.
     */
    const struct iovec *pieces;
    /**
     * How many there are.
     */
    size_t piece_count;
    /**
     * If set, it produces or consumes the `length` bytes.
     */
    doorbell_packer packer;
} doorbell_message;

/**
 * An atomic operation on one word of a region.
 */
typedef struct doorbell_atomic {
    /**
     * The region.
     */
    const struct doorbell_remote *remote;
    /**
     * The word's offset in it.
     */
    uint64_t offset;
    /**
     * The word's size in bytes, 4 or 8, to which it must be aligned.
     */
    uint32_t size;
    /**
     * A `doorbell_operation`.
     */
    uint32_t operation;
    /**
     * The operand.
     */
    uint64_t operand;
    /**
     * What `DOORBELL_ATOMIC_COMPARE_SWAP` looks for.
     */
    uint64_t expected;
} doorbell_atomic;

/**
 * An entry of the completion queue.
 */
typedef struct doorbell_completion {
    /**
     * What was given to `doorbell_notify` or `doorbell_post_recv_many`.
     */
    uint64_t context;
    /**
     * Where in a multi-receive buffer this message lies. Null for the buffer itself and for all else.
     */
    void *part;
    /**
     * How the operation ended.
     */
    struct doorbell_status status;
} doorbell_completion;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Learns an address, and yields its handle, which is never zero. The connection is made on first use by
 * either side. An address has one handle, and the endpoint's own is a peer like any other.
 */
int doorbell_peer_add(struct doorbell_endpoint *endpoint,
                      const struct doorbell_address *address,
                      uint32_t *peer);

/**
 * Gives a handle up, without waiting. Its connection ends once the sends on it have finished, and its
 * messages that were not received are dropped.
 */
int doorbell_peer_remove(struct doorbell_endpoint *endpoint, uint32_t peer);

/**
 * Yields the static name of the link behind a peer's path number `index`, quickest first, such as `"shm"`.
 * It is null beyond the last, and unless the peer is connected.
 */
int doorbell_peer_path(struct doorbell_endpoint *endpoint, uint32_t peer, size_t index, const char **link);

/**
 * What the peer sent with its request, acceptance or rejection.
 */
int doorbell_peer_private_data(struct doorbell_endpoint *endpoint,
                               uint32_t peer,
                               struct doorbell_private_data *data);

/**
 * Connects now if need be, and is over when the connection is made. A null `request` waits.
 */
int doorbell_peer_connected(struct doorbell_endpoint *endpoint,
                            uint32_t peer,
                            struct doorbell_request *request);

/**
 * Is over when the connection ends: with success if one side disconnected, and otherwise with the cause.
 * A null `request` waits.
 */
int doorbell_peer_watch(struct doorbell_endpoint *endpoint, uint32_t peer, struct doorbell_request *request);

/**
 * Ends a connection once the operations on it have finished and the peer has agreed. Messages that have
 * arrived can still be received. A null `request` waits.
 */
int doorbell_peer_disconnect(struct doorbell_endpoint *endpoint,
                             uint32_t peer,
                             struct doorbell_request *request);

/**
 * Takes requests for connections on a port, which is any number but zero: from holders of the endpoint's
 * address, or with `admit_anyone` also from those who lack its secret.
 */
int doorbell_listen(struct doorbell_endpoint *endpoint, uint32_t port, bool admit_anyone);

/**
 * Stops listening. Those who have asked already are still reported.
 */
int doorbell_stop_listening(struct doorbell_endpoint *endpoint, uint32_t port);

/**
 * Waits up to `timeout_ns` for the next caller to any port. Otherwise `DOORBELL_TIMED_OUT`.
 */
int doorbell_next_caller(struct doorbell_endpoint *endpoint,
                         int64_t timeout_ns,
                         struct doorbell_caller *caller);

/**
 * Accepts a caller onto a shared receive queue or `DOORBELL_OWN_QUEUE`, and yields its peer handle.
 */
int doorbell_accept(struct doorbell_endpoint *endpoint,
                    uint32_t caller,
                    uint32_t queue,
                    const void *private_data,
                    size_t length,
                    uint32_t *peer);

/**
 * Refuses a caller, who gets `DOORBELL_REJECTED` and this private data.
 */
int doorbell_reject(struct doorbell_endpoint *endpoint,
                    uint32_t caller,
                    const void *private_data,
                    size_t length);

/**
 * Asks a listener for a new connection, without waiting, and yields its peer handle. Sends may be posted
 * at once, and `doorbell_peer_connected` tells how the request ends.
 */
int doorbell_connect(struct doorbell_endpoint *endpoint,
                     const struct doorbell_address *address,
                     uint32_t port,
                     uint32_t queue,
                     const void *private_data,
                     size_t length,
                     uint32_t *peer);

/**
 * The defaults, changed by the `DOORBELL_*` variables.
 */
int doorbell_settings_new(struct doorbell_settings **settings);

/**
 * Sets one setting, such as `"eager_limit"` to `"16k"`.
 */
int doorbell_settings_set(struct doorbell_settings *settings, const char *name, const char *value);

/**
 * Frees settings. Domains that were made from them keep their own copy.
 */
void doorbell_settings_free(struct doorbell_settings *settings);

/**
 * A domain with these settings, or with those of the environment if `settings` is null.
 */
int doorbell_domain_new(const struct doorbell_settings *settings, struct doorbell_domain **domain);

/**
 * Frees a domain's handle and its buffers. Its endpoints and regions stay valid.
 */
void doorbell_domain_free(struct doorbell_domain *domain);

/**
 * A zeroed buffer that starts on a page and that local peers can map, so that a long message from any part
 * of it is copied once. A peer that has mapped one buffer can read and write all of the domain's.
 */
int doorbell_buffer_new(const struct doorbell_domain *domain, size_t length, void **buffer);

/**
 * Frees a buffer that no operation uses any more. Null is no buffer.
 */
int doorbell_buffer_free(const struct doorbell_domain *domain, void *buffer);

/**
 * A region of new zeroed memory that local peers map, so that their accesses need no call by its owner.
 * `key` points to the key to use, or is null for a random one.
 */
int doorbell_region_new(const struct doorbell_domain *domain,
                        size_t length,
                        uint32_t access,
                        const uint64_t *key,
                        struct doorbell_region **region);

/**
 * A region of the caller's memory, which must stay valid until the region is freed. Peers' accesses are
 * carried out when the endpoint that they are connected to makes progress.
 */
int doorbell_region_register(const struct doorbell_domain *domain,
                             void *start,
                             size_t length,
                             uint32_t access,
                             const uint64_t *key,
                             struct doorbell_region **region);

/**
 * The number by which peers name a region.
 */
uint64_t doorbell_region_key(const struct doorbell_region *region);

/**
 * A region's first byte.
 */
void *doorbell_region_start(const struct doorbell_region *region);

/**
 * Closes a region to peers, and frees its memory if `doorbell_region_new` made that.
 */
void doorbell_region_free(struct doorbell_region *region);

/**
 * An endpoint in `domain`. If that is null it gets its own, with the settings of the environment.
 */
int doorbell_endpoint_new(const struct doorbell_domain *domain, struct doorbell_endpoint **endpoint);

/**
 * Disconnects from every peer. It finishes the operations that were started, and waits until each peer has
 * taken what was sent to it or is lost: `DOORBELL_TIMED_OUT` after `close_timeout`. A stopped peer may then
 * still finish a copy into a buffer from `doorbell_buffer_new`, whose receive is not over until it has.
 */
int doorbell_endpoint_close(struct doorbell_endpoint *endpoint);

/**
 * Closes an endpoint if need be, and frees it. Returns what the closing did. Null is no endpoint.
 */
int doorbell_endpoint_free(struct doorbell_endpoint *endpoint);

/**
 * An endpoint's address.
 */
int doorbell_endpoint_address(struct doorbell_endpoint *endpoint, struct doorbell_address *address);

/**
 * Takes the secret out of an address. It then reaches only listeners that admit anyone.
 */
int doorbell_address_remove_secret(struct doorbell_address *address);

/**
 * Moves messages along once, without waiting. `worked`, unless null, says whether anything happened.
 */
int doorbell_progress(struct doorbell_endpoint *endpoint, bool *worked);

/**
 * For event loops, once progress has found nothing to do: yields a descriptor that becomes readable when
 * there is news, and the most nanoseconds to wait for that, or -1. Then make progress again.
 */
int doorbell_prepare_to_sleep(struct doorbell_endpoint *endpoint, int *descriptor, int64_t *timeout_ns);

/**
 * A handle to an endpoint's counters.
 */
int doorbell_counters_new(struct doorbell_endpoint *endpoint, struct doorbell_counters **counters);

/**
 * Reads a counter by its name, such as `"messages_sent"`.
 */
int doorbell_counters_read(const struct doorbell_counters *counters, const char *name, uint64_t *value);

/**
 * Frees a handle to counters.
 */
void doorbell_counters_free(struct doorbell_counters *counters);

/**
 * A static description of a code.
 */
const char *doorbell_strerror(int code);

/**
 * The full message of this thread's last failure to make, set or close something, such as which setting
 * was wrong and what it accepts. It is valid until the thread's next such failure.
 */
const char *doorbell_last_error(void);

/**
 * Sends a tagged message, and returns when the buffer is free again. A short one then arrives even if this
 * process makes no further call. A long one waits for its receive, and the first for the connection.
 */
int doorbell_send(struct doorbell_endpoint *endpoint,
                  uint32_t peer,
                  const void *buffer,
                  size_t length,
                  uint64_t tag);

/**
 * Starts to send a tagged message.
 */
int doorbell_post_send(struct doorbell_endpoint *endpoint,
                       uint32_t peer,
                       const void *buffer,
                       size_t length,
                       uint64_t tag,
                       struct doorbell_request *request);

/**
 * Receives the oldest message from `peer` whose tag equals `tag` in the bits that are not in `ignore`.
 * Returns `status->error`. `status` may be null, and is also set if the message is truncated.
 */
int doorbell_recv(struct doorbell_endpoint *endpoint,
                  uint32_t peer,
                  void *buffer,
                  size_t length,
                  uint64_t tag,
                  uint64_t ignore,
                  struct doorbell_status *status);

/**
 * Starts a receive as `doorbell_recv` describes it.
 */
int doorbell_post_recv(struct doorbell_endpoint *endpoint,
                       uint32_t peer,
                       void *buffer,
                       size_t length,
                       uint64_t tag,
                       uint64_t ignore,
                       struct doorbell_request *request);

/**
 * Starts any kind of send.
 */
int doorbell_post_send_message(struct doorbell_endpoint *endpoint,
                               const struct doorbell_message *message,
                               struct doorbell_request *request);

/**
 * Starts any kind of receive.
 */
int doorbell_post_recv_message(struct doorbell_endpoint *endpoint,
                               const struct doorbell_message *message,
                               struct doorbell_request *request);

/**
 * Posts one contiguous buffer for many messages, which are laid one after another at multiples of eight
 * bytes. The completion queue reports each with `context`, and after them the buffer itself: when less than
 * `min_free` is left, when a message does not fit, or when `request` is cancelled. A message holds a
 * request until it is reported. If none is left, the buffer ends with `DOORBELL_TOO_MANY_REQUESTS`, and
 * the message waits for the next receive.
 */
int doorbell_post_recv_many(struct doorbell_endpoint *endpoint,
                            const struct doorbell_message *message,
                            size_t min_free,
                            uint64_t context,
                            struct doorbell_request *request);

/**
 * Waits up to `timeout_ns` until a receive for `message` would match, and describes what it would get.
 * Otherwise `DOORBELL_TIMED_OUT`. Unless `claim` is null, the message is set aside under that handle.
 */
int doorbell_probe(struct doorbell_endpoint *endpoint,
                   const struct doorbell_message *message,
                   int64_t timeout_ns,
                   struct doorbell_status *status,
                   uint64_t *claim);

/**
 * Starts to receive a claimed message into the bytes that `message` describes.
 */
int doorbell_post_recv_claimed(struct doorbell_endpoint *endpoint,
                               uint64_t claim,
                               const struct doorbell_message *message,
                               struct doorbell_request *request);

/**
 * Asks a peer about its region with this key, waits for the answer, and maps the region if it can.
 */
int doorbell_remote_attach(struct doorbell_endpoint *endpoint,
                           uint32_t peer,
                           uint64_t key,
                           struct doorbell_remote **remote);

/**
 * A peer's region, without asking it. Every access then waits for the peer to make progress.
 */
int doorbell_remote_new(uint32_t peer, uint64_t key, struct doorbell_remote **remote);

/**
 * Whether accesses to a region can complete while its owner makes no call.
 */
bool doorbell_remote_is_direct(const struct doorbell_remote *remote);

/**
 * Frees a handle to a peer's region. Operations on it go on.
 */
void doorbell_remote_free(struct doorbell_remote *remote);

/**
 * Writes to a region. It is over when the buffer is free again; `doorbell_flush` waits for the target, and
 * reports what only the target can tell. A null `request` waits.
 */
int doorbell_put(struct doorbell_endpoint *endpoint,
                 const struct doorbell_remote *remote,
                 uint64_t offset,
                 const void *buffer,
                 size_t length,
                 struct doorbell_request *request);

/**
 * Reads from a region. A null `request` waits.
 */
int doorbell_get(struct doorbell_endpoint *endpoint,
                 const struct doorbell_remote *remote,
                 uint64_t offset,
                 void *buffer,
                 size_t length,
                 struct doorbell_request *request);

/**
 * A put, and then an atomic at the same peer that takes effect only when all the bytes are there. A null
 * `request` waits.
 */
int doorbell_put_signal(struct doorbell_endpoint *endpoint,
                        const struct doorbell_remote *remote,
                        uint64_t offset,
                        const void *buffer,
                        size_t length,
                        const struct doorbell_atomic *signal,
                        struct doorbell_request *request);

/**
 * An atomic whose old value is not wanted. Like a put, it is over when it is on its way. A null `request`
 * waits.
 */
int doorbell_update(struct doorbell_endpoint *endpoint,
                    const struct doorbell_atomic *atomic,
                    struct doorbell_request *request);

/**
 * An atomic that waits, and yields the word's old value.
 */
int doorbell_fetch(struct doorbell_endpoint *endpoint, const struct doorbell_atomic *atomic, uint64_t *old);

/**
 * Starts an atomic whose `status.data` will be the word's old value.
 */
int doorbell_post_fetch(struct doorbell_endpoint *endpoint,
                        const struct doorbell_atomic *atomic,
                        struct doorbell_request *request);

/**
 * Makes the accesses to `peer` that were started before take effect before those started after.
 */
int doorbell_fence(struct doorbell_endpoint *endpoint, uint32_t peer);

/**
 * Is over when all earlier accesses to `peer` have taken effect there. A null `request` waits.
 */
int doorbell_flush(struct doorbell_endpoint *endpoint, uint32_t peer, struct doorbell_request *request);

/**
 * Makes progress until `done(context)` holds, as when a word of a region is to change. `done` must not
 * call into the endpoint. Returns `DOORBELL_TIMED_OUT` after `timeout_ns`.
 */
int doorbell_wait_until(struct doorbell_endpoint *endpoint,
                        bool (*done)(void *context),
                        void *context,
                        int64_t timeout_ns);

/**
 * Waits for an operation, and returns its `status.error`.
 */
int doorbell_wait(struct doorbell_endpoint *endpoint, struct doorbell_request *request);

/**
 * Waits for all the operations, and returns the first `status.error` that is not zero.
 */
int doorbell_wait_all(struct doorbell_endpoint *endpoint, struct doorbell_request *requests, size_t count);

/**
 * Waits up to `timeout_ns` (-1: for ever; 0: makes progress once) until one of the operations is over, and
 * yields its index. Its request then has its status. Otherwise `DOORBELL_TIMED_OUT`.
 */
int doorbell_wait_any(struct doorbell_endpoint *endpoint,
                      struct doorbell_request *requests,
                      size_t count,
                      int64_t timeout_ns,
                      size_t *index);

/**
 * Makes progress once if the operation is not over. If it is then, `handle` is zero and `status` is set.
 */
int doorbell_test(struct doorbell_endpoint *endpoint, struct doorbell_request *request);

/**
 * Asks that a send, a receive or a watch end early. It must still be waited for, and then either has the
 * error `DOORBELL_CANCELLED` and delivered nothing, or has ended as it would have.
 */
int doorbell_cancel(struct doorbell_endpoint *endpoint, const struct doorbell_request *request);

/**
 * Has the completion queue report an operation, with `context`, in place of a wait for its request. The
 * request's `handle` must not be zero.
 */
int doorbell_notify(struct doorbell_endpoint *endpoint,
                    const struct doorbell_request *request,
                    uint64_t context);

/**
 * Takes up to `capacity` entries from the completion queue, oldest first, and yields their `count`. It
 * waits up to `timeout_ns` for the first, and yields zero if none comes.
 */
int doorbell_completions(struct doorbell_endpoint *endpoint,
                         struct doorbell_completion *completions,
                         size_t capacity,
                         int64_t timeout_ns,
                         size_t *count);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* DOORBELL_H */
