// The soak's work: every way to write and read, with each hit compared to the bytes that its name implies.
#ifndef CHURN_H
#define CHURN_H

#include "harness.h"

enum { NAMES = 600, HOT = 512, HOT_BATCH = 128, HOT_BYTES = 256, LARGEST = 700 << 10 };
enum { BLOCK_TOKENS = 4, BLOCKS = 4, BLOCK_BYTES = 3000, TENANTS = 8, PROMPTS = 8 };
// A frozen writer may hold the lock, and a short wait keeps the others at work.
enum { WRITE_TIMEOUT_MS = 20, READ_TIMEOUT_MS = 600000 };

typedef struct {
    uint64_t reads, read_bytes, writes, busy;
} Tally;

typedef struct {
    kvloft_store *store;
    kvloft_cache *cache;
    uint64_t seed;
    Tally tally;
    char buffer[LARGEST];
} Churner;

// Object `id` is `size` bytes of `noise` from offset 8 × `id`, so checking one costs a memcmp.
static char noise[LARGEST + (64 << 10)];
static char hot_names[HOT][16];

static inline void prepare_churn(void) {
    fill(noise, sizeof noise, 1);
    for (int id = 0; id < HOT; id++) snprintf(hot_names[id], sizeof *hot_names, "hot/%d", id);
}

static inline char *bytes_of(uint64_t id) { return noise + 8 * id; }

static inline void verify(Churner *churner, const void *data, size_t size, uint64_t id) {
    CHECK(memcmp(data, bytes_of(id), size) == 0);
    churner->tally.reads++;
    churner->tally.read_bytes += size;
}

static inline bool in_time(Churner *churner, kvloft_status status) {
    CHECK(status == KVLOFT_OK || status == KVLOFT_ERROR_BUSY || status == KVLOFT_ERROR_TIMEOUT);
    churner->tally.busy += status != KVLOFT_OK;
    return status == KVLOFT_OK;
}

static inline void put(Churner *churner, kvloft_item item, uint64_t id) {
    item.data = bytes_of(id);
    churner->tally.writes += in_time(
        churner, kvloft_store_batch_put(churner->store, &item, 1, sizeof item, WRITE_TIMEOUT_MS, NULL));
}

static inline void verify_borrow(Churner *churner, kvloft_borrow *borrow, size_t expected_size, uint64_t id) {
    const void *data;
    size_t size;
    OK(kvloft_borrow_bytes(borrow, &data, &size));
    CHECK(size == expected_size);
    verify(churner, data, size, id);
    OK(kvloft_borrow_release(borrow));
}

// Small objects in a batch. What is missing is stored again.
static inline void read_hot(Churner *churner) {
    kvloft_item items[HOT_BATCH];
    const size_t first = next_random(&churner->seed) % (HOT - HOT_BATCH + 1);
    for (size_t i = 0; i < HOT_BATCH; i++)
        items[i] =
            item_of(hot_names[first + i], churner->buffer + i * HOT_BYTES, 8 + (first + i) % (HOT_BYTES - 8));
    OK(kvloft_store_batch_get(churner->store, items, HOT_BATCH, sizeof *items, READ_TIMEOUT_MS, NULL));
    const uint64_t busy = churner->tally.busy;
    for (size_t i = 0; i < HOT_BATCH; i++) {
        const uint64_t id = NAMES + first + i;
        CHECK(items[i].outcome == KVLOFT_ITEM_DONE || items[i].outcome == KVLOFT_ITEM_MISSING);
        if (items[i].outcome == KVLOFT_ITEM_DONE) verify(churner, items[i].data, items[i].size, id);
        else if (churner->tally.busy == busy) put(churner, items[i], id);
    }
}

static inline void write_one(Churner *churner, kvloft_item item, uint64_t id, bool in_place) {
    char parent[32], group[32];
    snprintf(parent, sizeof parent, "t%d/%d", (int)(id - 1) % 7, (int)id - 1);
    snprintf(group, sizeof group, "g%d", (int)id / 2);
    item.parent = id % 8 ? parent : NULL;
    item.group = id < NAMES / 4 ? group : NULL;
    if (!in_place) {
        put(churner, item, id);
        return;
    }
    kvloft_reservation *room;
    size_t size;
    if (!in_time(churner,
                 kvloft_store_reserve(churner->store, &item, sizeof item, WRITE_TIMEOUT_MS, &room)) ||
        !room)
        return;
    OK(kvloft_reservation_bytes(room, &item.data, &size));
    memcpy(item.data, bytes_of(id), size);
    churner->tally.writes += in_time(churner, kvloft_reservation_commit(room, WRITE_TIMEOUT_MS, NULL));
}

