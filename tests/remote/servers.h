// Starts, freezes and kills real servers, and what both servers' tests check.
#ifndef SERVERS_H
#define SERVERS_H

#include "harness.h"

#include <arpa/inet.h>
#include <signal.h>
#include <spawn.h>

#define EVENTUALLY(condition)                                   \
    for (double start_ = now_ms(); !(condition); usleep(10000)) \
    check_at(now_ms() - start_ < 60000, "in time: " #condition, __FILE__, __LINE__)

// A socket to a port on loopback, or -1.
static inline int dial(int port) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return connect(descriptor, (struct sockaddr *)&address, sizeof address) == 0 ? descriptor
                                                                                 : (close(descriptor), -1);
}

static inline pid_t start_command(const char *command) {
    pid_t process;
    CHECK(posix_spawn(&process, "/bin/sh", NULL, NULL, (char *[]){"sh", "-c", (char *)command, NULL},
                      environ) == 0);
    return process;
}

static inline pid_t start_server(const char *command, int port) {
    const pid_t server = start_command(command);
    EVENTUALLY(close(dial(port)) == 0);
    return server;
}

static inline void freeze(pid_t server) {
    CHECK(kill(server, SIGSTOP) == 0 && waitpid(server, NULL, WUNTRACED) == server);
}
static inline void thaw(pid_t server) { CHECK(kill(server, SIGCONT) == 0); }
static inline void stop(pid_t server) {
    CHECK(kill(server, SIGKILL) == 0 && waitpid(server, NULL, 0) == server);
}

static inline bool can_put(kvloft_store *store, const char *name) {
    kvloft_item item = item_of(name, "1", 1);
    return kvloft_store_batch_put(store, &item, 1, sizeof item, 1000, NULL) == KVLOFT_OK &&
           item.outcome == KVLOFT_ITEM_DONE;
}

// A stack of a fresh directory over `url`.
static inline kvloft_store *stack_over(const char *url) {
    static int count;
    char rest[4096];
    CHECK(snprintf(rest, sizeof rest, "stack%d?size=16M;%s", count++, url) < (int)sizeof rest);
    return connect_to(getenv("SCRATCH"), rest);
}

// The query fails, and is not a miss. Gives the status.
static inline kvloft_status failed_query(kvloft_store *store, uint32_t timeout_ms) {
    char byte;
    kvloft_item item = item_of("elsewhere", &byte, 1);
    const double start = now_ms();
    const kvloft_status status = kvloft_store_batch_get(store, &item, 1, sizeof item, timeout_ms, NULL);
    CHECK(status != KVLOFT_OK && item.outcome == KVLOFT_ITEM_FAILED && now_ms() - start < timeout_ms + 2000);
    return status;
}

// A cache of one-token blocks, and a sequence with `blocks` of them to match.
typedef struct {
    kvloft_cache *cache;
    kvloft_sequence *sequence;
} Prompt;

static inline Prompt prompt_on(kvloft_store *store, size_t blocks) {
    static const uint32_t tokens[64];
    kvloft_cache_options options = {.struct_size = sizeof options, .block_tokens = 1, .store = store};
    Prompt prompt;
    OK(kvloft_cache_open(&(kvloft_field){"weights", "w", 1}, 1, &options, &prompt.cache));
    OK(kvloft_sequence_new(prompt.cache, tokens, blocks + 1, NULL, &prompt.sequence));
    return prompt;
}

static inline void publish_blocks(Prompt prompt, size_t blocks) {
    for (size_t block = 0; block < blocks; block++) {
        kvloft_publish_request request = {.struct_size = sizeof request,
                                          .sequence = prompt.sequence,
                                          .block = block,
                                          .data = filled(300 * KIB, block),
                                          .size = 300 * KIB};
        kvloft_publish_result result = {.struct_size = sizeof result};
        OK(kvloft_cache_publish(prompt.cache, &request, &result, NULL));
        free((void *)request.data);
    }
}

