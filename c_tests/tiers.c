// Memory over disk, the limit on a day's writes, and the queue.
#include "harness.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>

static const char *memory, *disk;

// The two tiers alone, and the stack of them.
typedef struct {
    kvloft_store *fast, *slow, *stack;
} Tiers;

static Tiers open_tiers(const char *name, const char *slow_options) {
    char rest[8192];
    Tiers tiers;
    snprintf(rest, sizeof rest, "%s?size=2M;%s/%s?%s", name, disk, name, slow_options);
    tiers.stack = connect_to(memory, rest);
    tiers.fast = connect_to(memory, name);
    tiers.slow = connect_to(disk, name);
    return tiers;
}

static void close_tiers(Tiers tiers) {
    OK(kvloft_store_close(tiers.stack, 0) | kvloft_store_close(tiers.fast, 0) |
       kvloft_store_close(tiers.slow, 0));
}

static void writes_go_behind_and_reads_promote(void) {
    const Tiers t = open_tiers("promote", "size=16M");
    CHECK(put_seeded(t.stack, "a", 100 * KIB, 1) == KVLOFT_ITEM_DONE && exists(t.fast, "a"));
    OK(kvloft_store_flush(t.stack, 0));
    CHECK(get_seeded(t.slow, "a", 100 * KIB, 1) == KVLOFT_ITEM_DONE &&
          tier_stats(t.stack, 1).queued_writes == 0);
    CHECK(purge_prefix(t.fast, "") == 1 && exists(t.stack, "a") && !exists(t.fast, "a"));
    CHECK(put_seeded(t.stack, "a", 100 * KIB, 2) == KVLOFT_ITEM_DONE);
    CHECK(get_seeded(t.stack, "a", 100 * KIB, 1) == KVLOFT_ITEM_DONE &&
          get_seeded(t.fast, "a", 100 * KIB, 1) == KVLOFT_ITEM_DONE);

    // A damaged copy in memory is replaced from the disk.
    for (int by_borrow = 0; by_borrow < 2; by_borrow++) {
        char path[4096], *zeros = calloc(1, MIB);
        snprintf(path, sizeof path, "%s/promote/kvloft.arena", memory);
        const int arena = open(path, O_WRONLY);
        CHECK(write(arena, zeros, MIB) == MIB && close(arena) == 0);
        kvloft_item item = item_of("a", NULL, 0);
        kvloft_borrow *borrow = NULL;
        if (by_borrow) OK(kvloft_store_borrow(t.stack, &item, sizeof item, 0, &borrow));
        else item.outcome = get_seeded(t.stack, "a", 100 * KIB, 1);
        CHECK(item.outcome == KVLOFT_ITEM_DONE && get_seeded(t.fast, "a", 100 * KIB, 1) == KVLOFT_ITEM_DONE);
        OK(kvloft_borrow_release(borrow));
        free(zeros);
    }

    CHECK(put_seeded(t.stack, "large", 3 * MIB, 2) == KVLOFT_ITEM_DONE && exists(t.slow, "large"));
    CHECK(get_seeded(t.stack, "large", 3 * MIB, 2) == KVLOFT_ITEM_DONE && exists(t.fast, "a"));

    // The second read overwrites the first, whose name must not be promoted with those bytes.
    char shared[100];
    kvloft_item overlapping[] = {item_of("x", shared, 100), item_of("y", shared, 100)};
    put_seeded(t.slow, "x", 100, 3);
    put_seeded(t.slow, "y", 100, 4);
    OK(kvloft_store_batch_get(t.stack, overlapping, 2, sizeof *overlapping, 0, NULL));
    CHECK(get_seeded(t.stack, "x", 100, 3) == KVLOFT_ITEM_DONE);

    put_seeded(t.stack, "last", MIB, 5);
    OK(kvloft_store_close(t.stack, 0));
    CHECK(exists(t.slow, "last"));
    close_tiers((Tiers){t.fast, t.slow, NULL});
}

enum { MOVING = 8 };
static const char *const moving[MOVING] = {"0", "1", "2", "3", "4", "5", "6", "7"};

static void *read_all(void *stack) {
    char *bytes = malloc(MOVING * 128 * KIB);
    kvloft_item items[MOVING];
    for (int i = 0; i < MOVING; i++) items[i] = item_of(moving[i], bytes + i * 128 * KIB, 128 * KIB);
    OK(kvloft_store_batch_get(stack, items, MOVING, sizeof *items, 0, NULL));
    free(bytes);
    return NULL;
}