static inline void read_one(Churner *churner, kvloft_item item, uint64_t id, bool in_place) {
    if (in_place) {
        kvloft_borrow *borrow;
        OK(kvloft_store_borrow(churner->store, &item, sizeof item, READ_TIMEOUT_MS, &borrow));
        if (borrow) verify_borrow(churner, borrow, item.size, id);
    } else {
        kvloft_op *op = NULL;
        kvloft_op_state state = {.struct_size = sizeof state};
        item.data = churner->buffer;
        OK(kvloft_store_batch_get(churner->store, &item, 1, sizeof item, READ_TIMEOUT_MS,
                                  id % 16 == 1 ? &op : NULL));
        if (op) OK(kvloft_op_wait(op, READ_TIMEOUT_MS, &state) || state.status || kvloft_op_free(op));
        if (item.outcome == KVLOFT_ITEM_DONE) verify(churner, item.data, item.size, id);
    }
    CHECK(item.outcome == KVLOFT_ITEM_DONE || item.outcome == KVLOFT_ITEM_MISSING);
}

// A request to the prefix cache. Every tenant sends the same prompts, and has bytes of its own.
static inline void serve(Churner *churner) {
    const uint32_t tenant = next_random(&churner->seed) % TENANTS,
                   prompt = next_random(&churner->seed) % PROMPTS;
    const uint64_t first_id = NAMES + HOT + (tenant * PROMPTS + prompt) * BLOCKS;
    const uint32_t tokens[BLOCKS * BLOCK_TOKENS + 1] = {prompt};
    const kvloft_scope scope = {.struct_size = sizeof scope, .salt = &tenant, .salt_size = sizeof tenant};
    kvloft_sequence *sequence;
    OK(kvloft_sequence_new(churner->cache, tokens, COUNT(tokens), &scope, &sequence));

    const kvloft_match_request match = {
        .struct_size = sizeof match, .sequence = sequence, .timeout_ms = READ_TIMEOUT_MS};
    kvloft_match_result found = {.struct_size = sizeof found};
    OK(kvloft_cache_acquire(churner->cache, &match, &found, NULL));
    for (size_t part = 0; part < found.n_parts; part++) {
        kvloft_borrow *borrow;
        const kvloft_status status =
            kvloft_lease_borrow(churner->cache, found.lease, part, READ_TIMEOUT_MS, &borrow);
        // The lease expires if this process is frozen for long.
        CHECK(status == KVLOFT_OK || status == KVLOFT_ERROR_STALE);
        if (status == KVLOFT_OK) verify_borrow(churner, borrow, BLOCK_BYTES, first_id + part);
    }
    if (found.lease) kvloft_lease_release(churner->cache, found.lease);

    for (size_t block = found.n_parts; block < BLOCKS; block++) {
        const kvloft_publish_request request = {.struct_size = sizeof request,
                                                .timeout_ms = WRITE_TIMEOUT_MS,
                                                .sequence = sequence,
                                                .block = block,
                                                .data = bytes_of(first_id + block),
                                                .size = BLOCK_BYTES};
        kvloft_publish_result result = {.struct_size = sizeof result};
        churner->tally.writes +=
            in_time(churner, kvloft_cache_publish(churner->cache, &request, &result, NULL));
    }
    OK(kvloft_sequence_free(sequence));
}

static inline void churn_once(Churner *churner) {
    uint64_t id = next_random(&churner->seed) % NAMES, size_seed = id;
    const uint64_t choice = next_random(&churner->seed) % 4096;
    const size_t size = 1 + next_random(&size_seed) % (id % 32 ? 40 * KIB : LARGEST);
    char name[32];
    snprintf(name, sizeof name, "t%d/%d", (int)id % 7, (int)id);
    read_hot(churner);
    if (choice == 0) {
        const kvloft_purge_request request = {.struct_size = sizeof request,
                                              .prefix = id % 4 ? "t3/" : "kv1/"};
        in_time(churner, kvloft_store_purge(churner->store, &request, &id));
    } else if (choice % 16 == 15) {
        serve(churner);
    } else {
        (choice & 1 ? read_one : write_one)(churner, item_of(name, NULL, size), id, choice & 2);
    }
}

static inline void open_churner(Churner *churner, const char *url) {
    const kvloft_field identity = {"weights", "soak", 4};
    OK(kvloft_store_connect(url, NULL, &churner->store));
    const kvloft_cache_options options = {
        .struct_size = sizeof options, .block_tokens = BLOCK_TOKENS, .store = churner->store};
    OK(kvloft_cache_open(&identity, 1, &options, &churner->cache));
}

static inline void close_churner(Churner *churner) {
    OK(kvloft_cache_close(churner->cache));
    in_time(churner, kvloft_store_close(churner->store, READ_TIMEOUT_MS));
}

#endif