// Every block of the match must be the one that was published.
static inline kvloft_match_result resume(Prompt prompt, uint32_t timeout_ms) {
    kvloft_match_request request = {
        .struct_size = sizeof request, .sequence = prompt.sequence, .timeout_ms = timeout_ms};
    kvloft_match_result result = {.struct_size = sizeof result};
    OK(kvloft_cache_acquire(prompt.cache, &request, &result, NULL));
    for (size_t part = 0; part < result.n_parts; part++) {
        kvloft_borrow *borrow;
        const void *data;
        size_t size;
        OK(kvloft_lease_borrow(prompt.cache, result.lease, part, 0, &borrow));
        OK(kvloft_borrow_bytes(borrow, &data, &size));
        CHECK(size == 300 * KIB && holds(data, size, part));
        OK(kvloft_borrow_release(borrow));
    }
    OK(kvloft_lease_release(prompt.cache, result.lease));
    return result;
}

static inline void end_prompt(Prompt prompt) {
    OK(kvloft_sequence_free(prompt.sequence) | kvloft_cache_close(prompt.cache));
}

// A server that is frozen costs a stack the remote part of a match, and only until it thaws.
static inline void a_stack_outlives_a_frozen_server(const char *url, pid_t server) {
    kvloft_store *remote = connect_to_argument(url), *stack = stack_over(url);
    const Prompt far = prompt_on(remote, 40), near = prompt_on(stack, 40);
    publish_blocks(far, 40);
    publish_blocks(near, 3);
    OK(kvloft_store_flush(stack, 0));

    freeze(server);
    kvloft_match_result match = resume(near, 50);
    CHECK(match.n_tokens == 3 && match.stop == KVLOFT_STOP_DEADLINE && !tier_stats(stack, 1).is_down);
    CHECK(failed_query(stack, 400) == KVLOFT_ERROR_TIMEOUT && tier_stats(stack, 1).is_down);
    match = resume(near, 0);
    CHECK(match.n_tokens == 3 && match.stop == KVLOFT_STOP_TIER_DOWN && can_put(stack, "while frozen"));
    OK(kvloft_store_flush(stack, 0));
    CHECK(tier_stats(stack, 1).dropped_writes == 1);
    kvloft_purge_request purge = {.struct_size = sizeof purge, .prefix = "while", .timeout_ms = 100};
    FAILS(kvloft_store_purge(stack, &purge, NULL), TIMEOUT, "://127.0.0.1");
    CHECK(exists(stack, "while frozen"));

    thaw(server);
    EVENTUALLY(!tier_stats(stack, 1).is_down);
    CHECK(resume(near, 0).n_tokens == 40 && stats_of(stack).objects == 41 && resume(far, 0).n_tokens == 40);
    end_prompt(far);
    end_prompt(near);
    CHECK(purge_prefix(remote, "kv1/") == 40);
    OK(kvloft_store_close(remote, 0) | kvloft_store_close(stack, 0));
}

// The same handles work before the server starts, and after it is killed and started again.
static inline void stores_outlive_their_server(const char *url, void (*start)(void), void (*end)(void)) {
    kvloft_store *alone, *stack = stack_over(url);
    FAILS(kvloft_store_connect(url, NULL, &alone), IO, "://127.0.0.1");
    CHECK(tier_stats(stack, 1).is_down && can_put(stack, "early") && exists(stack, "early"));
    for (int life = 0; life < 2; life++) {
        start();
        if (life == 0) alone = connect_to_argument(url);
        EVENTUALLY(can_put(alone, "name"));
        EVENTUALLY(!tier_stats(stack, 1).is_down && can_put(stack, "behind") &&
                   kvloft_store_flush(stack, 0) == KVLOFT_OK && exists(alone, "behind"));
        end();
        for (int i = 0; i < 4; i++) failed_query(alone, 1000);
        CHECK(stats_of(alone).is_down && failed_query(stack, 1000) && exists(stack, "early"));
    }
    OK(kvloft_store_close(alone, 0) | kvloft_store_close(stack, 0));
}

#endif