// Odd rounds race a promotion, and even ones a write behind. Both tiers are in memory, where a purge is
// quick.
static void another_handle_s_copies_do_not_undo_a_purge(void) {
    char rest[8192];
    snprintf(rest, sizeof rest, "upper?size=4M;%s/lower?size=4M", memory);
    kvloft_store *engine = connect_to(memory, rest), *purger = connect_to(memory, rest);
    kvloft_store *lower = connect_to(memory, "lower");
    char *bytes = filled(128 * KIB, 1);
    kvloft_item items[MOVING];
    for (int i = 0; i < MOVING; i++) items[i] = item_of(moving[i], bytes, 128 * KIB);
    for (int round = 0; round < 400; round++) {
        pthread_t reader;
        OK(kvloft_store_batch_put(round % 2 ? lower : engine, items, MOVING, sizeof *items, 0, NULL));
        if (round % 2) CHECK(pthread_create(&reader, NULL, read_all, engine) == 0);
        usleep(round);
        CHECK(purge_prefix(purger, "") == MOVING);
        if (round % 2) CHECK(pthread_join(reader, NULL) == 0);
        OK(kvloft_store_flush(engine, 0));
        CHECK(tier_stats(purger, 0).objects == 0 && tier_stats(purger, 1).objects == 0);
    }
    free(bytes);
    close_tiers((Tiers){purger, lower, engine});
}

static void a_hit_in_memory_keeps_the_copy_on_disk(void) {
    const Tiers t = open_tiers("refresh", "size=4M");
    put_seeded(t.stack, "hot", 64 * KIB, 1);
    put_seeded(t.stack, "cold", 64 * KIB, 1);
    for (int i = 0; i < 200; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        OK(kvloft_store_flush(t.stack, 0));
        put_seeded(t.stack, name, 64 * KIB, i);
        CHECK(get_seeded(t.stack, "hot", 64 * KIB, 1) == KVLOFT_ITEM_DONE);
    }
    CHECK(exists(t.slow, "hot") && !exists(t.slow, "cold"));
    close_tiers(t);
}

static void a_disk_takes_only_so_much_a_day(void) {
    const Tiers t = open_tiers("wear", "size=16M&daily_writes=1M");
    kvloft_store *limited = connect_to(disk, "wear?daily_writes=1M");
    CHECK(put_seeded(limited, "a", 800 * KIB, 1) == KVLOFT_ITEM_DONE && purge_prefix(limited, "") == 1);
    CHECK(put_seeded(limited, "b", 300 * KIB, 1) == KVLOFT_ITEM_WRITE_LIMIT);
    CHECK(put_seeded(t.stack, "b", 300 * KIB, 1) == KVLOFT_ITEM_DONE);
    OK(kvloft_store_flush(t.stack, 0));
    const kvloft_stats stats = tier_stats(t.stack, 1);
    CHECK(stats.dropped_writes == 1 && stats.written_bytes == 800 * KIB && stats.n_tiers == 2);
    // The default limit is far above this store's size.
    for (int i = 0; i < 5; i++)
        CHECK(put_seeded(t.slow, "c", 15 * MIB, 1) == KVLOFT_ITEM_DONE && purge_prefix(t.slow, "c") == 1);
    OK(kvloft_store_close(limited, 0));
    close_tiers(t);
}

static void the_queue_is_bounded_and_signals(void) {
    enum { N = 50000 };
    char url[4096], *bytes = filled(MIB, 1);
    kvloft_store_options options = {.struct_size = sizeof options, .max_bytes = MIB, .max_ops = 2};
    kvloft_store *store;
    snprintf(url, sizeof url, "%s/queue?size=8M", memory);
    OK(kvloft_store_connect(url, &options, &store));
    struct pollfd event = {.events = POLLIN};
    OK(kvloft_store_event_fd(store, &event.fd));
    put_seeded(store, "a", MIB, 1);

    // 50 GB of reads fill their lane, and leave the writes' free.
    kvloft_item *gets = calloc(N, sizeof *gets), get = item_of("a", bytes, MIB), put = item_of("b", "1", 1);
    for (int i = 0; i < N; i++) gets[i] = get;
    kvloft_op *long_read, *op;
    OK(kvloft_store_batch_get(store, gets, N, sizeof *gets, 60000, &long_read));
    FAILS(kvloft_store_batch_get(store, &get, 1, sizeof get, 0, &op), BUSY, "queue is full");
    CHECK(!op && poll(&event, 1, 0) == 0);
    OK(kvloft_store_batch_put(store, &put, 1, sizeof put, 0, &op));
    uint64_t count;
    CHECK(poll(&event, 1, 60000) == 1 && read(event.fd, &count, 8) == 8);
    kvloft_op_state state = {.struct_size = sizeof state};
    OK(kvloft_op_wait_done(op, 0, &state));
    CHECK(state.done && state.retired && put.outcome == KVLOFT_ITEM_DONE && poll(&event, 1, 0) == 0);
    finish(op);

    FAILS(kvloft_store_close(store, 10), BUSY, "still use their memory");
    OK(kvloft_op_cancel(long_read));
    CHECK(finish(long_read).status == KVLOFT_ERROR_CANCELLED);
    free(gets);
    free(bytes);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    memory = argv[1];
    disk = argv[2];
    writes_go_behind_and_reads_promote();
    another_handle_s_copies_do_not_undo_a_purge();
    a_hit_in_memory_keeps_the_copy_on_disk();
    a_disk_takes_only_so_much_a_day();
    the_queue_is_bounded_and_signals();
    return 0;
}
