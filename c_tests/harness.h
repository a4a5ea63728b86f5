// What the test programs share. Each gets two fresh directories as arguments, on tmpfs and on disk,
// and passes by printing nothing and exiting with 0.
#ifndef HARNESS_H
#define HARNESS_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <kvloft/kvloft.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

#ifndef CHECK_FAILED
#define CHECK_FAILED() _exit(1)
#endif

static inline void check_at(bool holds, const char *what, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: failed: %s (last error: %s)\n", file, line, what, kvloft_last_error());
        CHECK_FAILED();
    }
}

#define CHECK(condition) check_at((condition), #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == KVLOFT_OK)
// The call fails with KVLOFT_ERROR_`code`, and the message holds `cause`.
#define FAILS(call, code, cause) CHECK((call) == KVLOFT_ERROR_##code && strstr(kvloft_last_error(), cause))

static inline uint64_t next_random(uint64_t *state) {
    uint64_t x = *state += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

static inline void fill(void *data, size_t size, uint64_t seed) {
    seed = next_random(&seed);
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = next_random(&seed);
        memcpy((char *)data + at, &word, size - at < 8 ? size - at : 8);
    }
}

static inline void *filled(size_t size, uint64_t seed) {
    void *data = malloc(size);
    fill(data, size, seed);
    return data;
}

static inline bool holds(const void *data, size_t size, uint64_t seed) {
    void *expected = filled(size, seed);
    bool is_equal = memcmp(data, expected, size) == 0;
    free(expected);
    return is_equal;
}

static inline double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

// The store at `directory`/`rest`, where `rest` may end in options.
static inline kvloft_store *connect_to(const char *directory, const char *rest) {
    char url[4096];
    kvloft_store *store;
    CHECK(snprintf(url, sizeof url, "%s/%s", directory, rest) < (int)sizeof url);
    OK(kvloft_store_connect(url, NULL, &store));
    return store;
}

// For the programs that run on every back end: an argument is a URL with options or a scheme, or else a
// directory to make a store in.
static inline kvloft_store *connect_to_argument(const char *argument) {
    kvloft_store *store;
    if (!strpbrk(argument, "?:")) return connect_to(argument, "kv?size=16MiB");
    OK(kvloft_store_connect(argument, NULL, &store));
    return store;
}

static inline kvloft_item item_of(const char *name, void *data, size_t size) {
    kvloft_item item;
    memset(&item, 0, sizeof item);
    item.name = name;
    item.data = data;
    item.size = size;
    return item;
}

// Puts the bytes that follow from `seed`, and gives the outcome.
static inline uint32_t put_seeded(kvloft_store *store, const char *name, size_t size, uint64_t seed) {
    kvloft_item item = item_of(name, filled(size, seed), size);
    OK(kvloft_store_batch_put(store, &item, 1, sizeof item, 0, NULL));
    free(item.data);
    return item.outcome;
}

// Gives the outcome of a get. A hit must be the bytes that follow from `seed`.
static inline uint32_t get_seeded(kvloft_store *store, const char *name, size_t size, uint64_t seed) {
    kvloft_item item = item_of(name, malloc(size), size);
    OK(kvloft_store_batch_get(store, &item, 1, sizeof item, 0, NULL));
    CHECK(item.outcome != KVLOFT_ITEM_DONE || holds(item.data, size, seed));
    free(item.data);
    return item.outcome;
}

static inline bool exists(kvloft_store *store, const char *name) {
    kvloft_item item = item_of(name, NULL, 0);
    OK(kvloft_store_batch_exists(store, &item, 1, sizeof item, 0, NULL));
    return item.outcome == KVLOFT_ITEM_DONE;
}

static inline kvloft_stats tier_stats(kvloft_store *store, uint32_t tier) {
    kvloft_stats stats;
    stats.struct_size = sizeof stats;
    OK(kvloft_store_stats(store, tier, 0, &stats));
    return stats;
}

static inline kvloft_stats stats_of(kvloft_store *store) { return tier_stats(store, 0); }

static inline uint64_t purge_prefix(kvloft_store *store, const char *prefix) {
    kvloft_purge_request request;
    uint64_t count;
    memset(&request, 0, sizeof request);
    request.struct_size = sizeof request;
    request.prefix = prefix;
    OK(kvloft_store_purge(store, &request, &count));
    return count;
}

// Waits for an operation to retire, frees it, and gives its last state.
static inline kvloft_op_state finish(kvloft_op *op) {
    kvloft_op_state state;
    state.struct_size = sizeof state;
    OK(kvloft_op_wait(op, 60000, &state));
    CHECK(state.done && state.retired);
    OK(kvloft_op_free(op));
    return state;
}

static inline void expect_success(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0);
}

#endif
